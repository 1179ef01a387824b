"""Real vLLM whose core fails: for one of our speed-ups, just after its handshake, or for lack of memory."""

import pytest

from promptmill import Pool, PoolError, SamplingParams
from promptmill.worker.engines.vllm.startup.advice import for_failed_start, is_narrow_lack_of_cache
from tests.support import EXACT, ready_workers
from tests.worker.engines import tiny_models

BROKEN_SCHEDULER = """
from promptmill.worker.engines.vllm.scheduling import admission

def fail(*args, **kwargs):
    raise RuntimeError("our scheduler is broken")

admission.AdmittingScheduler.__init__ = fail
"""
FAILS_AFTER_THE_HANDSHAKE = """
import contextlib
from vllm.v1.engine.core import EngineCoreProc

shake_hands = EngineCoreProc._perform_handshakes

@contextlib.contextmanager
def fail_afterwards(*args, **kwargs):
    with shake_hands(*args, **kwargs) as addresses:
        yield addresses
    raise ValueError("the configuration is refused")

EngineCoreProc._perform_handshakes = fail_afterwards
"""
RUNS_OUT_OF_MEMORY_ONCE = """
from pathlib import Path
import torch
from vllm.v1.core.sched.scheduler import Scheduler

schedule, mark = Scheduler.schedule, Path(__file__).with_suffix(".failed")

def fail_once(self, *args, **kwargs):
    if len(self.requests) > 3 and not mark.exists():
        mark.touch()
        raise torch.OutOfMemoryError("CUDA out of memory")
    return schedule(self, *args, **kwargs)

Scheduler.schedule = fail_once
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.llama(tmp_path_factory.mktemp("model"))


def pool_with(fault, model, folder):
    """A parser's plug-in is imported before the core is forked, so it can break what the core runs."""
    (folder / "fault.py").write_text(fault)
    return Pool(model, **EXACT, kv_cache_memory_bytes=2**26, reasoning_parser_plugin=str(folder / "fault.py"))


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.timeout(300)
def test_an_engine_that_fails_with_our_speed_ups_starts_without_them_and_says_so_once(model, tmp_path, caplog):
    with pool_with(BROKEN_SCHEDULER, model, tmp_path) as pool:
        assert pool.generate("Hello", SamplingParams(max_tokens=2))[0].error is None
    [line] = [line for line in caplog.messages if "speed-ups" in line]
    assert line.startswith("Starting again without promptmill's speed-ups") and "our scheduler is broken" in line


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(200)
def test_a_core_that_fails_after_its_handshake_ends_the_start_with_its_cause(model, tmp_path):
    with pytest.raises(PoolError, match="could not start: ValueError: the configuration is refused"):
        pool_with(FAILS_AFTER_THE_HANDSHAKE, model, tmp_path).close()


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_an_engine_that_ran_out_of_memory_comes_back_with_a_smaller_cache_and_blames_no_row(model, tmp_path):
    with pool_with(RUNS_OUT_OF_MEMORY_ONCE, model, tmp_path) as pool:
        [before] = ready_workers(pool)
        outputs = pool.generate([f"Row {row}" for row in range(20)], SamplingParams(max_tokens=20, ignore_eos=True))
        [after] = ready_workers(pool)
    assert [output.error for output in outputs] == [None] * 20
    assert after["cache_tokens"] == pytest.approx(0.9 * before["cache_tokens"], rel=0.01)


@pytest.mark.parametrize(
    "cause",
    [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12080).",
        "torch.AcceleratorError: CUDA error: CUDA driver version is insufficient for CUDA runtime version",
    ],
)
def test_an_old_driver_gets_one_sentence(cause):
    assert "needs driver 580 or newer" in for_failed_start(RuntimeError(), cause, "m", token_is_given=False)


@pytest.mark.parametrize(
    ("needed", "available", "is_narrow"),
    [(0.48, 0.44, True), (0.18, 0.01, True), (16.0, 15.1, True), (16.0, 9.3, False)],
)
def test_only_a_narrow_lack_of_cache_is_worth_a_second_start(needed, available, is_narrow):
    cause = (
        f"max seq len (8192), ({needed} GiB KV cache is needed, which is larger than the available ({available} GiB)."
    )
    assert is_narrow_lack_of_cache(cause, size_is_given=False) == is_narrow
    assert is_narrow_lack_of_cache(cause, size_is_given=True) == (is_narrow and needed > 0.2)
