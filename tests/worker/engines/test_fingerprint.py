"""What a vLLM worker reports of itself, and what the broker makes of that."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import hf_hub_download

from promptmill import Pool, PoolError
from promptmill.broker.models.fingerprint import difference
from promptmill.fingerprint import FIELDS, FILE_FIELDS, JOIN, REUSE, select
from promptmill.worker.engines.options import EngineOptions
from promptmill.worker.supervision.settings import Settings
from tests.support import EXACT, MODEL

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def refusal(newcomer, member):
    def worker(fingerprint):
        return SimpleNamespace(fingerprint=fingerprint, state="ready", info=SimpleNamespace(id="w", model="m"))

    return difference(worker(newcomer), [worker(member)], weights_were_replaced=False)


def fingerprint(*words, model=MODEL, while_loading=lambda: None, **keywords):
    """From vLLM's own parser and configuration, without the seconds that an engine takes to start."""
    from promptmill.worker.engines.vllm import options
    from promptmill.worker.engines.vllm.fingerprint import Fingerprinter

    given = options.Options(Settings.of(model, EXACT | {"max_model_len": 128} | keywords, words=words).engine_spec())
    fingerprinter = Fingerprinter(given)
    config = options.engine_config(given.engine)
    while_loading()
    llm = SimpleNamespace(
        vllm_config=config, model_config=config.model_config, renderer=SimpleNamespace(tokenizer=None)
    )
    return fingerprinter.finish(llm).fields


@pytest.fixture(autouse=True)
def environment_is_restored():
    """Making a configuration sets variables, which later tests' engines would inherit."""
    with mock.patch.dict(os.environ):
        yield


def test_a_field_that_either_worker_lacks_is_unknown_and_matches():
    assert refusal({"dtype": "half", "convert": "embed"}, {"dtype": "half", "runner": "pooling"}) is None
    assert "convert embed where they have unset" in refusal({"convert": "embed"}, {"convert": "unset"})


@pytest.mark.vllm
def test_the_tables_names_and_defaults_are_vllms():
    from promptmill.worker.engines.vllm.options import Options

    defaults = vars(Options(Settings(MODEL).engine_spec()).server)
    for name in FIELDS.keys() - {"engine", "weights", *FILE_FIELDS}:
        assert (defaults[name.replace("-", "_")] or None) == FIELDS[name][1], name


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("model", "words"),
    [
        (MODEL, ["--logprobs-mode", "processed_logprobs"]),
        (MODEL, ["--tokenizer-revision", "main"]),
        (MODEL, ["--tokenizer-mode", "slow"]),
        (MODEL, ["--logits-processors", "plugin:Processor"]),
        (MODEL, ["--chat-template-content-format", "openai"]),
        (MODEL, ["--mm-processor-kwargs.max_pixels", "9"]),
        (MODEL, ["--convert", "embed", "--runner", "pooling"]),
        (EMBEDDER, ["--pooler-config", '{"pooling_type": "CLS"}']),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_worker_with_an_option_that_changes_the_answers_may_not_join(model, words):
    name = words[0].removeprefix("--").partition(".")[0]
    assert f" {name} " in (refusal(fingerprint(*words, model=model), fingerprint(model=model)) or "")


@pytest.mark.vllm
def test_the_same_options_from_a_command_line_and_from_python_make_the_same_fingerprint():
    words = "--hf-overrides.a.b=1", "--pooler_config", '{ "pooling_type": "CLS"}', "--mm-processor-kwargs.c", "2"
    keywords = {
        "hf_overrides": {"a": {"b": 1}},
        "pooler_config": {"pooling_type": "CLS"},
        "mm_processor_kwargs": {"c": 2},
    }
    defaults = "--logprobs-mode=raw_logprobs", "--chat-template-content-format=auto"
    assert fingerprint(*words, *defaults, model=EMBEDDER) == fingerprint(model=EMBEDDER, **keywords)


@pytest.mark.vllm
def test_a_tokenizers_folder_counts_by_its_content_and_not_by_its_path(tmp_path):
    (here := tmp_path / "here").mkdir()
    shutil.copy(hf_hub_download(MODEL, "tokenizer_config.json"), here)
    there = Path(shutil.copytree(here, tmp_path / "there"))
    assert fingerprint(tokenizer=str(here)) == fingerprint(tokenizer=str(there))
    (there / "added_tokens.json").write_text('{"<new>": 49152}')
    assert fingerprint(tokenizer=str(here)) != fingerprint(tokenizer=str(there))


@pytest.mark.vllm
def test_an_engine_does_not_start_on_files_that_changed_while_it_loaded(tmp_path):
    config = Path(shutil.copy(hf_hub_download(MODEL, "config.json"), tmp_path))
    with pytest.raises(PoolError, match="changed while it was loading"):
        fingerprint(model=str(tmp_path), while_loading=lambda: config.write_text(config.read_text() + "\n"))


@pytest.mark.vllm
@pytest.mark.parametrize(
    "words",
    [
        ["--hf-overrides", '{"a": [1, {"b": null}]}'],
        ["--hf_overrides.a_b.c", "1.5", "--hf-overrides.a_b.d=x=y", "--hf-overrides.e", "false"],
        ["--hf-overrides.a+", "x,y", "--hf-overrides.a+=z"],
        ["--hf-overrides.a", "1", "--hf-overrides", '{"b": 2}'],
        ["--hf-overrides", '{"a": 1}', "--hf-overrides", '{"b": 2}'],
    ],
    ids=" ".join,
)
def test_json_and_dotted_keys_are_read_as_vllm_reads_them(words):
    from promptmill.worker.engines.vllm.options import Options

    parsed = Options(Settings.of(MODEL, {}, words=words).engine_spec()).engine.hf_overrides
    assert EngineOptions(tuple(words)).by_name() == {"hf-overrides": parsed}


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_real_engine_reports_every_field_for_joining_and_for_reuse():
    with Pool(MODEL, logprobs_mode="processed_logprobs", **EXACT) as pool:
        # The public `model_info` leaves the fingerprint out of the worker's reply.
        reported = pool._background.run(pool._async._look_up("model_info", None))["fingerprint"]
        assert pool.generate("Hello")[0].outputs[0].text
    assert reported.keys() == select(JOIN, {}).keys() | select(REUSE, {}).keys()
    assert (reported["logprobs-mode"], reported["weights"]) == ("processed_logprobs", fingerprint()["weights"])
    assert "@" not in reported["weights"]
