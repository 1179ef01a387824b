"""What we ask of the newest vLLM for a chat that is parsed, for choices, and for its tokenizer."""

import asyncio
import math
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.logprobs import Logprob

from promptmill.protocol.bodies import Body
from promptmill.worker.engines.scoring import Pair
from promptmill.worker.engines.vllm import versions
from promptmill.worker.engines.vllm.requests.parsers import Parsers
from promptmill.worker.engines.vllm.requests.scoring import Scored
from tests.newest.starts import set_up
from tests.support import MODEL


@pytest.mark.parametrize(
    ("prompt_ends", "reasoning", "content"),
    [("<think>Hm.</think>It is", None, " wet."), ("<think>It is", " wet.", None)],
)
def test_a_continued_answer_is_reasoning_only_if_its_prompt_ends_inside_that(models, prompt_ends, reasoning, content):
    config = set_up(models["dense"], {"reasoning_parser": "qwen3"}).config
    tokenizer = AutoTokenizer.from_pretrained(models["dense"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    llm = SimpleNamespace(vllm_config=config, model_config=config.model_config, get_tokenizer=lambda: tokenizer)
    parser = Parsers(llm, SimpleNamespace(tool_call_parser=None)).for_chat({}, SamplingParams())
    parser.read_prompt(tokenizer.encode(f"<|im_start|>user\nIs it?<|im_end|>\n<|im_start|>assistant\n{prompt_ends}"))
    for _ in range(2):
        parser.parse(sample := {"text": " wet.", "token_ids": tokenizer.encode(" wet.")})
        assert (sample["reasoning"] or None, sample["content"] or None) == (reasoning, content)


class Counting:
    """An engine to which token `t` has the logprob `-t`. It has vLLM check each request."""

    def __init__(self, config):
        self.config, self.requests = config, []

    async def generate(self, prompt, params, *_, **__):
        params._validate_logprobs(self.config.model_config)
        self.requests.append(params)
        logprobs = [{token: Logprob(-token) for token in [1, *(params.logprob_token_ids or params.allowed_token_ids)]}]
        sample = SimpleNamespace(finish_reason="length", logprobs=logprobs)
        yield SimpleNamespace(outputs=[sample], num_cached_tokens=0)


@pytest.mark.parametrize(("choices", "requests"), [(4, 1), (256, 1), (300, 2)])
def test_choices_of_one_token_take_one_request_for_every_256(models, choices, requests):
    pairs = [Pair([5, 6], [token]) for token in range(1, choices + 1)]
    body = Body(task="choose", params=b"", continuations=[str(pair.tokens[0]) for pair in pairs])
    llm = Counting(set_up(models["dense"]).config)
    answer = asyncio.run(Scored(body, {}, pairs, pairs, can_read_cache=True).run(llm, "name", None))
    assert len(llm.requests) == requests
    assert answer["probs"]["3"] == pytest.approx(answer["probs"]["1"] / math.e**2)


def test_clients_are_told_the_commit_of_the_tokenizer_and_not_its_branch():
    revision = set_up(MODEL).config.model_config.tokenizer_revision
    assert versions.commit_of(revision) == hf_hub_download(MODEL, "config.json").split("/")[-2] != str(revision)
