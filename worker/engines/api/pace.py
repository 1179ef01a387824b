"""When the next request may go to the server. It does no I/O and reads no clock.

Requests are spaced evenly, within the user's limits and those that the server's headers state. A server may have
other limits, or share ours with other programs. So when it refuses a request, the rate falls to a little below what it
has been accepting, and then rises, slowly at first, until it refuses again.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

MOST_AT_ONCE = 512
_FIRST_AT_ONCE = 32  # Each answer then makes room for one more.
_MARGIN = 0.98  # of a limit, since evenly spaced requests do not arrive evenly
_CATCH_UP_S = 0.1  # how much unused allowance is kept, since timers are late
_BELOW_REFUSAL = 0.95
_DOUBLING_S = 30.0  # after a refusal, until the rate has doubled
_FORGET_S = 120.0  # and until it is free again
_RECENT_S = 10.0
_FAILURES_OF_AN_OUTAGE = 3  # in a row
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.25, 30.0
_TOKENS_MEMORY = 20  # answers


def back_off_s(failures: int) -> float:
    """How long to wait after this many failures in a row."""
    return min(_FIRST_BACK_OFF_S * 2.0 ** min(failures - 1, 32), _LONGEST_BACK_OFF_S)


class _Allowance:
    """A balance that grows at a steady rate. A request may go while it is not in debt."""

    def __init__(self, given_a_minute: float | None) -> None:
        self._given_a_minute = given_a_minute or math.inf
        self.stated_a_minute = math.inf
        self.balance = 0.0
        self._updated_at = -math.inf

    def wait_s(self, now: float, found_a_second: float = math.inf) -> float:
        rate = min(_MARGIN * min(self._given_a_minute, self.stated_a_minute) / 60, found_a_second)
        if rate == math.inf:
            self.balance = 0.0
        else:
            grown = min(self.balance + rate * (now - self._updated_at), rate * _CATCH_UP_S)
            self.balance = max(self.balance, grown)  # What an answer has given back stays.
        self._updated_at = now
        return max(0.0, -self.balance / rate)


@dataclass(frozen=True)
class Try:
    """One sending of a request."""

    sent_at: float
    tokens: float  # what was set aside for it


class Pace:
    """Call `send` once `wait_s` is 0, and then exactly one of `answered`, `limited`, `failed` and `withdrawn`."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._requests, self._tokens = _Allowance(requests_per_minute), _Allowance(tokens_per_minute)
        self.under_way = 0
        self._at_once = _FIRST_AT_ONCE
        self._usual_tokens: float | None = None
        self.held_until = -math.inf
        self._setback_at = -math.inf  # Requests that were sent before it say nothing new.
        self._setbacks = self._failures = 0  # since the last answer
        self._found_rate = math.inf  # requests a second, as of the last refusal
        self._refused_at = -math.inf
        self._sent_since_refusal = 0  # but for those that were refused
        self._recent: deque[float] = deque()  # when requests were sent

    def wait_s(self, now: float) -> float:
        """Infinite while only the end of a request can make room."""
        for_limits = max(self._requests.wait_s(now, self._rate(now)), self._tokens.wait_s(now))
        return max(for_limits, self.held_until - now) if self.under_way < self._at_once else math.inf

    def send(self, now: float, guessed_tokens: float) -> Try:
        """The guess counts only until answers have shown how many tokens these requests use."""
        tokens = guessed_tokens if self._usual_tokens is None else self._usual_tokens
        self._requests.balance -= 1
        self._tokens.balance -= tokens
        self.under_way += 1
        self._sent_since_refusal += 1
        self._recent.append(now)
        while self._recent[0] < now - _RECENT_S:
            self._recent.popleft()
        return Try(now, tokens)

    def read_headers(self, headers: Mapping[str, str]) -> None:
        for kind, allowance in (("requests", self._requests), ("tokens", self._tokens)):
            limit = headers.get(f"x-ratelimit-limit-{kind}", "")
            if limit.isdecimal() and float(limit) > 0:
                allowance.stated_a_minute = float(limit)

    def answered(self, sent: Try, tokens: int | None) -> None:
        """`tokens` is None if the server has not said how many it used."""
        self.under_way -= 1
        self._setbacks = self._failures = 0
        self._at_once = min(self._at_once + 1, MOST_AT_ONCE)
        if tokens is not None:
            self._tokens.balance += sent.tokens - tokens
            usual = tokens if self._usual_tokens is None else self._usual_tokens
            self._usual_tokens = usual + (tokens - usual) / _TOKENS_MEMORY

    def limited(self, sent: Try, now: float, retry_after_s: float | None) -> None:
        """The server has refused it for coming too soon."""
        self.withdrawn(sent)
        if sent.sent_at > self._refused_at:
            self._found_rate = self._accepted_rate(now)
            self._refused_at, self._sent_since_refusal = now, 0
        self._hold(sent, now, retry_after_s)

    def failed(self, sent: Try, now: float, retry_after_s: float | None, *, timed_out: bool = False) -> None:
        """One failure may be the request's own, so only several in a row hold the others back."""
        self.withdrawn(sent)
        self._failures += 1
        is_outage = self._failures >= _FAILURES_OF_AN_OUTAGE
        if sent.sent_at > self._setback_at and (is_outage or timed_out):
            self._at_once = max(1, min(self._at_once, self.under_way + 1) // 2)
        if is_outage or timed_out or retry_after_s is not None:
            self._hold(sent, now, retry_after_s)

    def withdrawn(self, sent: Try) -> None:
        """It has ended with no answer."""
        self.under_way -= 1
        self._tokens.balance += sent.tokens
        self._sent_since_refusal -= sent.sent_at > self._refused_at

    def _hold(self, sent: Try, now: float, retry_after_s: float | None) -> None:
        if sent.sent_at > self._setback_at:
            self._setback_at, self._setbacks = now, self._setbacks + 1
        wait_s = back_off_s(max(1, self._setbacks)) if retry_after_s is None else retry_after_s
        self.held_until = max(self.held_until, now + wait_s)

    def _rate(self, now: float) -> float:
        calm_s = max(0.0, now - self.held_until)
        if calm_s > _FORGET_S:
            self._found_rate = math.inf
        return self._found_rate * _BELOW_REFUSAL * math.exp2((min(calm_s, _FORGET_S) / _DOUBLING_S) ** 2)

    def _accepted_rate(self, now: float) -> float:
        """At a refusal the server's allowance is used up. So what it took between two is what it allows."""
        tried = len(self._recent) / max(1.0, now - self._recent[0])
        if self._found_rate == math.inf:
            return tried
        accepted = self._sent_since_refusal / (now - self._refused_at)
        # It may have taken less only because less was sent, or because it was down.
        return max(accepted, min(tried, self._found_rate) / 2, 1 / _LONGEST_BACK_OFF_S)
