"""What a setting does to the answers.

Two samples part ways at their first different token, however alike their models are. So each setting reads the
baseline's own answers instead, and is asked at each token what it would have said.
"""

import json
import statistics
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from promptmill.protocol.bodies import Answer
from promptmill.protocol.rows import Row

from .requests import as_generation, as_greedy, for_logprobs, has_a_result, with_params
from .trial import Trial

_ANSWERS, _ANSWER_TOKENS, _RESULTS = 48, 256, 200
_MOST_TOKENS = 4096  # vLLM makes the logits of a whole prompt at once, which takes gigabytes.
_NGRAM = 3
_GREEDY_TOKENS, _LIKELIEST = 64, 5
_NEAR_TIE = 0.5  # Rounding may put a token first whose logprob is up to this much lower.
_TEST_OF_TOKENIZERS = "Two tokenizers seldom agree on all of this: 12,345 naïve 日本語 x_y()\n"


class _Text(NamedTuple):
    """A prompt of the sample with the baseline's answer."""

    request: Row
    tokens: list[int]
    answer_tokens: int  # the last ones


class _Reading(NamedTuple):
    """What a model made of one token of an answer."""

    token: str | int  # its text, or its id where the engine gives none
    likeliest: str | int
    logprob: float  # of the token that is there


@dataclass(frozen=True)
class Agreement:
    """With the baseline. What could not be compared is None."""

    same_tokens: float | None = None  # the share of places with the same likeliest token
    logprob_change: float | None = None  # the mean of its absolute value
    changed_results: int | None = None
    compared_results: int = 0
    note: str | None = None  # why no tokens were compared
    strayed_answers: float | None = None  # the share of greedy answers that leave the baseline's where there is no tie


class Reference:
    """The baseline's answers to the first of `requests`."""

    def __init__(self, baseline: Trial, requests: list[Row]) -> None:
        asked = [each for request in requests if (each := as_generation(request, _ANSWER_TOKENS))][:_ANSWERS]
        most_tokens = min(_MOST_TOKENS, baseline.info.max_model_len - 1)
        self._texts = []
        for request, answer in zip(asked, baseline.ask(asked), strict=True):
            if "outputs" in answer and (said := answer["outputs"][0]["token_ids"]):
                tokens = (answer["prompt_token_ids"] + said)[-most_tokens:]
                self._texts.append(_Text(request, tokens, min(len(said), len(tokens) - 1)))
        self._tokenized = baseline.tokenize(_TEST_OF_TOKENIZERS) if self._texts else None
        self._as_strings = [baseline.detokenize(text.tokens) for text in self._texts]
        self._readings = _read(baseline, self._texts)
        # Reading a text does not show what a setting does only while it generates, as speculation does.
        self._greedy = [as_greedy(text.request, _GREEDY_TOKENS) for text in self._texts]
        self._greedy_answers = baseline.ask([with_params(each, logprobs=_LIKELIEST) for each in self._greedy])
        # At temperature 0, so that a result changes only if the model does.
        greedy = [with_params(each, temperature=0, n=1) for each in requests if has_a_result(each)]
        self._for_results = greedy[:_RESULTS]
        self._results = [*map(_result_of, baseline.ask(self._for_results))]

    def compare(self, trial: Trial) -> Agreement:
        """Have this setting read the baseline's answers, and give its own results."""
        results = map(_result_of, trial.ask(self._for_results))
        changed = sum(ours != theirs for ours, theirs in zip(results, self._results, strict=True))
        counts = (changed if self._results else None, len(self._results))
        if not self._texts:
            return Agreement(None, None, *counts, "the rows are not text that the model answers")
        has_same_tokens = trial.tokenize(_TEST_OF_TOKENIZERS) == self._tokenized
        both = zip(
            _read(trial, self._texts if has_same_tokens else self._in_its_tokens(trial)), self._readings, strict=True
        )
        pairs = [pair for ours, theirs in both for pair in (zip if has_same_tokens else _aligned)(ours, theirs)]
        changes = [abs(ours.logprob - theirs.logprob) for ours, theirs in pairs if ours.token == theirs.token]
        if not changes:
            return Agreement(None, None, *counts, "it gave no logprobs for the baseline's answers")
        same = statistics.fmean(ours.likeliest == theirs.likeliest for ours, theirs in pairs)
        strayed = statistics.fmean(map(has_strayed, trial.ask(self._greedy), self._greedy_answers))
        return Agreement(same, statistics.fmean(changes), *counts, strayed_answers=strayed)

    def repeated_share(self) -> float:
        """Of the answers' tokens, those that n-gram speculation would guess from the text before them."""
        guessed = 0
        for _, tokens, answer_tokens in self._texts:
            followers: dict[tuple[int, ...], int] = {}
            for place in range(_NGRAM, len(tokens)):
                before = tuple(tokens[place - _NGRAM : place])
                guessed += place >= len(tokens) - answer_tokens and followers.get(before) == tokens[place]
                followers[before] = tokens[place]
        return guessed / max(1, sum(text.answer_tokens for text in self._texts))

    def _in_its_tokens(self, trial: Trial) -> list[_Text]:
        """For a model with another tokenizer, which may need more tokens for the answers."""
        most_tokens = min(_MOST_TOKENS, trial.info.max_model_len - 1)
        its_own = (trial.tokenize(each)[-most_tokens:] for each in self._as_strings)
        return [_Text(text.request, tokens, len(tokens) - 1) for text, tokens in zip(self._texts, its_own, strict=True)]


