"""The workloads that have several calls for each row: as a function for `map`, and as one pass for each stage."""

import asyncio
import uuid
from typing import Any

from .workloads import VERDICT_TOKENS, Item


def by_map(pool: Any, items: list[Item]) -> list[Any]:
    """Every output of every row."""
    salt, outputs = uuid.uuid4().hex[:8], []

    async def ask(llm: Any, messages: list[dict[str, str]], params: dict[str, Any]) -> Any:
        outputs.append(output := await llm.chat(messages, **params))
        return output

    async def converse(llm: Any, row: dict[str, int]) -> None:
        item = items[row["number"]]
        messages = _opening(item, salt)
        answer = await ask(llm, messages, _params(item.output_tokens, item.samples))
        for question in item.later_turns:
            messages = _continued(messages, answer, question)
            answer = await ask(llm, messages, _params(item.output_tokens))
        verdicts = (_for_the_judge(item, salt, sample) for sample in answer.outputs if item.rubric)
        await asyncio.gather(*(ask(llm, each, _params(VERDICT_TOKENS)) for each in verdicts))

    result = pool.map(converse, [{"number": number} for number in range(len(items))], use_tqdm=False)
    assert not result.failed, result.failed[0]
    return outputs


def by_passes(engine: Any, params_type: Any, items: list[Item]) -> list[Any]:
    """The same, with one call of `chat` for each turn, and one for the judge."""

    def ask(conversations: list[Any], params: dict[str, Any]) -> list[Any]:
        return list(engine.chat(conversations, params_type(**params), use_tqdm=False))

    salt, first = uuid.uuid4().hex[:8], items[0]
    conversations = [_opening(item, salt) for item in items]
    answers = ask(conversations, _params(first.output_tokens, first.samples))
    outputs = [*answers]
    for turn in range(len(first.later_turns)):
        rows = zip(conversations, answers, items, strict=True)
        conversations = [_continued(messages, answer, item.later_turns[turn]) for messages, answer, item in rows]
        outputs += (answers := ask(conversations, _params(first.output_tokens)))
    if first.rubric:
        pairs = zip(items, answers, strict=True)
        verdicts = [_for_the_judge(item, salt, sample) for item, answer in pairs for sample in answer.outputs]
        outputs += ask(verdicts, _params(VERDICT_TOKENS))
    return outputs


def _params(tokens: int | None, samples: int = 1) -> dict[str, Any]:
    return {"temperature": 1.0, "ignore_eos": True, "max_tokens": tokens, "n": samples}


def _opening(item: Item, salt: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": salt}, {"role": "user", "content": item.text}]


def _continued(messages: list[dict[str, str]], answer: Any, question: str) -> list[dict[str, str]]:
    return [*messages, {"role": "assistant", "content": answer.outputs[0].text}, {"role": "user", "content": question}]


def _for_the_judge(item: Item, salt: str, sample: Any) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": f"{salt} {item.rubric}"},
        {"role": "user", "content": f"{item.text}\n\n{sample.text}"},
    ]
