"""What a run does with each row: `OneRequest`, which has a module of its own, `Turns` or `Function`."""

from dataclasses import replace
from typing import Protocol

from promptmill.client.cache.keys import AnswerId, content_of
from promptmill.protocol.bodies import Answer, unpack
from promptmill.protocol.rows import Row

from .functions.calls import Question
from .functions.llm import PipelineLLM
from .functions.row_runner import RowRunner
from .functions.row_state import RowState
from .functions.user_function import run_function
from .output_rows import OutputRow, output_row, validated
from .spec import RunSpec


class RowTask(Protocol):
    """Runs every row of the input, and adds what becomes of it to the run's `RowStore`."""

    async def run(self) -> None:
        """Raises whatever stops the whole run. A row's own failure is only in its output row."""


def needs_coroutines(spec: RunSpec) -> bool:
    """Whether each row must run by itself: for its function, its turns, or an option that is about single rows."""
    pipeline, has_turns = spec.pipeline, spec.source.prompt_options.turns_column is not None
    if pipeline is None:
        return False
    return bool(spec.has_function or has_turns or pipeline.concurrency or pipeline.row_timeout or pipeline.trace)


class Function(RowRunner):
    """Calls the user's function for each row."""

    async def work(self, row: RowState) -> list[OutputRow]:
        """A record for each value that the function returns or yields."""
        assert self.pipeline.function
        return await run_function(self.pipeline.function, PipelineLLM(self.pipeline, self.calls, self.steps, row), row)


class Turns(RowRunner):
    """Sends each of a user's turns after the model's answer to the one before. A template's row has only one."""

    async def work(self, row: RowState) -> list[OutputRow]:
        """The row's one record. It has the last answer's columns, and every answer under `answers`."""
        given, request, answer_id = row.row.given, row.row.request, row.row.answer_id
        assert given and given.prompt and request and answer_id
        if self.spec.source.prompt_options.turns_column is None:
            return [await self._answer(row, request, answer_id, row.row.where)]
        last = await self._answer(row, request, answer_id, f"{row.row.where}: turn 1")
        answers, messages = [last], given.prompt["messages"]
        for number, turn in enumerate(given.later_turns, 2):
            where = f"{row.row.where}: turn {number}"
            if "error" in last:
                break
            if last.get("tool_calls"):
                reason = "the answer before it calls a tool, which only a function (--fn) can run"
                last = last | {"error": {"code": "invalid_request", "message": f"{where}: {reason}"}}
                break
            # As on a chat server, the model does not see its earlier reasoning again.
            messages = [*messages, {"role": "assistant", "content": last["text"] or ""}]
            messages.append({"role": "user", "content": turn})
            with_turn = replace(given, prompt=given.prompt | {"messages": messages})
            request = self.spec.request.encode(with_turn, self.spec.source)
            if request.outcome is not None:
                last = output_row(unpack(request.body), {}, where, [])
                break
            # The first turn's count tells equal rows apart. Counting again would depend on which of them was quicker.
            last = await self._answer(row, request, answer_id._replace(content=content_of(request)), where)
            answers.append(last)
        return [last | _whole(answers)]

    async def _answer(self, row: RowState, request: Row, answer_id: AnswerId, where: str) -> OutputRow:
        async def accept(answer: Answer) -> bool:
            if answer.get("aborted"):
                answer["error"] = "aborted", "the request was aborted"
            return "error" not in validated(answer, self.spec.request.answer_schema)

        samples = self.spec.request.params_of(row.row.given).get("n")
        question = Question(self.spec.pool.model, request, answer_id, samples if isinstance(samples, int) else 1)
        return output_row(await self.calls.answer(row, question, accept), {}, where, row.row.output_keys or [])


def _whole(answers: list[OutputRow]) -> OutputRow:
    given = [{key: value for key, value in each.items() if key != "error"} for each in answers if "text" in each]
    if not given:
        return {}
    return {"answers": given} | {key: sum(each[key] for each in given) for key in ("prompt_tokens", "output_tokens")}
