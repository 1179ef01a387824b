"""What an idle `serve --http` costs with many finished jobs, beside one with none.

Run it from the repository's root: python -m benchmarks.many_jobs
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from .served import cpu_s, serve

SCRAPE_S = 5
_FILL = """
import asyncio, sys
from promptmill import AsyncClient

async def fill(address, count):
    async with AsyncClient(address) as client:
        async def run(number):
            await (await client.submit("a b c", name=f"shard-{number:05}", ttl=30 * 86_400)).wait()
        for start in range(0, count, 500):
            await asyncio.gather(*map(run, range(start, min(count, start + 500))))

asyncio.run(fill(sys.argv[1], int(sys.argv[2])))
"""


def make_jobs(state: Path, count: int) -> None:
    """Each has one row, and has finished."""
    with serve(state, "--step-ms", 0) as served:
        subprocess.run([sys.executable, "-c", _FILL, served.address, str(count)], check=True)


def measure(state: Path, jobs: int, seconds: float) -> None:
    """Prometheus and a probe each ask every few seconds."""
    with (
        serve(state, "--http", "127.0.0.1:0") as served,
        httpx.Client(base_url=served.url, trust_env=False, timeout=60) as http,
    ):
        time.sleep(SCRAPE_S)
        processes = served.broker, served.process
        before, began = [cpu_s(process) for process in processes], time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            http.get("/health")
            assert f'promptmill_jobs{{state="finished"}} {jobs}.0' in http.get("/metrics").text
            time.sleep(SCRAPE_S)
        broker, gateway = (60 * (cpu_s(each) - then) / elapsed for each, then in zip(processes, before, strict=True))
        print(
            f"{jobs:,} jobs: the broker takes {broker:.2f} CPU seconds a minute; the gateway and "
            f"supervisor take {gateway:.2f}, and {served.process.memory_info().rss / 2**20:.0f} MiB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, default=60, help="of each measurement")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for jobs in (arguments.jobs, 0):
            make_jobs(state := Path(folder, str(jobs)), jobs)
            measure(state, jobs, arguments.seconds)


if __name__ == "__main__":
    main()
