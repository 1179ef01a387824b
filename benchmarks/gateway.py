"""The gateway's memory against a batch's size, and many streams at once, on the simulated engine.

Run it from the repository's root: python -m benchmarks.gateway
"""

import argparse
import asyncio
import contextlib
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import openai
import psutil

from promptmill import Pool

from .scale.memory import peaks_mib

CHAT = "/v1/chat/completions"
MOST_GROWTH = 1.3
STREAM_WORDS = 100


@contextlib.contextmanager
def gateway(step_ms: float) -> Iterator[tuple[str, psutil.Process, Pool]]:
    """A new pool, with a gateway in a process of its own."""
    with Pool("echo", engine="sim", workers=1, step_ms=step_ms) as pool:
        command = [sys.executable, "-m", "promptmill", "gateway", "--broker", pool.address, "--http", "127.0.0.1:0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
                yield url, psutil.Process(process.pid), pool
            finally:
                process.kill()


def run_batch(lines: int) -> float:
    """Upload, run and download. Returns the gateway's peak resident memory in MiB."""
    with gateway(step_ms=0) as (url, process, _), tempfile.TemporaryDirectory() as folder:
        client, path = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), Path(folder, "in.jsonl")
        with path.open("w") as file:
            for n in range(lines):
                body = {"model": "echo", "messages": [{"role": "user", "content": f"Is {n} prime?"}], "max_tokens": 2}
                print(json.dumps({"custom_id": str(n), "method": "POST", "url": CHAT, "body": body}), file=file)
        began = time.monotonic()
        with path.open("rb") as data:
            uploaded = client.files.create(file=data, purpose="batch")
        batch = client.batches.create(input_file_id=uploaded.id, endpoint=CHAT, completion_window="24h")
        while batch.status in ("validating", "in_progress", "finalizing"):
            time.sleep(0.2)
            batch = client.batches.retrieve(batch.id)
        assert batch.output_file_id, batch
        with client.files.with_streaming_response.content(batch.output_file_id) as response:
            right = sum(json.loads(line)["custom_id"] == str(n) for n, line in enumerate(response.iter_lines()))
        assert right == lines
        peak = peaks_mib(process)[process.pid]
        print(f"{lines:,} lines ({uploaded.bytes / 1e6:.0f} MB): {time.monotonic() - began:.0f} s, peak {peak:.1f} MiB")
        return peak


async def run_streams(url: str, count: int, pool: Pool) -> int:
    """The pool stays paused until the gateway holds them all. Returns how many gave their whole answer."""
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def stream(n: int) -> bool:
            text = " ".join(f"{n}.{word}" for word in range(STREAM_WORDS))
            body = {"messages": [{"role": "user", "content": text}], "stream": True}
            async with session.post(CHAT, json=body) as response:
                *events, end, _ = (await response.text()).split("\n\n")
            words = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"]["content"] for event in events]
            return end == "data: [DONE]" and "".join(words) == text

        pool.pause_generation()
        streams = asyncio.gather(*map(stream, range(count)))
        async with asyncio.timeout(60):
            while f"promptmill_live_requests {count}.0" not in await (await session.get("/metrics")).text():
                await asyncio.sleep(0.1)
        pool.resume_generation()
        began, whole = time.monotonic(), sum(await streams)
        print(
            f"{whole:,} of {count:,} streams of {STREAM_WORDS} tokens were whole, in {time.monotonic() - began:.1f} s"
        )
        return whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=500_000, help="of the larger batch; the other has a tenth")
    parser.add_argument("--streams", type=int, default=1000)
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with gateway(step_ms=20) as (url, _, pool):
        whole = asyncio.run(run_streams(url, arguments.streams, pool))
    small, large = run_batch(arguments.lines // 10), run_batch(arguments.lines)
    print(f"Ten times the lines took {large / small:.2f} times the memory")
    sys.exit(whole < arguments.streams or large > MOST_GROWTH * small)


if __name__ == "__main__":
    main()
