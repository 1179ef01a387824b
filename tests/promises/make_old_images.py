"""How `old_images1/` and `old_images2/` were made: a run with one row finished, one failed and one still to run.

    PYTHONPATH=THAT_CHECKOUT/src python -m tests.promises.make_old_images FOLDER [OPTION]

Release 0.1 (6f23aa4) made the first, and 0.2.0 (35d1e91) made the second with `--no-cache`.
Never make either again, since they stand for what users have.
"""

import shutil
import signal
import sys
from pathlib import Path

from tests.promises.make_state import STUCK
from tests.support import SIM, Shell, wait_until, write_rows

RUN = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--image-column", "image"]
ROWS = [
    {"text": "first row", "image": "a.png"},
    {"text": "x", "image": "never.png"},
    {"text": "second row", "image": "b.png"},
]

if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True)
    write_rows(folder / "in.jsonl", ROWS)
    for name in ("a.png", "b.png"):
        (folder / name).write_bytes(b"\x89PNG")
    with Shell(folder) as shell:
        run = shell.start(*RUN, *STUCK, "--progress-interval", 0, *sys.argv[2:])
        wait_until(lambda: run.completed() == 2)
        run.stop(signal.SIGINT)
    shutil.rmtree(folder / "out.jsonl.state/logs")
    (folder / "out.jsonl.state/lock").unlink(missing_ok=True)
