"""`promptmill tune` as a user runs it. How near its estimates come is shown by `benchmarks.tune`."""

import json
import os
import shlex
import signal

import pytest

from tests.support import EXACT_FLAGS, MODEL, ROOT, SIM, read_rows, wait_until, write_rows

ROWS = [{"prompt": f"row {number} has a few more words to say"} for number in range(12)]
QUICK = ["in.jsonl", *SIM, "--max-num-seqs", "2", "--step-ms", "20"]


@pytest.fixture
def shell(shell):
    write_rows(shell.folder / "in.jsonl", ROWS)
    return shell


def test_it_compares_candidates_goes_on_after_failures_and_prints_commands_that_run(shell):
    tries = ["--max-num-seqs 12", "--no-such-option 1", "--crash-on 'row 3'", "--model other --max-num-seqs 6"]
    words = [word for each in tries for word in ("--try", each)]
    found = json.loads(shell.run("tune", *QUICK, *words, "--json", "--price-per-gpu-hour=2", "-o", "o.jsonl").stdout)
    baseline, wider, unknown, crashing, other = found["candidates"]

    assert [each["options"] for each in found["candidates"]] == ["", *tries]
    assert (found["rows"], found["sample_rows"]) == (12, 12)
    assert (baseline["error"], baseline["agreement"], baseline["logprob_change"]) == (None, 1.0, 0.0)
    assert baseline["estimated_seconds"] > baseline["start_seconds"] > 0
    assert baseline["cost"] == pytest.approx(2 * baseline["estimated_seconds"] / 3600)
    assert (wider["exact"], other["exact"]) == (True, False)
    assert other["change"] == "the checkpoint has changed"
    assert "no option --no-such-option" in unknown["error"]
    assert "crashed" in crashing["error"]
    assert crashing["rows_per_second"] is crashing["estimated_seconds"] is None
    assert {"name": "FP8 weights", "reason": "the simulated engine has no such setting"} in found["skipped"]
    assert found["fastest_lossy"]["options"] == tries[3]

    assert not (shell.folder / "o.jsonl").exists()
    shell.run(*shlex.split(found["fastest_exact"]["command"])[1:])
    assert [row["text"] for row in read_rows(shell.folder / "o.jsonl")] == [row["prompt"] for row in ROWS]


def changes_by(shell, *words, env=None):
    shell.env |= env or {}
    found = json.loads(shell.run("tune", *QUICK, "--step-ms", 1, *words, "--json").stdout)
    assert all(each["exact"] == (each["change"] is None) and not each["error"] for each in found["candidates"])
    return [each["change"] for each in found["candidates"][1:]]


def test_another_context_is_exact_only_if_it_cuts_no_answer_and_no_prompt(shell):
    words = ["--max-model-len", 30, "--try", "--max-model-len 12", "--try", "--max-model-len 20"]
    assert changes_by(shell, *words) == ["a context of 12 tokens cuts answers off", None]


HIDDEN_CHANGE = """
from promptmill.worker.engines.sim import engine, toy_model

def load(self, load=engine.SimEngine.load, complete=toy_model.complete):
    if self._options.max_num_seqs == 3:
        toy_model.complete = lambda prompt, params, most: complete(prompt, params | {"max_tokens": 2}, most)
    return load(self)

engine.SimEngine.load = load
"""


def test_a_setting_that_no_table_lists_is_lossy_if_the_answers_change(shell):
    (shell.folder / "sitecustomize.py").write_text(HIDDEN_CHANGE)
    path = os.pathsep.join([str(shell.folder), str(ROOT / "src")])
    [change] = changes_by(shell, "--try", "--max-num-seqs 3", env={"PYTHONPATH": path})
    assert change == "100% of the greedy answers take an unlikely token, or end elsewhere"


SLOW_FIRST_START = """
import pathlib, time
from promptmill.worker.engines.sim.engine import SimEngine

def load(self, load=SimEngine.load):
    with open("starts", "a") as starts:
        print(self._model, file=starts)
    if self._model == "other":
        time.sleep(SECONDS[pathlib.Path("starts").read_text().count("other") - 1])
    return load(self)

SimEngine.load = load
"""


@pytest.mark.parametrize("second_start_s", [0, pytest.param(600, marks=pytest.mark.slow)])
def test_a_candidate_that_compiles_is_started_again_or_else_a_note_says_so(shell, second_start_s):
    (shell.folder / "sitecustomize.py").write_text(f"SECONDS = 4, {second_start_s}{SLOW_FIRST_START}")
    shell.env["PYTHONPATH"] = os.pathsep.join([str(shell.folder), str(ROOT / "src")])
    found = json.loads(shell.run("tune", *QUICK, "--try", "--model other", "--budget", 0.7, "--json").stdout)
    _, other = found["candidates"]
    assert (shell.folder / "starts").read_text().split() == ["echo", "echo", "other", "other"]
    assert (other["error"], other["agreement"]) == (None, 1.0)
    assert any("has a first start" in note for note in found["notes"]) == bool(second_start_s)


