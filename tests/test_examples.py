"""The programs in examples/, but for the recipes, which `test_recipes.py` runs."""

import json
import subprocess
import sys

import pytest

from promptmill import Pool
from tests.manual.scripted import scripted_server
from tests.support import EXACT, MODEL, ROOT, read_rows
from tests.worker.engines.api.mock_server import KEY, NAME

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


@pytest.mark.parametrize("served", [pytest.param("vllm", marks=REAL)], indirect=True)
def test_tool_loop(example, shell):
    example("tool_loop.py")
    rows = read_rows(shell.folder / "shop.jsonl")
    assert [row["error"] for row in rows] == [None, None] and any(row["looked_up"] for row in rows)


def test_tool_loop_tells_the_model_what_it_has_looked_up(shell):
    def say(request):
        if "response_format" not in request:
            return [{"content": request["messages"][-2]["content"]}]
        return [{"content": json.dumps({"look_up": "apples" if len(request["messages"]) == 2 else "ready"})}]

    with scripted_server(say) as server, Pool(NAME, base_url=server.url, api_key=KEY) as pool:
        shell.env["PROMPTMILL_BROKER"] = pool.address
        printed = shell.python(EXAMPLES / "tool_loop.py").stdout
    assert printed.splitlines() == [f"{index}: (['apples'], 'There are 12 apples.')" for index in (0, 1)]


@pytest.mark.vllm
@pytest.mark.slow
def test_offline(shell):
    done = shell.python(EXAMPLES / "offline.py", "--tp", 1, "--gpu-memory-utilization", 0.9, "--dtype", "float32")
    assert "Paris" in done.stdout.splitlines()[0]


@pytest.mark.vllm
@pytest.mark.slow
def test_next_token_starts_a_pool_of_its_own(shell):
    assert len(shell.python(EXAMPLES / "next_token.py").stdout.split()) == 5
