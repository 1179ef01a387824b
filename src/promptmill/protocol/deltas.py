"""A streamed answer in parts: putting them together, and taking the part that a reader has not seen."""

from typing import Any, cast

from .bodies import Answer, Completion

_GROWING = ("text", "token_ids", "logprobs")


def extend(answer: Answer, delta: Answer) -> None:
    """The first part brings the prompt, and each brings the samples that have moved."""
    samples = answer.get("outputs", [])
    for new in delta.get("outputs", ()):
        index = new.get("index", 0)
        samples += [Completion(text="", token_ids=[], finish_reason=None) for _ in range(len(samples), index + 1)]
        sample = cast(dict[str, Any], samples[index])
        for key, value in cast(dict[str, Any], new).items():
            if key in _GROWING:
                sample.setdefault(key, type(value)())
                sample[key] += value
            else:
                sample[key] = value
    sent = answer["response"][1] if "response" in answer else ""
    answer.update(delta)
    if samples:
        answer["outputs"] = samples
    if "response" in delta:
        answer["response"] = delta["response"][0], sent + delta["response"][1]


class Reading:
    """How much of a growing answer its reader has had."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[int, str], int] = {}

    def news(self, answer: Answer) -> Answer:
        news = answer.copy()
        if "outputs" in answer:
            news["outputs"] = [self._sample(index, sample) for index, sample in enumerate(answer["outputs"])]
        if "response" in answer:
            news["response"] = answer["response"][0], self._unseen(0, "response", answer["response"][1])
        return news

    def _sample(self, index: int, sample: Completion) -> Completion:
        unseen = {key: self._unseen(index, key, value) if key in _GROWING else value for key, value in sample.items()}
        return cast(Completion, unseen | {"length": len(sample["token_ids"])})

    def _unseen(self, index: int, key: str, value: Any) -> Any:
        seen, self._lengths[index, key] = self._lengths.get((index, key), 0), len(value)
        return value[seen:]
