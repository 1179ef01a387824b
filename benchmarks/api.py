"""How much of a server's rate limit `run --base-url` uses, against a mock on loopback.

    python -m benchmarks.api

The mock enforces its limit second by second, and takes a second to answer. Each case has a minute of work.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.worker.engines.api.mock_server import KEY, NAME, Limit, MockServer

# What is limited, to how much a minute, and where promptmill can learn that.
CASES = [
    ("requests", 3000, "headers"),
    ("requests", 3000, "refusals"),
    ("requests", 3000, "option"),
    ("tokens", 500_000, "headers"),
    ("tokens", 500_000, "refusals"),
    ("tokens", 500_000, "option"),
    ("requests", 10_000, "headers"),
]
_LEAST_WORDS, _MOST_WORDS = 20, 200  # of a prompt. The mock counts each twice, since it repeats them.


def measure(kind: str, per_minute: int, source: str, seconds: float) -> str:
    draw = random.Random(0)
    rows = round(per_minute * seconds / 60 / (1 if kind == "requests" else _LEAST_WORDS + _MOST_WORDS))
    prompts = [f"{row} " + "word " * draw.randrange(_LEAST_WORDS, _MOST_WORDS) for row in range(rows)]
    with (
        MockServer({kind: Limit(per_minute)}, states_limits=source == "headers", latency_s=1.0) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        Path(folder, "in.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
        words = ["run", "in.jsonl", "-o", "out.jsonl", "--chat", "--model", NAME, "--base-url", server.url]
        words += [f"--{kind}-per-minute={per_minute}"] if source == "option" else []
        command, env = [sys.executable, "-m", "promptmill", *words], os.environ | {"OPENAI_API_KEY": KEY}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and len(server.answered) == rows, done.stderr
    used = rows if kind == "requests" else sum(tokens for _, tokens in server.answered)
    rate = 60 * used / (server.answered[-1][0] - server.answered[0][0])
    return f"| {per_minute:,} {kind} | {source} | {rows:,} | {rate / per_minute:.1%} | {server.refusals:,} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of work in each case")
    parser.add_argument("--case", type=int, choices=range(len(CASES)), help="Run only this one.")
    given = parser.parse_args()
    print("| Limit a minute | Known from | Rows | Share of the limit | Refused requests |\n|---|---|---|---|---|")
    for case in CASES if given.case is None else [CASES[given.case]]:
        print(measure(*case, given.seconds), flush=True)


if __name__ == "__main__":
    main()