def has_strayed(ours: Answer, baselines: Answer) -> bool:
    """Whether two greedy answers part ways other than at a near tie. If either has failed, that is not known."""
    if "outputs" not in ours or "outputs" not in baselines:
        return False
    tokens, theirs = ours["outputs"][0]["token_ids"], baselines["outputs"][0]
    for token, their_token, top in zip(tokens, theirs["token_ids"], theirs.get("logprobs") or (), strict=False):
        if top and token != their_token:
            logprobs = {each: logprob for each, (logprob, _, _) in top.items()}
            # A token that is not listed is at most as likely as the last one that is.
            at_most = logprobs.get(token, min(logprobs.values()))
            return logprobs[their_token] - at_most > _NEAR_TIE
    return len(tokens) != len(theirs["token_ids"])


def _read(trial: Trial, texts: list[_Text]) -> list[list[_Reading]]:
    answers = trial.ask([for_logprobs(text.tokens, text.request) for text in texts])
    return [_readings(text, answer) for text, answer in zip(texts, answers, strict=True)]


def _aligned(ours: list[_Reading], theirs: list[_Reading]) -> list[tuple[_Reading, _Reading]]:
    """Of two tokenizers' readings, those that start at the same place in the text."""

    def by_place(readings: list[_Reading]) -> dict[int, _Reading]:
        from_the_end = accumulate(len(str(each.token)) for each in reversed(readings))
        return dict(zip(from_the_end, reversed(readings), strict=True))

    our_places = by_place(ours)
    return [(our_places[place], reading) for place, reading in by_place(theirs).items() if place in our_places]


def _readings(text: _Text, answer: Answer) -> list[_Reading]:
    """There are none if the request has failed. Of tokens that are equally likely, the lowest counts as likeliest."""
    last = slice(-text.answer_tokens, None)
    readings = []
    for token, top in zip(text.tokens[last], answer.get("prompt_logprobs", [])[last], strict=False):
        if top:
            _, likeliest = min((-logprob, each) for each, (logprob, _, _) in top.items())
            readings.append(_Reading(top[token][2] or token, top[likeliest][2] or likeliest, top[token][0]))
    return readings


def _result_of(answer: Answer) -> Any:
    if "probs" in answer:
        return max(answer["probs"], key=answer["probs"].__getitem__)
    if "error" in answer:
        return answer["error"][0]
    sample = answer["outputs"][0]
    text = sample.get("content", sample["text"]) or ""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
