"""A kept answer holds no prompt. Where a caller reads a reused answer's prompt, a worker makes it from the request."""

from collections.abc import Sequence
from typing import Any

from promptmill.protocol.bodies import SCORING_TASKS, Answer, pack, unpack
from promptmill.protocol.rows import Row

from ..jobs.live import LiveCall
from ..jobs.outputs import PROMPT_FIELDS


def without_prompt(answer: Answer, body: bytes) -> bytes:
    """`body` is the answer, packed."""
    if answer.keys().isdisjoint(PROMPT_FIELDS):
        return body
    return pack({name: value for name, value in answer.items() if name not in PROMPT_FIELDS})


def shows_its_prompt(request: Row) -> bool:
    """Whether this request's output has `prompt_token_ids`."""
    body = unpack(request.body)
    return bool(body.get("echo", True)) and body.get("task") not in ("http", *SCORING_TASKS)


async def rebuilt_prompts(call: LiveCall, requests: Sequence[Row]) -> list[Answer]:
    """The `PROMPT_FIELDS` of each request's answer. `call` is a new one, and no model runs for it."""
    prompts: list[Any] = [{}] * len(requests)
    try:
        call.add([each._replace(body=pack(unpack(each.body) | {"prompt_only": True})) for each in requests], last=True)
        while (outputs := await call.next_outputs()) is not None:
            for output in outputs:
                answer = unpack(output.body)
                prompts[output.ticket] = {name: answer.get(name) for name in PROMPT_FIELDS}
    finally:
        call.close()
    return prompts
