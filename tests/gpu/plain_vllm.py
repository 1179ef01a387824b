"""`vllm.LLM` in a process of its own, with nothing of promptmill's in it."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

_llm = None


class PlainVllm(ProcessPoolExecutor):
    """It starts at once, in the background. Prompts are lists of token ids."""

    def __init__(self, model, options):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._started = self.submit(_start, model, options)

    def samples(self, prompts, params, adapter=None):
        """For each sample its prompt, its tokens and their logprobs."""
        return self._call(_samples, prompts, params, adapter)

    def logprobs_without_the_cache(self, samples, adapter=None):
        """For each sample, the logprobs of its tokens when all of its text is computed anew."""
        return self._call(_logprobs_without_the_cache, samples, adapter)

    def _call(self, function, *args):
        self._started.result()
        return self.submit(function, *args).result()


def samples_of(prompts, outputs):
    return [
        (prompt, list(sample.token_ids), _logprobs(sample.token_ids, sample.logprobs))
        for prompt, output in zip(prompts, outputs, strict=True)
        for sample in output.outputs
    ]


def _logprobs(tokens, tops):
    return [top[token].logprob for token, top in zip(tokens, tops, strict=True)]


def _start(model, options):
    global _llm
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    _llm = LLM(model, **options)


def _generate(prompts, params, adapter):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    params = [SamplingParams(**each, detokenize=False) for each in params]
    return _llm.generate(prompts, params, use_tqdm=False, lora_request=adapter and LoRARequest("a", 1, adapter))


def _samples(prompts, params, adapter):
    return samples_of(prompts, _generate(prompts, params, adapter))


def _logprobs_without_the_cache(samples, adapter):
    params = {"max_tokens": 1, "prompt_logprobs": 0, "skip_reading_prefix_cache": True}
    outputs = _generate([prompt + tokens for prompt, tokens, _ in samples], [params] * len(samples), adapter)
    pairs = zip(samples, outputs, strict=True)
    return [_logprobs(tokens, output.prompt_logprobs[len(prompt) :]) for (prompt, tokens, _), output in pairs]
