"""lm-evaluation-harness gives the same scores through promptmill as through its own backend for vLLM."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.manual.pages import runs
from tests.support import MODEL, read_rows, write_rows
from tests.worker.engines.reference import ENV

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

CAPITALS = {
    "France": "Paris",
    "Spain": "Madrid",
    "Argentina": "Buenos Aires",
    "Malaysia": "Kuala Lumpur",
    "Mali": "Bamako",
}
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{cities}}",
        "doc_to_target": "{{cities.index(city)}}",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "answers": {
        "output_type": "generate_until",
        "doc_to_target": "{{city}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "temperature": 0},
        "filter_list": [{"name": "bare", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    },
}
# The harness asks for the version of a distribution named vllm, and the CPU's build has another name.
METADATA = "Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n"


def evaluate(folder, command):
    small = f"{MODEL},dtype=float32,enforce_eager=True,max_model_len=128,kv_cache_memory_bytes={2**28}"
    [[_python, *words]] = command.replace("Qwen/Qwen3-8B", small).replace("mmlu,gsm8k", ",".join(TASKS)).commands
    backend = words[words.index("--model") + 1]
    words += ["--include_path", "tasks", "--num_fewshot", "1", "--batch_size", "auto"]
    words += ["--log_samples", "--output_path", backend]
    env = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
    if backend == "vllm":
        (folder / "vllm-0.32.0.dist-info").mkdir()
        (folder / "vllm-0.32.0.dist-info/METADATA").write_text(METADATA)
        env |= ENV
    done = subprocess.run([sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    [results] = (folder / backend).rglob("results_*.json")
    samples = {task: read_rows(*(folder / backend).rglob(f"samples_{task}_*.jsonl")) for task in TASKS}
    return json.loads(results.read_text())["results"], samples


@runs("labels.md#lm-evaluation-harness", "command")
def test_a_generation_task_and_a_multiple_choice_task_get_the_same_scores(tmp_path, command):
    cities = list(CAPITALS.values())
    rows = [{"intro": "", "country": country, "city": city, "cities": cities} for country, city in CAPITALS.items()]
    rows[0]["intro"] = "This sentence makes the question too long. " * 30
    write_rows(tmp_path / "capitals.jsonl", rows)
    data = {"data_files": {"test": "capitals.jsonl"}}
    (tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        question = {"doc_to_text": "{{intro}}The capital of {{country}} is", "fewshot_split": "test"}
        (tmp_path / f"tasks/{name}.yaml").write_text(yaml.safe_dump(common | question | task))

    ours, our_samples = evaluate(tmp_path, command)
    plain = command.replace("promptmill.lm_eval --model promptmill", "lm_eval --model vllm")
    theirs, their_samples = evaluate(tmp_path, plain.replace(",workers=auto", ""))

    assert ours == theirs
    assert ours["choices"]["acc,none"] > 0.5
    assert ours["answers"]["exact_match,bare"] > 0
    assert [each["resps"] for each in our_samples["answers"]] == [each["resps"] for each in their_samples["answers"]]
    for our, their in zip(our_samples["choices"], their_samples["choices"], strict=True):
        for [(logprob, is_greedy)], [expected] in zip(our["resps"], their["resps"], strict=True):
            assert (float(logprob), is_greedy) == (pytest.approx(float(expected[0]), abs=1e-3), expected[1])
