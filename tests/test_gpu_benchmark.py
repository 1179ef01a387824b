"""The GPU benchmark's ways in to a pool, rehearsed on the simulated engine, since a fault costs dearly on a GPU."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu.results import WAYS_IN, table
from tests.support import ROOT, read_rows, sentences


@pytest.mark.slow
@pytest.mark.timeout(500)
@pytest.mark.parametrize("workloads", [["mixed@5", "schema@5", "images@5", "samples-40@1"], ["embed@5"]], ids=str)
def test_every_way_in_does_the_same_work_as_generate(tmp_path, workloads):
    questions = [json.dumps({"question": f"How many {sentence}"}) for sentence in sentences(20)]
    (tmp_path / "gsm8k_test.jsonl").write_text("\n".join(questions))
    turn = f"pool,engine=sim,workers=1,step_ms=0/{','.join(f'{name}:all' for name in workloads)}"
    command = [sys.executable, "-m", "benchmarks.gpu", "--model=echo", "--scale=0.01", turn]
    ended = subprocess.run([*command, "--data", tmp_path, "--out", tmp_path], cwd=ROOT, capture_output=True)
    assert ended.returncode == 0, (tmp_path / "engines.log").read_text()
    tokens = {run["case"]: run.get("tokens") for run in read_rows(tmp_path / "results.jsonl")}
    for name in workloads:
        assert [tokens[f"{name}:{way}"] for way in WAYS_IN] == [tokens[name]] * len(WAYS_IN)
        assert bool(tokens[name]) != name.startswith("embed")


def test_a_way_in_is_compared_with_llm_and_with_generate_on_the_same_pool():
    seconds = {("a", "llm"): 12, ("a", "pool"): 3, ("a", "pool,workers=1"): 5, ("a:job", "pool"): 4}
    runs = {("model", *key): [{"seconds": value}] for key, value in seconds.items()}
    assert "| a:job | pool | 4.00 | 3.00x | 0.75x |" in table(runs)
