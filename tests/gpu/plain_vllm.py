"""`vllm.LLM` in a process of its own, with nothing of promptmill's in it."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path


class PlainVllm(ExitStack):
    """It starts at once, in the background, and ends after one call. Prompts are lists of token ids."""

    def __init__(self, model, options, adapter=None):
        super().__init__()
        self._answer = Path(self.enter_context(tempfile.TemporaryDirectory()), "answer.json")
        command = [sys.executable, "-m", __name__, json.dumps([model, options, adapter]), self._answer]
        env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        self._process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=env, text=True))
        self.callback(self._process.kill)

    def samples(self, prompts, params):
        """For each sample its prompt, its tokens and their logprobs."""
        return self._call("samples", prompts, params)

    def logprobs(self, samples):
        """For each sample, the logprobs of its tokens when they are read as a part of the prompt."""
        return self._call("logprobs", samples)

    def _call(self, *request):
        self._process.communicate(json.dumps(request))
        assert self._process.returncode == 0
        return json.loads(self._answer.read_text())


def samples_of(prompts, outputs):
    return [
        (prompt, list(sample.token_ids), _logprobs(sample.token_ids, sample.logprobs))
        for prompt, output in zip(prompts, outputs, strict=True)
        for sample in output.outputs
    ]


def _logprobs(tokens, tops):
    return [top[token].logprob for token, top in zip(tokens, tops, strict=True)]


def main(model, options, adapter):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    llm = LLM(model, **options)

    def generate(prompts, params):
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        params = [SamplingParams(**each, detokenize=False) for each in params]
        return llm.generate(prompts, params, use_tqdm=False, lora_request=adapter and LoRARequest("a", 1, adapter))

    match json.load(sys.stdin):
        case "samples", prompts, params:
            return samples_of(prompts, generate(prompts, params))
        case "logprobs", samples:
            texts = [prompt + tokens for prompt, tokens, _ in samples]
            pairs = zip(samples, generate(texts, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(texts)), strict=True)
            return [_logprobs(tokens, output.prompt_logprobs[len(prompt) :]) for (prompt, tokens, _), output in pairs]


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(*json.loads(sys.argv[1]))))
    os._exit(0)  # The engine's threads may hold up a normal exit.
