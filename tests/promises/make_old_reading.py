"""How `old_reading/` was made, by release 0.1 (6f23aa4): runs on the files that later releases read differently.

    PYTHONPATH=THAT_CHECKOUT/src python -m tests.promises.make_old_reading FOLDER

`old_reading_finished/` has three more, each from
`run empty.csv --encoding utf-8 -o whole.FORMAT -n 2 --param logprobs=1`.

Never make either again, since they stand for what users have.
"""

import shutil
import signal
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.promises.make_state import STUCK
from tests.support import SIM, Shell, wait_until, write_rows

EMBED = ("--task", "embed")


def write_inputs(folder):
    stray = "id,prompt\n1,first Größe für Bären\n".encode() + b"2,second isn\x92t\n" + "3,third île à thé\n".encode()
    (folder / "stray.csv").write_bytes(stray)
    (folder / "quotes.tsv").write_text('id\tprompt\n1\t"first one\n2\tand two"\n3\tsecond 3" nail\n')
    (folder / "empty.csv").write_text('prompt\nfirst row\n""\nsecond row\n')
    pq.write_table(pa.table({"prompt": ["first row", None, "second row"]}), folder / "nulls.parquet")
    write_rows(folder / "texts.jsonl", ["first row", "second row"])


def make_half_done(shell, *words):
    run = shell.start("run", *words, *SIM, *STUCK, "--progress-interval", 0)
    wait_until(lambda: run.completed() == 1)
    run.stop(signal.SIGINT)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    write_inputs(folder)
    with Shell(folder) as shell:
        for name in ("stray.csv", "quotes.tsv", "empty.csv", "nulls.parquet"):
            make_half_done(shell, name, "-o", f"{Path(name).stem}.jsonl")
        make_half_done(shell, "texts.jsonl", "-o", "half.parquet", *EMBED)
        shell.run("run", "nulls.parquet", "-o", "done.parquet", *SIM, *EMBED, "--limit", 1)
    for state in folder.glob("*.state"):
        shutil.rmtree(state / "logs", ignore_errors=True)
        (state / "lock").unlink()
