"""The pace, in virtual time, against limits that work as a hosted server's do."""

import heapq
import itertools
import math
import random

import pytest

from promptmill.worker.engines.api.pace import MOST_AT_ONCE, Pace
from tests.worker.engines.api.mock_server import Limit


def simulate(pace, limits, seconds, *, states_limits=False, says_when=True, latency_s=1.0, is_down=lambda now: False):
    """The time and the tokens of each request that was answered, and the times of those that were not."""
    draw, order = random.Random(0), itertools.count()
    now, replies, answered, refused = 0.0, [], [], []
    while now < seconds:
        wait_s = pace.wait_s(now)
        if replies and replies[0][0] <= now + wait_s:
            now, _, sent, tokens, retry_after_s = heapq.heappop(replies)
            for kind, limit in limits.items() if states_limits else ():
                pace.read_headers({name: str(value) for name, value in limit.headers(kind).items()})
            if tokens:
                pace.answered(sent, tokens)
            elif retry_after_s:
                pace.limited(sent, now, retry_after_s if says_when else None)
            else:
                pace.failed(sent, now, None)
        elif wait_s:
            now += wait_s + 0.001  # Timers are late.
        else:
            sent, costs = pace.send(now, 300), {"requests": 1, "tokens": draw.randint(100, 900)}
            retry_after_s = math.ceil(
                max((limit.wait_s(costs[kind], now) for kind, limit in limits.items()), default=0)
            )
            if retry_after_s or is_down(now):
                refused.append(now)
                heapq.heappush(replies, (now + 0.05, next(order), sent, 0, retry_after_s))
            else:
                for kind, limit in limits.items():
                    limit.left -= costs[kind]
                answered.append((now, costs["tokens"]))
                reply_at = now + latency_s * draw.uniform(0.5, 1.5)
                heapq.heappush(replies, (reply_at, next(order), sent, costs["tokens"], 0))
    return answered, refused


def used(answered, kind):
    return len(answered) if kind == "requests" else sum(tokens for _, tokens in answered)


@pytest.mark.parametrize("knows", ["headers", "retry-after", "nothing"])
@pytest.mark.parametrize("burst_s", [1, 60])
@pytest.mark.parametrize(("kind", "per_minute"), [("requests", 120), ("requests", 3000), ("tokens", 500_000)])
def test_it_reaches_nine_tenths_of_a_limit_with_few_refusals(kind, per_minute, burst_s, knows):
    limits = {kind: Limit(per_minute, burst_s)}
    options = {"states_limits": knows == "headers", "says_when": knows != "nothing"}
    answered, refused = simulate(Pace(None, None), limits, 300, **options)
    assert used(answered, kind) >= 0.9 * 5 * per_minute
    assert len([at for at in refused if at > 60]) <= 0.1 * len(answered)


@pytest.mark.parametrize(("kind", "per_minute"), [("requests", 30), ("requests", 6000), ("tokens", 200_000)])
def test_a_given_limit_is_nearly_reached_and_not_exceeded_though_the_server_allows_more(kind, per_minute):
    pace = Pace(*(per_minute if kind == each else None for each in ("requests", "tokens")))
    answered, _ = simulate(pace, {kind: Limit(100 * per_minute)}, 240, states_limits=True)
    for minute in range(4):
        assert 0.9 * per_minute <= used([each for each in answered if each[0] // 60 == minute], kind) <= per_minute


def test_a_limit_that_is_shared_with_others_is_found_though_the_headers_state_more():
    pace = Pace(None, None)
    pace.read_headers({"x-ratelimit-limit-requests": "10000", "x-ratelimit-limit-tokens": "-1"})
    answered, _ = simulate(pace, {"requests": Limit(1000)}, 300)
    assert len(answered) >= 0.9 * 5000


def test_an_outage_gets_few_requests_and_the_full_pace_returns_after_it():
    answered, refused = simulate(Pace(None, None), {}, 700, latency_s=4, is_down=lambda now: 20 < now < 620)
    assert len([at for at in refused if at > 80]) <= 540 / 30 + 1
    assert len([at for at, _ in answered if at > 690]) >= 0.9 * 10 * MOST_AT_ONCE / 4


def test_nothing_is_sent_until_the_time_that_the_server_names():
    pace = Pace(None, None)
    first, second = pace.send(0, 1), pace.send(0, 1)
    pace.limited(first, 1, 20)
    pace.answered(second, 1)
    assert pace.wait_s(2) == 19
