"""vLLM's `--config` file decides the workers too, and the command line wins over it."""

import pytest

from promptmill import UsageError
from promptmill.worker.supervision.settings import Settings
from tests.support import MODEL

SPELLINGS = [(["--config", "c.yaml"], {}), (["--config=c.yaml"], {}), ([], {"config": "c.yaml"})]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "c.yaml").write_text


def settings(*words, **options):
    return Settings.of("m", {"gpus": "0,1,2,3"} | options, ["--config", "c.yaml", *words])


@pytest.mark.parametrize(("words", "options"), SPELLINGS)
def test_the_sizes_and_the_name_come_from_the_file(write, words, options):
    write("tensor-parallel-size: 2\npipeline_parallel_size: '2'\nserved-model-name: [first, second]")
    given = Settings.of("m", {"gpus": range(8)} | options, words)
    assert (given.gpu_groups(), given.served_model) == ([list("0123"), list("4567")], "first")


@pytest.mark.parametrize("size", [{"tensor_parallel_size": 1}, {"tp": 1}])
def test_the_command_line_wins_even_with_the_default_value(write, size):
    write("tensor-parallel-size: 2\nserved-model-name: filed")
    given = settings(served_model_name="typed", **size)
    assert (given.tensor_parallel_size, given.served_model) == (1, "typed")


def test_expert_parallelism_in_the_file_makes_one_engine_of_the_data_parallel_ranks(write):
    write("data-parallel-size: 4\nenable-expert-parallel: true")
    assert (settings().gpu_groups(), settings().workers) == ([list("0123")], "auto")
    without = settings("--no-enable-expert-parallel")
    assert (without.data_parallel_size, without.workers) == (1, 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "cannot read c.yaml"), ("a: [", "not YAML"), ("", "must have"), ("tensor-parallel-size: two", "whole")],
)
def test_a_bad_file_is_named_at_once(write, text, cause):
    if text is not None:
        write(text)
    with pytest.raises(UsageError, match=cause):
        settings()


@pytest.mark.vllm
@pytest.mark.parametrize(("words", "options"), SPELLINGS)
def test_vllm_gets_the_files_options_however_it_was_named(write, words, options):
    from promptmill.worker.engines.vllm.options import Options

    write("tensor-parallel-size: 2\nmax-model-len: 300\nmax-num-seqs: 5\nserved-model-name: filed")
    engine = Options(Settings.of(MODEL, options, [*words, "--max-num-seqs=7"]).engine_spec()).engine
    assert (engine.tensor_parallel_size, engine.max_model_len, engine.max_num_seqs) == (2, 300, 7)
    assert engine.served_model_name == ["filed"]
