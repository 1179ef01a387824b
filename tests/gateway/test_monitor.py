"""Rates, from overviews in virtual time."""

import asyncio
from types import SimpleNamespace

import pytest

from promptmill import JobError
from promptmill.gateway import monitor


def overview(tokens=0, started_at=0):
    totals = {"output_tokens": tokens, "prompt_tokens": 0, "completed": 0}
    return {"totals": totals, "broker": {"started_at": started_at}}


@pytest.mark.parametrize(("away_s", "tokens", "started_at"), [(25, 9000, 0), (1, 0, 3), (1, 9000, 3)])
def test_no_rate_spans_a_time_when_the_broker_was_away(away_s, tokens, started_at):
    watching = monitor.Monitor(None)
    for second in range(4):
        watching.note(overview(100 * second), second)
    for second in range(4):
        watching.note(overview(tokens + 100 * second, started_at=started_at), 3 + away_s + second)
    assert {rates.output_tokens for rates in watching.history} == {100}
    assert [rates.follows_gap for rates in watching.history] == [True, False, False, True, False]


def test_a_status_that_is_too_large_for_a_message_does_not_stop_the_gateway(monkeypatch):
    """A real one would take 256 MiB of jobs."""
    replies, refusals = [overview(), overview(), JobError("large", "too_large")], []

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
