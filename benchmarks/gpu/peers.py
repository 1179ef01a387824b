"""vLLM's other two ways to run a batch: its server, and `run-batch`."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .calls import Options, Runner, flags, sampling
from .stopwatch import Stopwatch, Timing
from .workloads import Item

CONNECTIONS = 1024
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]


@contextmanager
def serve(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*VLLM, "serve", model, "--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log"]
    with subprocess.Popen([*command, *flags(options)]) as server:
        try:
            while server.poll() is None and not is_up(url):
                time.sleep(0.2)
            yield {"": lambda items: asyncio.run(post_all(url, model, items))}
        finally:
            server.terminate()


def is_up(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=1):
        return True
    return False


async def post_all(url: str, model: str, items: list[Item]) -> Timing:
    import aiohttp

    salt = uuid.uuid4().hex
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=CONNECTIONS)) as session:

        async def post(item: Item) -> int:
            body = {"model": model, "prompt": item.prompt, "cache_salt": salt, **sampling(item)}
            async with session.post(f"{url}/v1/completions", json=body) as response:
                return int((await response.json())["usage"]["completion_tokens"])

        with Stopwatch() as watch:
            tokens = await asyncio.gather(*map(post, items))
        return Timing(watch, sum(tokens), None)


@contextmanager
def run_batch(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    """It starts an engine for each file, so its times are all from a cold start. It takes only chats."""

    def run(items: list[Item]) -> Timing:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            with source.open("w") as file:
                for number, item in enumerate(items):
                    body = {"model": model, "messages": [{"role": "user", "content": item.prompt}], **sampling(item)}
                    line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}
                    print(json.dumps(line), file=file)
            command = [*VLLM, "run-batch", "-i", source, "-o", output, "--model", model, *flags(options)]
            with Stopwatch() as watch:
                subprocess.run(command, check=True)
            usages = [json.loads(line)["response"]["body"]["usage"] for line in output.open()]
            return Timing(watch, sum(usage["completion_tokens"] for usage in usages), None)

    yield {"cold": run}
