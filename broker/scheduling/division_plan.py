"""How the samples of a few requests are divided among idle workers.

Each part's worker has to read the prompt, so requests stay whole while every worker has work.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from promptmill.protocol.parts import divisible_samples
from promptmill.protocol.rows import Request

FEW_REQUESTS = 8  # for each idle worker; more than this are spread evenly enough as they are
LEAST_PART = 8  # samples; a step with fewer takes no less time
_BYTES_A_TOKEN = 5
_ANSWER_TOKENS = 1000  # assumed where there is no limit
_PROMPT_TOKENS_AN_ANSWER_TOKEN = 4  # about so many cost as much as one token of an answer


class Piece(NamedTuple):
    """Some or all of a request's samples, and the idle worker that should run them."""

    samples: range
    worker: int


def plan(requests: Sequence[Request], workers: int) -> list[list[Piece]]:
    """The pieces of each request, in the order of their samples. It is empty if no request is worth dividing."""
    counts = [divisible_samples(request) for request in requests]
    if all(_cheap_parts(request, count, workers) for request, count in zip(requests, counts, strict=True)):
        # Every worker gets some of every request, so it does not matter which prompts turn out to have long answers.
        return [_evenly(count, workers) for count in counts]
    pieces = list(_end_to_end(requests, counts, workers))
    return pieces if any(len(its) > 1 for its in pieces) else []


def _evenly(count: int, workers: int) -> list[Piece]:
    ends = [count * number // workers for number in range(workers + 1)]
    return [Piece(range(start, stop), worker) for worker, (start, stop) in enumerate(pairwise(ends))]


def _end_to_end(requests: Sequence[Request], counts: list[int], workers: int) -> Iterator[list[Piece]]:
    """Lay all the samples in a row, and give each worker an equal stretch. That makes the fewest cuts."""
    total = sum(counts)
    borders = [total * number // workers for number in range(1, workers)]
    for request, count, offset in zip(requests, counts, accumulate(counts, initial=0), strict=False):
        least, cuts = _least_part(request), [0]
        for border in borders:
            if cuts[-1] + least <= border - offset <= count - least:
                cuts.append(border - offset)
        # A piece goes to the worker in whose stretch its middle lies.
        yield [
            Piece(range(start, stop), (2 * offset + start + stop) * workers // (2 * total))
            for start, stop in pairwise([*cuts, count])
        ]


def _least_part(request: Request) -> int:
    """Fewer samples than this would cost less than their prompt."""
    return max(LEAST_PART, int(_prompt_in_samples(request)))


def _cheap_parts(request: Request, count: int, workers: int) -> bool:
    """Whether each worker could get a part of which the prompt is only a twentieth."""
    return count // workers >= max(LEAST_PART, 20 * _prompt_in_samples(request))


def _prompt_in_samples(request: Request) -> float:
    """What the prompt costs, where one sample costs 1."""
    prompt_tokens = len(request.body) / _BYTES_A_TOKEN
    return prompt_tokens / _PROMPT_TOKENS_AN_ANSWER_TOKEN / (request.max_tokens or _ANSWER_TOKENS)
