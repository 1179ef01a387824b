"""Whether `promptmill run` keeps an engine busy while its images come from a slow server.

    python -m benchmarks.images [--rows 400]

One real engine runs a tiny vision model with random weights. The server is on loopback, and each row has an image of
its own. The baseline has the images inside the file. In the last case the time ends with the last row that can finish.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from promptmill import Pool
from tests.worker.engines import tiny_models
from tests.worker.engines.images import ImageServer, data_url

SLOTS, ANSWER_TOKENS = 32, 128
# The server's delay in seconds (None is no server), and the share of its URLs that never answer.
CASES = {
    "inside the file": (None, 0.0),
    "after 0.5 s": (0.5, 0.0),
    "after 2 s": (2.0, 0.0),
    "after 0.5 s, and one in ten never": (0.5, 0.1),
}


def measure(pool: Pool, folder: Path, colours: range, delay_s: float | None, dead_share: float) -> str:
    """Run one file, and return its rows a second and the mean number of rows that the engine was running."""
    dead = set(colours[:: round(1 / dead_share)] if dead_share else ())
    with ImageServer(delay_s or 0.0) as server:
        urls = [f"{server.url}/held/{n}" if n in dead else f"{server.url}/{n}" for n in colours]
        urls = urls if delay_s else [data_url(n) for n in colours]
        (folder / "in.jsonl").write_text("".join(json.dumps({"prompt": "What?", "image": u}) + "\n" for u in urls))
        command = [sys.executable, "-m", "promptmill", "run", folder / "in.jsonl", "--image-column", "image"]
        command += ["--broker", pool.address, f"--max-tokens={ANSWER_TOKENS}", "--param", "ignore_eos=true"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            running, started = [], None
            while run.poll() is None:
                status = pool.status()
                if any(job["completed"] >= len(colours) - len(dead) for job in status["jobs"]):
                    break
                if status["workers"][0]["requests"]:
                    started = started or time.monotonic()
                    running.append(status["workers"][0]["running"])
                time.sleep(0.1)
            seconds = time.monotonic() - (started or 0)
            server.release.set()
        assert run.returncode == 0
    return f"{(len(colours) - len(dead)) / seconds:5.1f} rows/s, {statistics.mean(running):4.1f} of {SLOTS} running"


def main() -> None:
    """Print a line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400)
    rows = parser.parse_args().rows
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny_models.vision(folder / "model")
        with Pool(model, dtype="float32", enforce_eager=True, max_num_seqs=SLOTS) as pool:
            measure(pool, folder, range(SLOTS), None, 0.0)  # to warm it up
            for number, (case, settings) in enumerate(CASES.items(), 1):
                colours = range(number * rows, (number + 1) * rows)
                print(f"{case:36}{measure(pool, folder, colours, *settings)}", flush=True)


if __name__ == "__main__":
    main()
