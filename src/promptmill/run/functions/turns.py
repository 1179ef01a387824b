"""A row of `--turns-column`: each of the user's turns follows the model's answer to the one before."""

from dataclasses import replace

from promptmill.client.cache.keys import content_of
from promptmill.protocol.bodies import unpack

from ..output_rows import OutputRow, answer_columns
from ..spec import Plan
from .calls import Calls
from .row_state import RowState
from .user_function import answer_request


async def run_turns(plan: Plan, calls: Calls, row: RowState) -> list[OutputRow]:
    """The row's one record. It has the last answer's columns, and every answer under `answers`."""
    source, request, draw = row.row.conversation, row.row.request, row.row.draw
    assert source and source.prompt and request and draw
    last = await answer_request(plan, calls, row, request, draw, f"{source.where}: turn 1: ")
    answers, messages = [last], source.prompt["messages"]
    for number, turn in enumerate(source.later_turns, 2):
        where = f"{source.where}: turn {number}: "
        if "error" in last:
            break
        if last.get("tool_calls"):
            reason = "the answer before it calls a tool, which only a function (--fn) can run"
            last = last | {"error": {"code": "invalid_request", "message": where + reason}}
            break
        # As on a chat server, the model does not see its earlier reasoning again.
        messages = [*messages, {"role": "assistant", "content": last["text"] or ""}, {"role": "user", "content": turn}]
        prompt = source.prompt | {"messages": messages}
        request = plan.recipe.encode(replace(source, prompt=prompt), plan.source, None, None)
        if request.outcome is not None:
            last = answer_columns(unpack(request.body), where, parse=False)
            break
        # The first turn's count tells equal rows apart. Counting again would depend on which of them was quicker.
        last = await answer_request(plan, calls, row, request, draw._replace(content=content_of(request)), where)
        answers.append(last)
    return [last | _whole(answers)]


def _whole(answers: list[OutputRow]) -> OutputRow:
    given = [{key: value for key, value in each.items() if key != "error"} for each in answers if "text" in each]
    if not given:
        return {}
    return {"answers": given} | {key: sum(each[key] for each in given) for key in ("prompt_tokens", "output_tokens")}
