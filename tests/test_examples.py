import subprocess
import sys

import pyarrow.parquet
import pytest

from promptmill import Pool
from tests.support import EXACT, MODEL, ROOT, read_rows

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


@pytest.fixture
def schema_example(example, served):
    if not served.model_info()["tokenizer"]:
        pytest.skip("the simulated engine follows no schema")
    return example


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


def test_best_of_n(schema_example, shell):
    first, again = schema_example("best_of_n.py"), schema_example("best_of_n.py")
    assert [row["score"] in range(1, 6) for row in read_rows(shell.folder / "best.jsonl")] == [True] * 3
    assert first[:3] == again[:3] and first[3] == "reused: 0" and int(again[3].split()[1]) >= 15


def test_verified_answers(example, shell):
    [summary] = example("verified_answers.py")
    rows = read_rows(shell.folder / "verified.jsonl")
    assert summary == f"{len(rows)} rows, 0 failed"
    assert all("12" in row["answer"] for row in rows if row["index"] == 1)


def test_extraction(schema_example, shell):
    schema_example("extraction.py")
    table = pyarrow.parquet.read_table(shell.folder / "reviews.parquet")
    assert table["error"].null_count == len(table) == 2
    assert [str(table[name].type) for name in ("mood", "stars", "would_buy_again")] == ["string", "int64", "bool"]


def test_tool_loop(schema_example, shell):
    schema_example("tool_loop.py")
    rows = read_rows(shell.folder / "shop.jsonl")
    assert [row["error"] for row in rows] == [None, None] and any(row["looked_up"] for row in rows)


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
