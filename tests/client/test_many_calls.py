"""Single requests beyond what the pool has a use for wait in the client, and behave like any other."""

import asyncio

import pytest

from promptmill import AsyncClient, PoolError, SamplingParams, WaitTimeoutError
from promptmill.client.transport.pending_calls import PendingCalls

ENDLESS = SamplingParams(ignore_eos=True)


@pytest.fixture(autouse=True)
def room_for_two(monkeypatch):
    monkeypatch.setattr(PendingCalls, "most_calls", lambda _: 2)


async def last(outputs):
    return [output async for output in outputs][-1]


def beside_two_endless_requests(pool, work):
    async def main():
        async with AsyncClient(pool.address) as client:
            endless = [client.generate("a b", ENDLESS, f"endless {number}") for number in range(2)]
            for outputs in endless:
                await anext(outputs)
            return await work(client)

    return asyncio.run(main())


async def held_back(client, **options):
    task = asyncio.create_task(last(client.generate("c d", None, "held", **options)))
    assert len((await client.status())["jobs"]) == len((await client.status())["jobs"]) == 2
    return task


def test_every_call_is_answered_although_the_earlier_ones_are_not_read_to_their_ends(pool):
    async def main():
        async with AsyncClient(pool.address) as client:
            params = SamplingParams(max_tokens=30, ignore_eos=True)
            streams = [client.generate(f"call {number}", params, str(number)) for number in range(10)]
            return [output.text.split()[0] for output in await asyncio.gather(*map(anext, streams))]

    assert asyncio.run(main()) == ["call"] * 10


def test_a_request_goes_once_another_has_ended(pool):
    async def work(client):
        task = await held_back(client)
        await client.abort("endless 0")
        return await task

    assert beside_two_endless_requests(pool, work).text == "c d"


def test_a_request_of_another_priority_is_not_held_back(pool):
    output = beside_two_endless_requests(pool, lambda client: last(client.generate("c d", None, "now", priority=-1)))
    assert output.text == "c d"


def test_a_request_that_is_held_back_can_be_aborted(pool):
    async def work(client):
        task = await held_back(client)
        await client.abort("held")
        return await task

    output = beside_two_endless_requests(pool, work)
    assert (output.finished, output.outputs[0].finish_reason) == (True, "abort")


def test_its_timeout_runs_while_it_is_held_back(pool):
    with pytest.raises(WaitTimeoutError, match="had not started"):
        beside_two_endless_requests(pool, lambda client: last(client.generate("c d", None, "late", timeout=0.05)))


def test_it_fails_when_its_client_is_closed(pool):
    async def work(client):
        task = await held_back(client)
        await client.close()
        await task

    with pytest.raises(PoolError, match="closed"):
        beside_two_endless_requests(pool, work)
