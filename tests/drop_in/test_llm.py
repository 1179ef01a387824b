"""`promptmill.LLM` has the habits of `vllm.LLM`."""

import dataclasses
import enum
import gc

import pytest

from promptmill import LLM, SamplingParams, TokensPrompt, UsageError
from promptmill.drop_in import vllm_arguments
from promptmill.drop_in.vllm_arguments import pool_options
from tests.support import EXACT, MODEL, descendants, wait_until
from tests.worker.engines.reference import with_llm

WORDS = " ".join(map(str, range(40)))
CHAT = [{"role": "user", "content": "Tell me about foxes."}]


@pytest.fixture(scope="module")
def llm():
    llm = LLM("echo", engine="sim", step_ms=1, max_model_len=100, max_num_seqs=None)
    yield llm
    llm.pool.close()


@pytest.mark.parametrize(
    "params", [None, SamplingParams(temperature=0), {"temperature": 0}, [SamplingParams()], [None]]
)
def test_an_answer_has_sixteen_tokens_by_default(llm, params):
    [output] = llm.generate([WORDS], params)
    [reply] = llm.chat([{"role": "user", "content": WORDS}], params, False)
    assert len(output.outputs[0].token_ids) == len(reply.outputs[0].token_ids) == 16


def test_a_limit_of_none_is_no_limit(llm):
    assert llm.generate(WORDS, SamplingParams(max_tokens=None))[0].outputs[0].text == WORDS


def test_a_bad_prompt_raises_a_value_error_and_the_next_call_works(llm):
    for call in (llm.generate, llm.embed):
        with pytest.raises(ValueError, match="prompt 1: the prompt has 200 tokens"):
            call(["fine", "word " * 200])
    assert llm.generate(TokensPrompt(prompt_token_ids=[4, 5]))[0].outputs[0].token_ids == [4, 5]


def test_ids_count_up_across_calls_and_priorities_may_be_a_list(llm):
    ids = [int(output.request_id) for _ in range(2) for output in llm.generate(["a", "b"], priority=[1, 0])]
    assert ids == [*range(ids[0], ids[0] + 4)]
    assert llm.llm_engine.model_config.max_model_len == 100


def test_the_workers_end_with_the_object():
    before = descendants()
    llm = LLM("echo", engine="sim")
    llm.generate("a")
    assert descendants() > before
    del llm
    gc.collect()
    wait_until(lambda: descendants() <= before)


def test_it_takes_only_the_gpus_that_vllm_would_unless_it_is_told(monkeypatch):
    monkeypatch.setattr(vllm_arguments, "visible_gpus", lambda: ["4", "5", "6", "7"])
    assert pool_options({})["gpus"] == ["4"]
    assert pool_options({"tensor_parallel_size": 2, "gpus": None})["gpus"] == ["4", "5"]
    assert pool_options({"workers": "auto"}) == {"workers": "auto"}


def test_objects_become_what_vllm_takes_in_their_place():
    @dataclasses.dataclass
    class Config:
        mode: enum.Enum | None = None
        size: int = 1

    given = {"a_config": Config(enum.Enum("Mode", "FULL").FULL), "compilation_config": 0, "worker_cls": gc.__class__}
    expected = {"a_config": {"mode": "FULL"}, "compilation_config": {"mode": 0}, "worker_cls": "builtins.module"}
    assert pool_options(given | {"workers": 1}) == expected | {"workers": 1}
    with pytest.raises(UsageError, match="logits_processors: the workers import Config by name"):
        pool_options({"logits_processors": [Config]})


@pytest.mark.vllm
@pytest.mark.slow
def test_of_whole_engine_args_only_what_was_set_is_passed_on():
    from vllm import EngineArgs
    from vllm.config import CompilationConfig

    given = {"model": MODEL, "max_model_len": 256, "compilation_config": {"cudagraph_capture_sizes": [1, 2]}}
    args = EngineArgs(**given | {"compilation_config": CompilationConfig(**given["compilation_config"])})
    for fields in (vars(args), dataclasses.asdict(args)):
        assert pool_options(fields | {"workers": 1}) == given | {"workers": 1}


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_it_starts_from_engine_args():
    from vllm import EngineArgs

    llm = LLM.from_engine_args(EngineArgs(MODEL, **EXACT, kv_cache_memory_bytes=2**28))
    with llm.pool:
        assert llm.generate("The capital of France is", {"temperature": 0})[0].text.startswith(" Paris")


def a_program(llm):
    from vllm import SamplingParams

    greedy, config = SamplingParams(temperature=0), llm.llm_engine.model_config
    outputs = llm.generate(["The capital of France is"], greedy) + llm.chat(CHAT, greedy, add_generation_prompt=True)
    return {
        "answers": [(each.request_id, each.prompt, each.outputs[0].text) for each in outputs],
        "lengths": [len(each.outputs[0].token_ids) for each in llm.generate("Once upon a time, there was")],
        "config": (config.max_model_len, config.get_vocab_size(), str(config.dtype), config.hf_config.model_type),
        "tokens": llm.get_tokenizer().encode("a fox"),
    }


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_program_gives_the_same_with_either_class_and_vllms_own_objects():
    import torch
    from vllm.config import CompilationConfig, CompilationMode, CUDAGraphMode, StructuredOutputsConfig

    objects = EXACT | {
        "dtype": torch.float32,
        "compilation_config": CompilationConfig(mode=CompilationMode.NONE, cudagraph_mode=CUDAGraphMode.NONE),
        "structured_outputs_config": StructuredOutputsConfig(backend="xgrammar"),
        "disable_log_stats": True,
    }
    expected = with_llm(MODEL, objects, a_program)
    assert a_program(LLM(MODEL, **objects, kv_cache_memory_bytes=2**28)) == expected
    gc.collect()
