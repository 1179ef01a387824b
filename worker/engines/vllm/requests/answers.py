"""From vLLM's outputs to ours."""

from typing import Any

from promptmill.protocol.bodies import Answer, Completion, Logprobs


def to_answer(output: Any, *, echo: bool) -> Answer:
    """From a whole output, or from a delta."""
    if any(completion.finish_reason == "error" for completion in output.outputs):
        return Answer(error=("engine_error", "the engine could not run this request; the worker's log says why"))
    answer = Answer(
        outputs=[_completion(completion) for completion in output.outputs],
        prompt_tokens=len(output.prompt_token_ids),
        cached_tokens=output.num_cached_tokens or 0,
    )
    if any(completion.finish_reason == "abort" for completion in output.outputs):
        answer["aborted"] = True
    if accepted := sum(map(_accepted_drafts, output.outputs)):
        answer["accepted_drafts"] = accepted
    if echo:
        answer["prompt"], answer["prompt_token_ids"] = output.prompt, output.prompt_token_ids
    if output.prompt_logprobs:
        answer["prompt_logprobs"] = _logprobs(output.prompt_logprobs)
    if (scores := getattr(output, "prompt_token_id_logprobs", None)) is not None:  # 0.26 lacks it
        answer["prompt_token_id_logprobs"] = scores.tolist()
    return answer


def _completion(sample: Any) -> Completion:
    completion = Completion(text=sample.text, token_ids=list(sample.token_ids), finish_reason=sample.finish_reason)
    if sample.index:
        completion["index"] = sample.index
    if sample.stop_reason is not None:
        completion["stop_reason"] = sample.stop_reason
    if sample.logprobs is not None:
        completion["cumulative_logprob"] = sample.cumulative_logprob
        completion["logprobs"] = _logprobs(sample.logprobs)
    return completion


def _accepted_drafts(sample: Any) -> int:
    metrics = getattr(sample, "spec_decode_metrics", None)  # Older versions lack it.
    return sum(accepted * steps for accepted, steps in enumerate(metrics.histogram)) if metrics else 0


def _logprobs(positions: Any) -> Logprobs:
    return [
        None if top is None else {token: (p.logprob, p.rank, p.decoded_token) for token, p in top.items()}
        for top in positions
    ]
