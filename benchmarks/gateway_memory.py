"""The gateway's memory under five kinds of load, beside what it takes before and after each.

Run it from the repository's root: python -m benchmarks.gateway_memory
"""

import argparse
import asyncio
import io
import json
import resource
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp

from .scale.memory import peaks_mib
from .served import serve

CHAT = "/v1/chat/completions"
MIB = 2**20
REST_S = 5
ROUNDS = 3

Session = aiohttp.ClientSession


def chat(text: str, **fields: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 20, **fields}


async def post_all(session: Session, body: object, count: int) -> list[int]:
    """All at once. Returns their statuses."""
    data = json.dumps(body).encode()

    async def in_parts():
        for start in range(0, len(data), 2**16):
            yield data[start : start + 2**16]

    async def post() -> int:
        async with session.post(CHAT, data=in_parts(), headers={"Content-Length": str(len(data))}) as response:
            await response.read()
            return response.status

    return await asyncio.gather(*(post() for _ in range(count)))


async def streams(session: Session) -> list[int]:
    """4,000 streams"""
    return await post_all(session, chat("word " * 20, stream=True), 4000)


async def long_prompts(session: Session) -> list[int]:
    """1,000 requests of 256 KiB"""
    return await post_all(session, chat("x" * (MIB // 4), max_tokens=1), 1000)


async def large_bodies(session: Session) -> list[int]:
    """40 requests of 16 MiB"""
    return await post_all(session, chat("a", user="x" * 16 * MIB), 40)


async def upload(session: Session, data: bytes) -> tuple[int, str | None]:
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", io.BytesIO(data), filename="in.jsonl")
    async with session.post("/v1/files", data=form) as response:
        return response.status, (await response.json()).get("id")


async def uploads(session: Session) -> list[int]:
    """120 uploads of 3 MiB"""
    data = b"x" * 3 * MIB
    return [status for status, _ in await asyncio.gather(*(upload(session, data) for _ in range(120)))]


async def downloads(session: Session) -> list[int]:
    """120 downloads of 8 MiB"""
    _, file_id = await upload(session, b"x" * 8 * MIB)

    async def download() -> int:
        async with session.get(f"/v1/files/{file_id}/content") as response:
            assert sum([len(part) async for part in response.content.iter_any()]) == 8 * MIB
            return response.status

    return await asyncio.gather(*(download() for _ in range(120)))


LOADS = {load.__name__: load for load in (streams, long_prompts, large_bodies, uploads, downloads)}


async def measure(load: Callable[[Session], Awaitable[list[int]]]) -> None:
    with tempfile.TemporaryDirectory() as state, serve(Path(state), "--http", "127.0.0.1:0") as served:
        process, statuses, rests = served.process, Counter[int](), []
        before = process.memory_info().rss / MIB
        for _ in range(ROUNDS):
            connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
            async with Session(served.url, connector=connector, timeout=timeout) as session:
                statuses.update(await load(session))
            await asyncio.sleep(REST_S)
            rests.append(f"{process.memory_info().rss / MIB:.0f}")
        peak = peaks_mib(process)[process.pid]
        print(
            f"{load.__doc__}: {before:.0f} MiB before, {peak:.0f} at the peak, "
            f"{' and '.join(rests)} after each round; statuses {dict(statuses)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LOADS, nargs="+", default=LOADS)
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in arguments.only:
        asyncio.run(measure(LOADS[name]))


if __name__ == "__main__":
    main()
