import subprocess
import sys

import pytest

from promptmill import Pool
from tests.support import EXACT, MODEL, ROOT

EXAMPLES = ROOT / "examples"
REAL = [pytest.mark.vllm, pytest.mark.slow]
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module", params=["sim", pytest.param("vllm", marks=REAL)])
def served(request):
    with Pool(MODEL, engine=request.param, **(EXACT if request.param == "vllm" else {})) as pool:
        yield pool


@pytest.fixture
def example(shell, served):
    shell.env["PROMPTMILL_BROKER"] = served.address
    return lambda name, *words: shell.python(EXAMPLES / name, *words).stdout.splitlines()


def labels(lines):
    return sorted(line.partition(":")[0] for line in lines)


def test_session(example):
    assert labels(example("session.py")) == ["bread", "rain", "the moon", "trains"]


def test_as_completed(example):
    assert labels(example("as_completed.py")) == list("01234")


def test_next_token(example):
    assert [line.isdigit() for line in example("next_token.py")] == [True] * 5


def test_producer_and_consumer(example, shell):
    command = [sys.executable, EXAMPLES / "consumer.py"]
    with subprocess.Popen(command, env=shell.env, stdout=subprocess.PIPE, text=True) as consumer:
        assert example("producer.py") == example("producer.py") == ["monday [0, 1]", "tuesday [2]"]
        assert labels(consumer.stdout) == ["rice", "soup", "tea"]
    assert consumer.returncode == 0


def test_rl_loop(example, served, shell):
    checkpoint = MODEL if served.model_info()["tokenizer"] else shell.folder
    assert example("rl_loop.py", checkpoint) == ["8 rollouts from {'default'}", "8 rollouts from {'step-1'}"]


@pytest.mark.vllm
@pytest.mark.slow
def test_offline(shell):
    done = shell.python(EXAMPLES / "offline.py", "--tp", 1, "--gpu-memory-utilization", 0.9, "--dtype", "float32")
    assert "Paris" in done.stdout.splitlines()[0]


@pytest.mark.vllm
@pytest.mark.slow
def test_next_token_starts_a_pool_of_its_own(shell):
    assert len(shell.python(EXAMPLES / "next_token.py").stdout.split()) == 5
