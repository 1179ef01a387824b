"""Rates and the time left, from overviews in virtual time."""

import asyncio
from types import SimpleNamespace

import pytest

from promptmill import JobError
from promptmill.gateway import monitor


def overview(tokens=0, jobs=(), started_at=0, trouble=None):
    return {
        "totals": {"output_tokens": tokens, "prompt_tokens": 0, "completed": 0},
        "broker": {"started_at": started_at},
        "workers": [{"model": "m", "state": "ready", "side": False, "trouble": trouble}],
        "running_jobs": list(jobs),
    }


def job(name, total, completed, running, priority=0):
    counts = {"total": total, "completed": completed, "failed": 0, "running": running}
    return {"id": name, "model": "m", "tenant": "t", "priority": priority, **counts}


@pytest.mark.parametrize(("away_s", "tokens", "started_at"), [(25, 9000, 0), (1, 0, 3), (1, 9000, 3)])
def test_no_rate_spans_a_time_when_the_broker_was_away(away_s, tokens, started_at):
    watching = monitor.Monitor(None)
    for second in range(4):
        watching.note(overview(100 * second), second)
    for second in range(4):
        watching.note(overview(tokens + 100 * second, started_at=started_at), 3 + away_s + second)
    assert {rates.output_tokens for rates in watching.history} == {100}
    assert [rates.follows_gap for rates in watching.history] == [True, False, False, True, False]


def test_the_time_left_allows_for_the_share_that_a_job_gains_when_another_ends():
    """Alone, the worker does ten rows of `a` in a second, or four of `b`."""
    watching = monitor.Monitor(None)
    for second in range(11):
        watching.note(overview(jobs=[job("a", 1000, 10 * second, 8)]), second)
    assert watching.time_left.seconds == pytest.approx({"a": 90})
    known = []
    for second in range(1, 11):
        jobs = [job("a", 1000, 100 + 5 * second, 4), job("b", 100, 2 * second, 4)]
        watching.note(overview(jobs=jobs), 10 + second)
        known.append(len(watching.time_left.seconds))
    assert known[0] == 0 and 1 not in known
    assert watching.time_left.seconds == pytest.approx({"b": 40, "a": 40 + 65})

    watching.note(overview(jobs=jobs, trouble={"kind": "stuck"}), 21)
    assert watching.time_left.seconds == {}


def test_a_job_that_waits_behind_another_has_no_time_left_yet_and_does_not_hide_the_others():
    watching = monitor.Monitor(None)
    for second in range(11):
        watching.note(overview(jobs=[job("a", 1000, 10 * second, 8), job("later", 50, 0, 0, priority=1)]), second)
    assert watching.time_left.seconds == pytest.approx({"a": 90})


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
