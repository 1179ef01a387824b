"""Raising `n` or `max_tokens` pays only for what the kept samples lack."""

import pytest

from promptmill import Pool
from promptmill.client.cache import top_ups
from promptmill.run import one_request
from tests.run.test_record import FUNCTION, FUNCTIONS, tokens_made
from tests.support import EXACT, MODEL, SIM, read_rows, write_rows

ROWS = ["a", "a b c", "a b c d e f"]


@pytest.fixture
def run(shell, pool):
    write_rows(shell.folder / "in.jsonl", ROWS)
    (shell.folder / "f.py").write_text(FUNCTIONS)

    def run(*words, status=0):
        command = ["run", "in.jsonl", "-o", "out.jsonl", "--broker", pool.address, "--update"]
        return shell.call(*command, *words, status=status).stderr

    return run


@pytest.mark.parametrize("kind", [[], FUNCTION], ids=["plain", "function"])
@pytest.mark.parametrize(
    ("first", "then", "tokens"),
    [
        (["-n", 2], ["-n", 5], 3 * 10),
        ([], ["-n", 2], 10),
        (["-n", 3], ["-n", 2], 0),
        (["--max-tokens", 2], ["--max-tokens", 4], 1 + 2),
        (["--max-tokens", 2], [], 1 + 4),
        (["--max-tokens", 2, "-n", 2], ["--max-tokens", 4, "-n", 3], 2 * 3 + 8),
    ],
    ids=str,
)
def test_only_what_is_missing_is_made(shell, run, kind, first, then, tokens):
    run(*kind, *first)
    said = run(*kind, *then)
    assert "3 began from kept samples" in said and tokens_made(said) == tokens
    assert "3 answers were reused" in run(*kind, *then)
    run(*kind, *then, "-o", "fresh.jsonl")
    assert read_rows(shell.folder / "out.jsonl") == read_rows(shell.folder / "fresh.jsonl")


def test_a_lower_limit_keeps_no_sample_since_only_the_short_ones_would_fit(run):
    run("--max-tokens", 4)
    assert tokens_made(run("--max-tokens", 2)) == 1 + 2 + 2


def test_the_longest_kept_samples_are_continued_also_from_a_cache(run):
    for limit in (4, 2):
        run("--max-tokens", limit, "--cache", "cache", "-o", "other.jsonl")
    assert tokens_made(run("--max-tokens", 5, "--cache", "cache")) == 1


def test_a_row_that_failed_by_its_length_is_continued_and_checked_again(shell, run):
    run("--max-tokens", 2, "--fail-on", "length", status=3)
    assert tokens_made(run("--max-tokens", 4, "--fail-on", "length", status=3)) == 3
    assert [bool(row["error"]) for row in read_rows(shell.folder / "out.jsonl")] == [False, False, True]


def test_where_a_sample_cannot_continue_every_row_runs_again(run):
    constraint = ["--param", 'structured_outputs={"regex": "[a-f ]+"}']
    run(*constraint, "--max-tokens", 2, status=3)
    said = run(*constraint, "--max-tokens", 9)
    assert "3 ran from the start" in said and tokens_made(said) == 10
    assert tokens_made(run(*constraint, "--max-tokens", 9, "-n", 2)) == 10


def test_a_sample_that_the_context_cut_off_goes_on_in_a_longer_one(shell, run):
    shell.call("run", "in.jsonl", "-o", "out.jsonl", *SIM, "--max-model-len", 8)
    assert tokens_made(run()) == 4
    assert [row["text"] for row in read_rows(shell.folder / "out.jsonl")] == ROWS


def test_samples_of_a_prompt_that_is_now_truncated_otherwise_are_not_kept(shell, run):
    write_rows(shell.folder / "in.jsonl", ["a " * 20_000])
    run("--truncate-prompt-tokens", -1, "--max-tokens", 2)
    assert tokens_made(run("--truncate-prompt-tokens", -1, "--max-tokens", 4)) == 4


