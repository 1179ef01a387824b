"""Telling a command's inputs from the engine's options."""

import shlex
import subprocess

import pytest

from promptmill.cli import engine_options
from promptmill.cli.engine_options import split_words
from promptmill.data.read.formats import FORMAT_OF_EXTENSION
from promptmill.worker.supervision import vllm_environment
from tests.support import MODEL, SIM, read_rows, write_rows


def inputs_of(line, **options):
    words = shlex.split(line)
    inputs, engine = split_words(words, **options)
    assert engine == [word for word in words if word not in inputs]
    return inputs


@pytest.fixture(scope="module")
def vllms_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))
        vllm_environment.options_with_values.cache_clear()
        yield


@pytest.mark.parametrize(
    ("line", "inputs"),
    [
        ("a.jsonl --dtype half b.csv", ["a.jsonl", "b.csv"]),
        ("a.jsonl --enforce-eager --max-model-len -1", ["a.jsonl"]),
        ("--dtype=half -", ["-"]),
        ("--tokenizer=. absent.csv", ["absent.csv"]),
        ("--cudagraph-capture-sizes 1 2 4 data/*.csv", ["data/*.csv"]),
        ("""--hf-overrides '{"architectures": ["X"]}' .""", ["."]),
        (f"--chat-template {'x' * 300} .", ["."]),
    ],
)
def test_the_usual_commands_do_not_wait_for_vllm(monkeypatch, line, inputs):
    monkeypatch.setattr(engine_options, "options_with_values", lambda: pytest.fail("vLLM was asked"))
    assert inputs_of(line) == inputs


@pytest.mark.parametrize("extension", [*FORMAT_OF_EXTENSION, ".CSV.gz"])
def test_without_vllm_a_data_file_of_any_format_is_no_options_value(monkeypatch, extension):
    monkeypatch.setattr(engine_options, "options_with_values", lambda: None)
    assert inputs_of(f"--enforce-eager rows{extension}") == [f"rows{extension}"]


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("line", "inputs"),
    [
        ("--language-model-only ./", ["./"]),
        ("--enforce-eager a.jsonl", ["a.jsonl"]),
        ("--enforce_eager .", ["."]),
        ("--no-enable-prefix-caching -", ["-"]),
        ("--aggregate-engine-logging a.jsonl", ["a.jsonl"]),
        ("-O2 a.jsonl", ["a.jsonl"]),
        ("--misspelt a.jsonl", ["a.jsonl"]),
        ("--tokenizer . --max-model-len -1 a.txt", ["a.txt"]),
        ("--chat_template t.txt data/*.csv", ["data/*.csv"]),
        ("--ignore-patterns *.json a.jsonl", ["a.jsonl"]),
        ("--speculative-config.model . a.jsonl", ["a.jsonl"]),
    ],
)
def test_vllms_parser_says_whether_a_possible_input_is_an_options_value(vllms_cache, line, inputs):
    assert inputs_of(line) == inputs


@pytest.mark.vllm
def test_vllm_is_asked_once_for_each_of_its_versions(vllms_cache, monkeypatch):
    names, ask = vllm_environment.options_with_values(), vllm_environment.options_with_values.__wrapped__
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: b'a log line\n["--new"]\n')
    assert ask() == names and "--dtype" in names
    monkeypatch.setattr("promptmill.worker.machine.vllm_builds", lambda: ["vllm 99"])
    assert ask() == ["--new"]


@pytest.mark.vllm
def test_a_run_reads_the_folder_that_follows_a_switch(vllms_cache, shell):
    write_rows(shell.folder / "in.jsonl", ["a b"])
    assert "a b" in shell.run("run", "--model", MODEL, "--dry-run", "--language-model-only", "./").stdout


def test_without_vllm_on_this_machine_only_a_data_file_after_an_option_is_an_input(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "vllm.py").write_text("raise ImportError")
    monkeypatch.setattr(engine_options, "options_with_values", vllm_environment.options_with_values.__wrapped__)
    assert inputs_of("--tokenizer . --enforce-eager a.jsonl") == ["a.jsonl"]
    assert not (tmp_path / "cache").exists()


def test_every_option_of_the_simulated_engine_takes_a_value(shell):
    write_rows(shell.folder / "in.jsonl", ["a b"])
    [row] = read_rows(shell.run("run", *SIM, "--crash-on", "other.jsonl", "in.jsonl").stdout)
    assert row["text"] == "a b"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*SIM, "--keep-warm", "15"], "--keep-warm: '15' is not a time"),
        ([*SIM, "--max_tokens=0"], "--max-tokens: "),
        ([*SIM, "--param", "max_tokens=0"], "max_tokens: "),
        (["--model", "m", "--base-url", "127.0.0.1:1"], "--base-url: give the server's URL"),
        (["--base-url", "http://127.0.0.1:1/v1"], "give --model: its name on that server"),
    ],
)
def test_an_error_names_the_option_that_was_typed(shell, words, message):
    assert f"Error: {message}" in shell.call("run", "--prompt", "a", *words, status=2).stderr
