"""How near the time left is to the truth, for `run` on a file of mixed lengths.

It reads the estimates from the progress bar, as a user would. The other options go to `promptmill run`.
"""

import argparse
import json
import os
import pty
import random
import re
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import suppress
from pathlib import Path

_WORDS = ("river", "stone", "market", "winter", "letter", "garden", "engine", "silver", "window", "forest", "island")
_BAR = re.compile(r"\| (\d+)/\d+ \[[^\]]*?(?:about ([\d:]+) left, )?[\d,]+ tokens/s\]")


def write_input(path: Path, rows: int) -> None:
    """Prompts of 2 to 150 words. A fifth of the answers have 30 tokens, and the others 3."""
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            prompt = " ".join([str(number), *chance.choices(_WORDS, k=chance.randint(1, 149))])
            params = {"max_tokens": 30 if number % 5 == 0 else 3, "ignore_eos": True}
            print(json.dumps({"prompt": prompt, "sampling_params": params}), file=file)


def watch(words: list[str]) -> list[tuple[float, float | None]]:
    """Each time that the bar was drawn with a worker ready and rows to go, and the seconds that it promised."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    seen: list[tuple[float, float | None]] = []
    with subprocess.Popen([sys.executable, "-m", "promptmill", "run", *words], stderr=theirs) as process:
        os.close(theirs)
        screen = ""
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(ours, 65536).decode(errors="replace"):
                screen = "" if "waiting for" in chunk else screen + chunk
                if "waiting for" in chunk:
                    seen.clear()
                if (bar := _BAR.search(chunk)) and "100%" not in screen:
                    seen.append((time.monotonic(), _seconds(bar[2]) if bar[2] else None))
    if process.returncode:
        raise SystemExit(screen[-2000:])
    return seen


def _seconds(clock: str) -> float:
    return sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    options, words = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        write_input(Path(folder, "rows.jsonl"), options.rows)
        seen = watch([f"{folder}/rows.jsonl", "-o", f"{folder}/out.jsonl", *words])
    began_at, ended_at = seen[0][0], seen[-1][0]
    for at, seconds in seen[:: len(seen) // 20 + 1]:
        print(f"{ended_at - at:6.0f} s to go: {'blank' if seconds is None else f'it said {seconds} s'}")
    late = [(at, seconds) for at, seconds in seen if at - began_at > 0.1 * (ended_at - began_at)]
    ratios = [seconds / (ended_at - at) for at, seconds in late if seconds and at < ended_at]
    print(f"After a tenth of {ended_at - began_at:.0f} s, it was shown {len(ratios) / len(late):.0%} of the time.")
    if ratios:
        near = sum(abs(ratio - 1) <= 0.3 for ratio in ratios) / len(ratios)
        print(f"It was {min(ratios):.2f} to {max(ratios):.2f} times the truth, and within 30% in {near:.0%} of that.")


if __name__ == "__main__":
    main()