def test_samples_are_not_joined_to_those_of_a_model_that_came_meanwhile(tmp_path, monkeypatch):
    def find_and_reload(*given):
        found = top_ups.find_kept_samples(*given)
        pool.reload_weights(str(tmp_path), "v2")
        return found

    (tmp_path / "model.safetensors").write_text("trained")
    with Pool("echo", engine="sim", step_ms=0) as pool:
        pool.map("{prompt}", ROWS, output=tmp_path / "out.jsonl")
        monkeypatch.setattr(one_request, "find_kept_samples", find_and_reload)
        pool.map("{prompt}", ROWS, output=tmp_path / "out.jsonl", n=2)
    [file] = tmp_path.glob("out.jsonl.state/answers/*.db")
    assert b"kept_tokens" not in file.read_bytes()


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(900)
class TestOnRealVllm:
    @pytest.fixture(scope="class")
    def pool(self):
        with Pool(MODEL, workers=1, **EXACT) as pool:
            yield pool

    @pytest.fixture
    def samples(self, pool, tmp_path):
        """Makes one call for each prompt. Returns their samples, and how many tokens the engine made for them."""

        def samples(prompts, output="out.jsonl", **params):
            found, progress = {}, []

            async def function(llm, row):
                found[row["prompt"]] = (await llm.generate(row["prompt"], **params)).outputs
                return 1

            assert not pool.map(function, prompts, output=tmp_path / output, seed=7, on_progress=progress.append).failed
            return [sample for prompt in prompts for sample in found[prompt]], progress[-1]["completed_response_tokens"]

        return samples

    def test_more_samples_are_those_of_a_fresh_run(self, shell, run):
        write_rows(shell.folder / "in.jsonl", ["Once upon a time", "The sea is"])
        seeded = ["--seed", 3, "--temperature", 1, "--max-tokens", 6, "--param", "ignore_eos=true"]
        run(*seeded, "-n", 2)
        assert tokens_made(run(*seeded, "-n", 5)) == 2 * 3 * 6
        run(*seeded, "-n", 5, "-o", "fresh.jsonl")
        rows = read_rows(shell.folder / "out.jsonl")
        assert rows == read_rows(shell.folder / "fresh.jsonl")
        assert len({sample["text"] for sample in rows[0]["completions"]}) == 5

    @pytest.mark.parametrize(
        ("prompt", "params"),
        [
            ("1, 2, 3, 4,", {"logprobs": 2, "repetition_penalty": 1.1}),
            ("1, 2, 3, 4,", {"stop": ["6, 7"]}),
            ("1, 2, 3, 4,", {"stop": [","], "min_tokens": 4}),
            ("🦉🦉🦉🦉🦉🦉", {}),
        ],
        ids=["logprobs", "a stop across the cut", "a stop before min_tokens", "a character across the cut"],
    )
    def test_a_greedy_sample_goes_on_as_if_it_had_never_been_cut(self, samples, prompt, params):
        samples([prompt], temperature=0, max_tokens=5, **params)
        [longer], made = samples([prompt], temperature=0, max_tokens=12, **params)
        [fresh], _ = samples([prompt], "fresh.jsonl", temperature=0, max_tokens=12, **params)
        assert (longer.text, longer.token_ids) == (fresh.text, fresh.token_ids)
        assert (longer.finish_reason, longer.stop_reason) == (fresh.finish_reason, fresh.stop_reason)
        assert made == len(fresh.token_ids) - 5 > 0
        assert longer.cumulative_logprob == pytest.approx(fresh.cumulative_logprob, abs=1e-3)
        assert [list(top) for top in longer.logprobs or ()] == [list(top) for top in fresh.logprobs or ()]

    def test_samples_that_ended_stay_and_the_others_go_on(self, samples):
        params = {"temperature": 1, "n": 8, "stop": [".", ","]}
        short, _ = samples(["The sea is"], max_tokens=6, **params)
        longer, made = samples(["The sea is"], max_tokens=12, **params)
        assert {sample.finish_reason for sample in short} == {"stop", "length"}
        for before, after in zip(short, longer, strict=True):
            assert after.text.startswith(before.text) and after.token_ids[:6] == before.token_ids
            assert (after.token_ids == before.token_ids) == (before.finish_reason == "stop")
        assert made == sum(len(after.token_ids[6:]) for after in longer)

    def test_a_continuation_does_not_repeat_the_draws_of_its_start(self, samples):
        # Among so many like tokens, the random numbers do most of the choosing.
        params = {"temperature": 2, "allowed_token_ids": list(range(1000, 1100)), "n": 4}
        samples(["a"], max_tokens=8, **params)
        longer, _ = samples(["a"], max_tokens=16, **params)
        repeats = [a == b for each in longer for a, b in zip(each.token_ids[:8], each.token_ids[8:], strict=True)]
        assert sum(repeats) < len(repeats) / 5

    def test_with_a_penalty_that_counts_the_answers_tokens_all_run_again(self, samples):
        params = {"temperature": 1, "n": 4, "stop": [".", ","], "presence_penalty": 1}
        samples(["The sea is"], max_tokens=6, **params)
        longer, made = samples(["The sea is"], max_tokens=12, **params)
        assert made == sum(len(sample.token_ids) for sample in longer)
