"""In one output, each model's name stands for one model."""

import json

import pytest
from PIL import Image

from promptmill import Pool
from tests.run.test_record import FUNCTION, FUNCTIONS, texts, tokens_made
from tests.support import SIM, sentences, write_rows

ROWS = sentences(6, words=1)
RUN = ["run", "in.jsonl", "-o", "out.jsonl"]


@pytest.fixture(scope="module")
def pool():
    """These tests change its weights."""
    with Pool("echo", engine="sim", step_ms=0) as pool:
        yield pool


@pytest.fixture
def run(shell, pool):
    write_rows(shell.folder / "in.jsonl", ROWS)
    (shell.folder / "f.py").write_text(FUNCTIONS)
    return lambda *words, status=0: shell.call(*RUN, "--broker", pool.address, *words, status=status).stderr


@pytest.fixture(params=["checkpoint", "adapter"])
def trained(request, shell, pool):
    """The name of what is trained, the options that use it, and a function that trains it once more."""
    (folder := shell.folder / "trained").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    weights = folder / ("adapter_model.safetensors" if request.param == "adapter" else "model.safetensors")

    def train():
        with weights.open("a") as file:
            file.write("another epoch")
        if request.param == "checkpoint":
            pool.reload_weights(str(folder), "the same label")

    train()
    return request.param, ["--lora", folder] if request.param == "adapter" else [], train


def test_a_plain_run_refuses_a_change_by_name_and_an_update_runs_its_rows_again(shell, run, trained):
    name, words, train = trained
    run(*words, "--limit", 2)
    train()
    for more in (["--limit", 2], [], ["--retry-failed"]):
        assert f"the {name} has changed" in run(*words, *more, status=2)
    assert texts(shell.folder / "out.jsonl") == ROWS[:2]
    assert tokens_made(run(*words, "--update")) == 6
    assert tokens_made(run(*words)) == 0


def test_a_function_makes_the_changed_calls_again(run, trained):
    _, words, train = trained
    run(*FUNCTION, *words)
    train()
    assert tokens_made(run(*FUNCTION, *words)) == 6


@pytest.mark.parametrize("kind", [[], FUNCTION], ids=["plain", "function"])
def test_allow_mixed_keeps_the_earlier_models_rows(shell, run, pool, kind):
    run(*kind, "--limit", 2)
    (weights := shell.folder / "model.safetensors").write_text(str(shell.folder))
    pool.reload_weights(str(weights.parent), "v2")
    assert tokens_made(run(*kind, "--allow-mixed")) == 4
    assert texts(shell.folder / "out.jsonl") == ROWS


@pytest.mark.parametrize(("allow_mixed", "calls"), [(False, 12), (True, 6)])
def test_new_weights_during_a_map_make_its_earlier_calls_again(tmp_path, pool, allow_mixed, calls):
    (tmp_path / "model.safetensors").write_text(str(tmp_path))
    seen = []

    async def function(llm, row):
        seen.append(row)
        if len(seen) == 3:
            pool.reload_weights(str(tmp_path), "v2")
        return {"text": (await llm.chat(row["prompt"])).text}

    rows = pool.map(function, ROWS, output=tmp_path / "out.jsonl", concurrency=1, allow_mixed=allow_mixed)
    assert [row["text"] for row in rows] == ROWS and len(seen) == calls


@pytest.mark.parametrize(
    "option",
    [
        ["--dtype", "float16"],
        ["--kv-cache-dtype", "fp8"],
        pytest.param(["--mm-processor-kwargs", '{"size": 1}'], marks=pytest.mark.slow),
        pytest.param(["--chat-template-content-format", "string"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_an_option_of_the_engine_is_compared_also_for_a_finished_run(shell, option):
    write_rows(shell.folder / "in.jsonl", ROWS)
    shell.call(*RUN, *SIM, "--limit", 2)
    said = shell.call(*RUN, *SIM, *option, "--limit", 2, status=2).stderr
    assert f"{option[0]} was" in said and "--allow-mixed" in said and "already finished" not in said
    assert tokens_made(shell.call(*RUN, *SIM, *option, "--allow-mixed").stderr) == 4


def test_a_changed_file_of_the_model_is_named_before_the_model_loads(shell):
    write_rows(shell.folder / "in.jsonl", ROWS)
    (model := shell.folder / "model").mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (model / name).write_text("{}")
    shell.call(*RUN, *SIM, "--model", model)
    (model / "tokenizer.json").write_text('{"merges": []}')
    said = shell.call(*RUN, *SIM, "--model", model, status=2).stderr
    assert "the tokenizer has changed" in said and "Loading" not in said


def test_a_local_image_is_compared(shell, run):
    write_rows(shell.folder / "in.jsonl", [{"prompt": name, "image": f"{name}.png"} for name in "ab"])
    for name in "ab":
        Image.new("RGB", (8, 8), "red").save(shell.folder / f"{name}.png")
    run("--image-column", "image")
    Image.new("RGB", (8, 8), "blue").save(shell.folder / "b.png")
    assert "line 2 or its image has changed" in run("--image-column", "image", status=2)
    assert "1 answer was reused" in run("--image-column", "image", "--update")


def test_the_order_of_a_schemas_fields_is_compared(shell, run):
    write_rows(shell.folder / "in.jsonl", ['{"reason": 1, "verdict": 2}'])

    def with_fields(*names, status=0):
        schema = {"type": "object", "properties": {name: {"type": "integer"} for name in names}}
        (shell.folder / "schema.json").write_text(json.dumps(schema))
        return run("--json-schema", "schema.json", status=status)

    with_fields("reason", "verdict")
    assert "in another order" in with_fields("verdict", "reason", status=2)
