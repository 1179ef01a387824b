"""One output from those of a request's parts, as if one worker had run the whole request."""

from collections.abc import Sequence
from typing import Any

import msgpack

from promptmill.protocol import limits, parts
from promptmill.protocol.bodies import error_output, pack, unpack
from promptmill.protocol.rows import ABORTED, CUT, FAILED, MOST_TOKENS, OK, Output

_DEFAULT_WEIGHTS = pack("default")

_Fields = dict[str, bytes]  # an answer, with each field still packed


def join(ticket: int, outputs: Sequence[Output]) -> Output:
    """The outputs are in the order in which they finished."""
    in_order = sorted(outputs, key=lambda output: output.ticket)
    outcomes = {output.outcome for output in outputs}
    outcome = next(each for each in (ABORTED, FAILED, CUT, OK) if each in outcomes)
    try:
        answers = {output.ticket: parts.packed_fields(output.body) for output in outputs}
        # A part that has no samples at all was refused, or met a fault, and then so does the request.
        if refusal := next((output for output in in_order if "outputs" not in answers[output.ticket]), None):
            return refusal._replace(ticket=ticket)
        body = _joined_body(answers, is_aborted=outcome == ABORTED)
    except parts.UNREADABLE:
        return error_output(ticket, "engine_error", "a worker's answer for some of the samples is not readable")
    if len(body) > limits.OUTPUT_BYTES:
        reason = f"the output has {len(body):,} bytes, over the limit of {limits.OUTPUT_BYTES:,}"
        return error_output(ticket, "too_large", reason)
    # The prompt counts once, although each part's worker has read it.
    counted = next((output for output in in_order if output.prompt_tokens), in_order[0])
    output_tokens = min(sum(output.output_tokens for output in outputs), MOST_TOKENS)
    return Output(ticket, outcome, counted.prompt_tokens, counted.cached_tokens, output_tokens, body)


def _joined_body(answers: dict[int, _Fields], *, is_aborted: bool) -> bytes:
    in_order = [answers[ticket] for ticket in sorted(answers)]
    joined: _Fields = {}
    for answer in in_order:
        joined = answer | joined  # so the earliest sample's error is the request's
    joined["outputs"] = _concatenate([answer["outputs"] for answer in in_order])
    if is_aborted:
        joined.pop("error", None)
    for name in ("made_by", "weights", "earlier_weights"):
        joined.pop(name, None)
    joined |= _weight_versions(answers)
    if "earlier_weights" not in joined and (made_by := _common_fingerprint(in_order)):
        joined["made_by"] = pack(made_by)
    header: bytes = msgpack.Packer().pack_map_header(len(joined))
    return header + b"".join(pack(name) + value for name, value in joined.items())


def _concatenate(packed_lists: list[bytes]) -> bytes:
    count, items = 0, []
    for packed in packed_lists:
        reader = parts.reader_of(packed)
        count += reader.read_array_header()
        items.append(packed[reader.tell() :])
    header: bytes = msgpack.Packer().pack_array_header(count)
    return header + b"".join(items)


def _common_fingerprint(answers: list[_Fields]) -> str | None:
    """That of a part which met the end of the context is longer, and then holds for the whole answer."""
    if not all("made_by" in answer for answer in answers):
        return None
    fingerprints: list[str] = [unpack(answer["made_by"]) for answer in answers]
    longest = max(fingerprints, key=len)
    return longest if all(longest.startswith(each) for each in fingerprints) else None


def _weight_versions(answers: dict[int, _Fields]) -> _Fields:
    """The weights may have been replaced while some parts ran, or between one part and the next."""
    versions: list[str] = []  # from the oldest to the newest
    histories: dict[int, tuple[dict[str, Any], str]] = {}
    for ticket, answer in answers.items():
        earlier = dict(unpack(answer["earlier_weights"])) if "earlier_weights" in answer else {}
        last = unpack(answer.get("weights", _DEFAULT_WEIGHTS))
        if "prompt_tokens" not in answer:
            continue  # it was aborted before it met any weights
        histories[ticket] = earlier, last
        place = len(versions)
        for version in reversed([*earlier, last]):
            if version not in versions:
                versions.insert(place, version)
            place = versions.index(version)
    fields = {"weights": pack(versions[-1])} if versions and versions[-1] != "default" else {}
    if len(versions) < 2:
        return fields
    # Each sample's length when a version was replaced. A sample that is left out had finished by then.
    lengths: dict[str, dict[int, int]] = {version: {} for version in versions[:-1]}
    for ticket, (earlier, last) in histories.items():
        for version in versions[: versions.index(last)]:
            lengths[version] |= earlier.get(version, dict.fromkeys(parts.samples_of(ticket), 0))
    return fields | {"earlier_weights": pack(list(lengths.items()))}
