"""With a reasoning parser, what the newest vLLM's frontend stops at, and what it tells its core about a constraint."""

import asyncio
from unittest import mock

import pytest
from transformers import AutoConfig, AutoTokenizer
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from promptmill.protocol.bodies import Body, pack
from tests.newest import test_frontend
from tests.support import MODEL

ASKED = "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n"
WORDS = "In the north.</think>\n\nOslo is the place"


@pytest.mark.parametrize("tokens_a_step", [1, 100])
def test_stop_strings_and_constraints_apply_to_the_answer(tmp_path, tokens_a_step):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path)
    AutoConfig.from_pretrained(MODEL).save_pretrained(tmp_path)
    core, outputs, ended = test_frontend.core_for(("generate",)), asyncio.Queue(), []

    def say(request):
        if request.sampling_params.structured_outputs:
            ended.append(request.reasoning_ended)
        ids = tokenizer.encode(WORDS)
        steps = [ids[first : first + tokens_a_step] for first in range(0, len(ids), tokens_a_step)]
        for number, step in enumerate(steps, 1):
            reason = FinishReason.LENGTH if number == len(steps) else None
            outputs.put_nowait(
                EngineCoreOutputs(outputs=[EngineCoreOutput(request.request_id, step, finish_reason=reason)])
            )

    core.add_request_async.side_effect, core.get_output_async = say, outputs.get
    stops, choice = pack({"stop": [" the", "\n\n"]}), pack({"structured_outputs": {"choice": ["Rome"]}})
    bodies = [Body(messages=test_frontend.CHAT, params=stops), Body(prompt=f"{ASKED}<think>", params=stops)]
    bodies += [Body(prompt=ASKED, params=stops), Body(prompt=ASKED, params=choice)]
    bodies += [Body(prompt=f"{ASKED}<think>", params=choice)]
    with mock.patch.object(test_frontend, "core_for", return_value=core):
        options = {"tokenizer": str(tmp_path), "hf_overrides": {"vocab_size": len(tokenizer)}}
        answers = test_frontend.answers(bodies, reasoning_parser="qwen3", **options)
    assert [answer["error"] for answer in answers if "error" in answer] == []
    chat, left_open, plain, _, constrained = (answer["outputs"][0] for answer in answers)
    assert (chat["reasoning"], chat["content"].strip()) == ("In the north.", "Oslo is")
    assert (left_open["text"], plain["text"]) == ("In the north.</think>\n\nOslo is", "In")
    assert (ended, constrained["reasoning"]) == ([True, False], "In the north.")
