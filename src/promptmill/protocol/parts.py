"""A *part* is some of a request's `n` samples, so that several workers can share one request.

It has its request's body, and a ticket that also says which samples are meant. vLLM draws sample `i` with `seed + i`,
so a part whose seed starts further on gives the very samples that the whole request would.
"""

from typing import Any

import msgpack

from promptmill.errors import RequestError

from . import limits
from .bodies import Answer, Body, aborted_answer, pack, unpack
from .rows import ABORTED, Output, Request

# From the top, a part's ticket has a flag, its first sample, its last sample, and its request's ticket.
_SAMPLE_BITS = (limits.SAMPLES - 1).bit_length()
_FLAG_BIT = 62
_TICKET_BITS = _FLAG_BIT - 2 * _SAMPLE_BITS
_FLAG = 1 << _FLAG_BIT
_NAME_OF_N = pack("n")
UNREADABLE = (ValueError, TypeError, AttributeError, KeyError, msgpack.UnpackException)


def part_ticket(whole: int, samples: range) -> int:
    return _FLAG | (samples[0] << _SAMPLE_BITS | samples[-1]) << _TICKET_BITS | whole


def is_part(ticket: int) -> bool:
    return ticket >= _FLAG


def whole_ticket(ticket: int) -> int:
    """The ticket of a part's request. Any other ticket is its own."""
    return ticket % (1 << _TICKET_BITS) if ticket >= _FLAG else ticket


def samples_of(ticket: int) -> range:
    first, last = divmod((ticket - _FLAG) >> _TICKET_BITS, 1 << _SAMPLE_BITS)
    return range(first, last + 1)


def divisible_samples(request: Request) -> int:
    """The request's `n`, or 1 if it has to stay as it is. Its prompt is not read."""
    if _NAME_OF_N not in request.body or request.ticket >> _TICKET_BITS:
        return 1
    try:
        fields = packed_fields(request.body)
        if "kept" in fields:  # Its worker decides which samples still have to run.
            return 1
        options = {name: unpack(fields[name]) for name in fields.keys() & {"task", "stream", "prompt_only", "seed"}}
        if options.get("task", "generate") != "generate" or options.get("stream") or options.get("prompt_only"):
            return 1
        return _divisible_samples(unpack(unpack(fields["params"])), options.get("seed"))
    except UNREADABLE:
        return 1  # Its worker says what is wrong with it.


def narrow(body: Body, ticket: int) -> tuple[int, int]:
    """Make the body ask only for the part's samples. Returns the number of the first, and the request's own `n`."""
    samples = samples_of(ticket)
    try:
        total = _divisible_samples(unpack(body.params), body.seed)
    except UNREADABLE:
        total = 1
    if total == 1 or not samples or samples.stop > total:
        raise RequestError("the request does not have the samples that its ticket names")
    ask_only_for(body, samples)
    return samples.start, total


def ask_only_for(body: Body, samples: range) -> None:
    """Change the body's `n` and its seed, so that it gives these of its samples."""
    params = unpack(body.params)
    params["n"] = len(samples)
    if params.get("seed") is not None:
        params["seed"] += samples.start
    if body.seed is not None:
        body.seed += samples.start
    body.params = pack(params)


def number_samples(answer: Answer, ticket: int) -> None:
    """Give the samples in a part's answer the numbers that they have in the whole request."""
    samples = samples_of(ticket)
    if "outputs" in answer:
        # A part that was aborted before it started has one empty sample for them all.
        given = answer["outputs"] + aborted_answer()["outputs"] * (len(samples) - len(answer["outputs"]))
        answer["outputs"] = [sample | {"index": number} for number, sample in enumerate(given, samples.start)]
    if "earlier_weights" in answer:
        answer["earlier_weights"] = [
            (version, {samples.start + number: length for number, length in lengths.items()})
            for version, lengths in answer["earlier_weights"]
        ]


def aborted_part(ticket: int) -> Output:
    """For a part that no worker has."""
    answer = aborted_answer()
    number_samples(answer, ticket)
    return Output(ticket, ABORTED, 0, 0, 0, pack(answer))


def packed_fields(packed: bytes) -> dict[str, bytes]:
    """The fields of a body or an answer, each still packed, since a long prompt or many tokens are slow to unpack."""
    reader = reader_of(packed)
    fields = {}
    for _ in range(reader.read_map_header()):
        name, start = reader.unpack(), reader.tell()
        reader.skip()
        fields[name] = packed[start : reader.tell()]
    return fields


def reader_of(packed: bytes) -> Any:
    reader = msgpack.Unpacker(max_buffer_size=len(packed))
    reader.feed(packed)
    return reader


def _divisible_samples(params: dict[str, Any], row_seed: int | None) -> int:
    samples = params.get("n", 1)
    if not (isinstance(samples, int) and 1 <= samples <= limits.SAMPLES):
        return 1
    # To vLLM a seed of -1 means none, so a negative one cannot be moved on.
    seeds = [seed for seed in (params.get("seed"), row_seed) if seed is not None]
    return samples if all(type(seed) is int and 0 <= seed < 2**63 - samples for seed in seeds) else 1
