import asyncio
from types import SimpleNamespace

from promptmill import JobError
from promptmill.gateway import monitor


def test_a_status_that_is_too_large_for_a_message_does_not_stop_the_gateway(monkeypatch):
    """A real one would take 256 MiB of jobs."""
    replies = [
        {"totals": dict.fromkeys(monitor.Rates._fields[1:], 0), "running_jobs": []},
        JobError("large", "too_large"),
    ]
    refusals = []

    async def status():
        if not replies:
            raise asyncio.CancelledError
        if isinstance(reply := replies.pop(), Exception):
            raise reply
        return reply

    async def until_the_replies_end():
        await asyncio.wait([asyncio.create_task(watching.run(refusals.append))])

    monkeypatch.setattr(monitor, "_EVERY_S", 0)
    watching = monitor.Monitor(SimpleNamespace(watch=status))
    asyncio.run(until_the_replies_end())
    assert (len(watching.history), refusals) == (1, [])
