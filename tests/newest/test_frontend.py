"""Each kind of request goes through our engine and the newest vLLM's frontend, to a stand-in for its core."""

import asyncio
import copy
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient

from promptmill.protocol.bodies import Body, pack
from promptmill.worker.engines.vllm.engine import VllmEngine
from promptmill.worker.supervision.settings import Settings
from tests.newest.starts import USUAL
from tests.support import MODEL

CHAT = [{"role": "user", "content": "The capital of France?"}]
PARIS = 7042  # the token " Paris"


def core_for(tasks):
    """It answers each request at once, with one token or one vector."""
    outputs = asyncio.Queue()

    def answer(request):
        output = EngineCoreOutput(request.request_id, [PARIS], finish_reason=FinishReason.LENGTH)
        if request.pooling_params:
            output.new_token_ids, output.pooling_output = [], torch.tensor([0.6, 0.8])
        outputs.put_nowait(EngineCoreOutputs(outputs=[output]))

    core = mock.AsyncMock(engine_ranks_managed=[0], resources=SimpleNamespace(engine_dead=False), shutdown=mock.Mock())
    core.add_request_async.side_effect, core.get_output_async = answer, outputs.get
    core.get_supported_tasks_async.return_value = tasks
    core.collective_rpc_async.return_value = [None]
    core.call_utility_async.return_value = []  # The cache has no groups.
    return core


def answers(bodies, tasks=("generate",), **options):
    async def run():
        engine, finished = VllmEngine(Settings.of(MODEL, USUAL | options).engine_spec()), asyncio.Queue()
        with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core_for(tasks)):
            await asyncio.to_thread(engine.load)
        engine.add(list(enumerate(bodies)))
        running = asyncio.create_task(engine.run(mock.Mock(finished=lambda *pair: finished.put_nowait(pair))))
        running.add_done_callback(lambda task: task.cancelled() or finished.put_nowait(task.exception()))
        found = dict([await finished.get() for _ in bodies])
        return [found[number] for number in range(len(bodies))]

    return asyncio.run(run())


def openai(url, **request):
    return Body(task="http", url=url, http_body=json.dumps(request), params=pack({}))


def test_prompts_chats_and_openai_bodies_are_answered():
    params, schema = pack({"max_tokens": 1}), {"structured_outputs": {"json": {"type": "object"}}}
    bodies = [Body(prompt="It is", params=params), Body(messages=CHAT, params=params)]
    bodies += [Body(messages=CHAT, params=pack(schema)), Body(prompt_token_ids=[5], params=params, stream=True)]
    bodies += [openai("/v1/chat/completions", messages=CHAT), openai("/v1/completions", prompt="It is")]
    *plain, chat, completion = answers(bodies)
    assert [answer.get("error") or answer["outputs"][0]["text"] for answer in plain] == [" Paris"] * 4
    assert json.loads(chat["response"][1])["choices"][0]["message"]["content"] == " Paris"
    assert json.loads(completion["response"][1])["choices"][0]["text"] == " Paris"


def test_embeddings_are_answered():
    bodies = [Body(task="embed", prompt="A text", params=pack({})), openai("/v1/embeddings", input="A text")]
    plain, served = answers(bodies, tasks=("embed",), runner="pooling")
    assert (plain.get("error") or plain["data"]) == ([2], torch.tensor([0.6, 0.8]).numpy().tobytes())
    assert json.loads(served["response"][1])["data"][0]["embedding"] == pytest.approx([0.6, 0.8])


def test_a_start_copies_the_tokenizer_no_more_often_than_llm_does():
    with mock.patch("vllm.tokenizers.hf.copy", wraps=copy) as copying:
        assert answers([]) == []
    assert copying.deepcopy.call_count == 2
