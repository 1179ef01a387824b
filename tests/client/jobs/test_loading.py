"""The one loader behind `run`, `submit`, `Job.add` and batches over HTTP."""

import asyncio
from contextlib import aclosing

import pytest

from promptmill.client.core import ClientCore
from promptmill.client.jobs.encoding import rows_of
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from tests.support import sentences, texts

PROMPTS = sentences(20)
ROWS = list(rows_of(PROMPTS, None, {}))


def answers_after(pool, name, loading):
    async def main():
        async with aclosing(ClientCore(pool.address)) as core:
            await loading(core, await core.open_job(name, "open_job"))

    asyncio.run(main())
    pool.job(name).close()
    return texts(pool.job(name).results())


@pytest.mark.parametrize(("first", "second"), [(3, 3), (3, 7), (7, 3)])
def test_two_loaders_that_split_the_rows_differently_store_each_once(pool, monkeypatch, first, second):
    async def loading(core, job):
        other = await core.find_job(job.name)  # both have seen it empty
        monkeypatch.setattr(limits, "BATCH_ROWS", first)
        await job.load(ROWS[:11])
        monkeypatch.setattr(limits, "BATCH_ROWS", second)
        await other.load(ROWS)

    assert answers_after(pool, f"split {first} {second}", loading) == PROMPTS


def test_a_load_goes_on_after_rows_that_were_stored_under_other_keys(pool):
    """The release of format 1 keyed a batch over HTTP by its lines."""

    async def loading(core, job):
        await core.call(m.AddRows(job.as_found["id"], "line 1", b"", ROWS[:8]))
        resumed = await core.find_job(job.name)
        for start in range(0, 20, 5):
            await resumed.load(ROWS[start : start + 5], start)

    assert answers_after(pool, "resumed", loading) == PROMPTS