def test_only_the_baseline_of_a_function_is_a_table_and_a_command(shell):
    function = "async def twice(llm, row):\n    return (await llm.chat((await llm.chat(row['prompt'])).text)).text\n"
    (shell.folder / "steps.py").write_text(function)
    lines = shell.run("tune", *QUICK, "--only-baseline", "--fn", "steps.py:twice").stdout.splitlines()
    assert lines[0] == "12 rows, measured on 12 of them."
    assert lines[2].split() == ["SETTING", "KIND", "ROWS/S", "TOKENS/S", "SPEED", "TIME", "GPU-HOURS"]
    assert lines[-1] == f"  promptmill run {' '.join(QUICK)} --fn steps.py:twice"


def test_results_of_choices_are_compared_and_ctrl_c_prints_what_there_is(shell, capfd):
    running = shell.start("tune", *QUICK, "--choices", "row,words", "--json", "--try", "--load-ms 600000")
    wait_until(lambda: "Trying --load-ms" in running.stderr)
    running.process.send_signal(signal.SIGINT)
    assert running.process.wait(30) == 130
    found = json.loads(capfd.readouterr().out)
    [baseline] = found["candidates"]
    assert (baseline["changed_results"], baseline["compared_results"]) == (0, 12)
    assert "interrupted" in found["notes"][-1]


def test_it_takes_a_whole_command_of_run_and_keeps_what_a_function_prints_out_of_its_report(shell):
    (shell.folder / "steps.py").write_text(
        "print('loaded')\nasync def loud(llm, row):\n    print(row)\n    return (await llm.chat(row['prompt'])).text\n"
    )
    words = ["--flat", *QUICK, "-o", "o.csv", "--cache", "kept", "--retry_failed", "--fn", "steps.py:loud"]
    found = json.loads(shell.run("tune", *words, "--only-baseline", "--json").stdout)
    assert found["fastest_exact"]["command"] == shlex.join(["promptmill", "run", *words])
    assert not (shell.folder / "o.csv").exists() and not (shell.folder / "kept").exists()


def test_an_earlier_output_in_the_inputs_folder_is_no_input(shell):
    write_rows(shell.folder / "out.jsonl", ROWS)
    found = json.loads(shell.run("tune", ".", *SIM, "-o", "out.jsonl", "--only-baseline", "--json").stdout)
    assert found["rows"] == len(ROWS)


def test_what_was_measured_is_printed_when_a_larger_sample_fails(shell, capfd):
    write_rows(shell.folder / "in.jsonl", ROWS * 3)
    (shell.folder / "steps.py").write_text(
        "import itertools\ncalls = itertools.count()\nasync def tire(llm, row):\n"
        "    return (await llm.chat(row['prompt'] if next(calls) < 16 else [])).text\n"
    )
    assert shell.start("tune", *QUICK, "--fn", "steps.py:tire", "--json").process.wait(30) == 1
    found = json.loads(capfd.readouterr().out)
    assert (found["sample_rows"], len(found["candidates"])) == (16, 1)
    assert "It ended early" in found["notes"][-1]


def test_the_budget_ends_a_start_that_takes_too_long(shell):
    said = shell.run("tune", *QUICK, "--load-ms", "600000", "--budget", "0.02", status=1).stderr
    assert "the budget ended before your own settings had run any rows" in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--try", "fp8"], "give options"),
        (["--try", "--max-tokens 5"], "--max-tokens changes the rows and not the engine"),
        (["--try", "--tp two"], "'two' is not a valid integer"),
        (["--only-baseline", "--draft", "small"], "leave out --try and --draft"),
        (["--limit", "0"], "the input has no rows"),
        (["--broker", "ipc://pool"], "leave out --broker"),
        (["-o", "out.xlsx"], "out.xlsx"),
    ],
)
def test_wrong_usage_is_refused_before_any_engine_starts(shell, words, cause):
    said = shell.call("tune", *QUICK, *words, status=2).stderr
    assert cause in said
    assert "Starting" not in said


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_bfloat16_agrees_less_than_the_noise_and_another_model_far_less(shell):
    topics = ("foxes", "rain", "bread", "Mars", "jazz", "chess", "tea", "bridges")
    write_rows(shell.folder / "in.jsonl", [{"prompt": f"Here is what I know about {topic}."} for topic in topics])
    tries = ["--try", "--dtype bfloat16", "--try", "--model distilbert/distilgpt2", "--try", "--max-num-seqs 3"]
    engine = ["--model", MODEL, *EXACT_FLAGS, "--kv-cache-memory-bytes", 2**28]
    answers = ["--max-tokens", 48, "--param", "ignore_eos=true"]
    found = json.loads(shell.run("tune", "in.jsonl", *engine, *answers, *tries, "--json").stdout)
    print(json.dumps(found, indent=1))
    baseline, rounded, other, narrow = found["candidates"][:4]
    assert (baseline["agreement"], baseline["logprob_change"]) == (1.0, pytest.approx(0, abs=1e-4))
    assert 0.2 < other["agreement"] < 0.7 < 0.85 < rounded["agreement"] < 1
    assert other["logprob_change"] > 3 * rounded["logprob_change"] > 0.003
    assert (rounded["exact"], other["exact"], narrow["exact"]) == (False, False, True)
    assert {"name": "FP8 weights", "reason": "it needs a GPU"} in found["skipped"]
