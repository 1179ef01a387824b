"""An answer that was paid for is not asked for again, and one that no longer stands is."""

import asyncio
import os
import random
import signal
import sqlite3

import pytest

from promptmill import LoRARequest, Pool, StateError, UsageError
from tests.run.functions.rig import codes, column, echo, engines_answer, questions
from tests.support import read_rows


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def own_pool():
    with Pool("echo", engine="sim", workers=1, step_ms=1, max_model_len=50, crash_on="poison") as pool:
        yield pool


def sample_and_judge(rubric, finish=str):
    async def function(llm, row):
        answer = await llm.chat(row["question"], n=2)
        verdicts = await asyncio.gather(*(llm.chat(f"{rubric} {sample.text}") for sample in answer.outputs))
        return finish(verdicts[0].text)

    return function


def test_after_an_edit_only_the_calls_that_changed_are_made(own_pool, out):
    rows = questions(10)
    with engines_answer(own_pool, 30):
        own_pool.map(sample_and_judge("rate"), rows, output=out)
    with engines_answer(own_pool, 20):
        assert own_pool.map(sample_and_judge("grade"), rows, output=out).reused == 10
    with engines_answer(own_pool, 3):
        assert own_pool.map(sample_and_judge("grade", str.upper), rows, output=out).reused == 30
        assert column(read_rows(out), "result") == [f"GRADE QUESTION {n}" for n in range(10)]
        edited = [*rows[:4:-1], {"question": "new"}, *rows[:4]]
        assert own_pool.map(sample_and_judge("grade"), edited, output=out).reused == 27
    assert column(read_rows(out), "result") == [f"grade {row['question']}" for row in edited]
    assert own_pool.map(sample_and_judge("grade"), edited, output=out, restart=True).reused == 0


def draw():
    return random.random()


def test_equal_rows_and_equal_calls_have_answers_of_their_own(pool, out, tmp_path):
    async def twice(llm, row):
        await asyncio.gather(llm.chat("a"), llm.chat("a"), llm.chat("a", key="other"))
        return [await llm.step(draw), await llm.step(draw)]

    def run(rows):
        result = pool.map(twice, rows, output=out, seed=1, trace=tmp_path / "trace")
        return result, sorted(column(read_rows(tmp_path / "trace"), "seed"))

    first, seeds = run(["same", "same"])
    assert len({value for row in first for value in row["result"]}) == 4
    assert len(set(seeds)) == 6
    second, later_seeds = run(["new", "same", "same"])
    assert column(second, "result")[1:] == column(first, "result")
    assert second.reused == 6 and set(seeds) < set(later_seeds)


def test_with_an_id_other_cells_may_change_and_a_repeat_is_refused(pool, out):
    rows = [{"key": n, "question": "a"} for n in range(3)]
    pool.map(echo, rows, output=out, id="key")
    assert (
        pool.map(echo, [row | {"note": "x", "key": str(row["key"])} for row in rows], output=out, id="key").reused == 3
    )
    assert codes(pool.map(echo, [{"key": 1, "question": "a"}, {"key": None}], id="key")) == [None, "invalid_request"]
    for given in ([*rows, rows[1]], iter([*rows, rows[1]])):
        with pytest.raises(UsageError, match="row 2 and row 4 have the same 'key', '1'"):
            pool.map(echo, given, output=out, id="key")


def test_a_template_is_known_by_its_request(pool, out):
    rows = [*questions(3), *questions(1)]
    pool.map("{question}", rows, output=out)
    assert pool.map("{question}", [row | {"unused": 1} for row in [*rows, *questions(1)]], output=out).reused == 4
    assert pool.map("{question}", rows, output=out, max_tokens=1).reused == 0


def test_a_result_as_an_input_keeps_its_identity_and_passes_its_failures_on(pool, tmp_path):
    async def first(llm, row):
        return {"question": row["question"].upper()}

    async def second(llm, row):
        seen.append(row)
        return await echo(llm, row)

    seen, rows = [], [*questions(3), {"question": 5}]
    pool.map(second, pool.map(first, rows), output=tmp_path / "second.jsonl")
    assert sorted(seen, key=str) == [{"question": f"QUESTION {n}"} for n in range(3)]
    for name in ("first.parquet", "first.jsonl", "first.csv"):
        earlier = pool.map(first, [{"question": "new"}, *rows], output=tmp_path / name)
        for given in (earlier, tmp_path / name):
            result = pool.map(second, given, output=tmp_path / "second.jsonl")
            assert result.reused >= 3
            assert column(result, "error") == column(earlier, "error")
            assert list(result.failed[0]) == ["index", "question", "answer", "error"]


def test_rejected_draws_are_kept_and_more_are_added_only_when_asked(own_pool, out):
    def run(passes, retries, **options):
        async def picky(llm, row):
            draws = []
            await llm.chat("a", check=lambda output: draws.append(1) or len(draws) == passes, retries=retries)

        return codes(own_pool.map(picky, questions(1), output=out, **options))

    with engines_answer(own_pool, 2):
        assert run(5, 1) == run(5, 1) == ["check_failed"]
        assert run(2, 1) == []
    with engines_answer(own_pool, 1):
        assert run(5, 2) == ["check_failed"]
    with engines_answer(own_pool, 2):
        assert run(5, 2, retry_failed=True) == run(5, 2) == []


def test_a_row_that_killed_the_engine_stays_failed_and_other_errors_are_tried_again(own_pool, out):
    rows = [{"question": "poison"}, {"question": "long " * 60}, {"question": "fine"}]
    expected = ["engine_crash", "context_length_exceeded", None]
    assert codes(own_pool.map(echo, rows, output=out)) == expected
    again = own_pool.map(echo, rows, output=out)
    assert (codes(again), again.reused) == (expected, 2)
    [worker] = own_pool.status()["workers"]
    assert codes(own_pool.map(echo, rows, output=out, retry_failed=True)) == expected
    assert [each["pid"] for each in own_pool.status()["workers"]] != [worker["pid"]]


def test_answers_follow_the_weights_and_not_their_label(own_pool, out, tmp_path):
    def reused_with(content, label):
        (tmp_path / "model.safetensors").write_text(content)
        own_pool.reload_weights(tmp_path, label)
        return own_pool.map(echo, questions(2), output=out).reused

    own_pool.map(echo, questions(2), output=out)
    assert [reused_with("one", "v1"), reused_with("two", "v1"), reused_with("one", "v2")] == [0, 0, 2]


def test_answers_follow_the_content_of_their_adapter(pool, out, tmp_path):
    def reused_with(folder, content):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "adapter_model.safetensors").write_text(content)
        return pool.map(
            echo, questions(2), output=out, lora_request=LoRARequest(folder, 1, str(tmp_path / folder))
        ).reused

    pool.map(echo, questions(2), output=out)
    assert [reused_with("a", "one"), reused_with("a", "two!"), reused_with("copy", "one")] == [0, 0, 2]


@pytest.mark.slow
def test_an_answer_that_spans_two_versions_is_not_kept(out, tmp_path):
    async def across(llm, row):
        call = asyncio.create_task(llm.generate("a", ignore_eos=True, max_tokens=300))
        while not (reloads or pool.status()["workers"][0]["running"]):
            await asyncio.sleep(0.01)
        if not reloads:
            reloads.append(pool.reload_weights(tmp_path, "v2", mode="keep"))
        return len((await call).outputs[0].weight_versions)

    reloads = []
    with Pool("echo", engine="sim", workers=1, step_ms=10) as pool:
        runs = [pool.map(across, ["row"], output=out, allow_mixed=True) for _ in range(2)]
        assert [column(rows, "result") for rows in runs] == [[2], [1]]


def test_an_answer_that_the_context_cut_off_is_not_reused_with_a_longer_one(own_pool, pool, out):
    async def lengths(llm, row):
        return len((await llm.generate("a", ignore_eos=True, max_tokens=row["most"])).outputs[0].token_ids)

    rows = [{"most": 10}, {"most": 100}]
    assert [own_pool.map(lengths, rows, output=out).reused for _ in range(2)] == [0, 2]
    longer = pool.map(lengths, rows, output=out)
    assert (column(longer, "result"), longer.reused) == ([10, 100], 1)


def test_an_answer_to_a_url_is_reused_only_within_its_run(pool, out):
    async def look(llm, row):
        await llm.chat([{"role": "user", "content": [{"type": "text", "text": "a"}, image(row["prompt"])]}])
        assert is_mended
        return 1

    def image(url):
        return {"type": "image_url", "image_url": {"url": url}}

    rows, reused = ["http://127.0.0.1:1/cat.png", "data:image/png;base64,AAAA"], []
    for is_mended in (False, True, True):  # noqa: B007
        reused.append(pool.map(look, rows, output=out).reused)
    assert reused == [0, 1, 1]


def test_without_the_cache_answers_go_at_the_end_of_the_run_though_rows_have_failed(pool, out):
    async def fragile(llm, row):
        await llm.chat("a")
        assert is_mended
        return 1

    reused = []
    for is_mended in (False, True):  # noqa: B007
        reused.append(pool.map(fragile, questions(2), output=out, cache=False).reused)
    assert reused == [0, 0]
    assert not (out.parent / "out.jsonl.state/answers").exists()


def test_ctrl_c_keeps_every_finished_call(pool, out):
    async def interrupted(llm, row):
        answered.append(await llm.chat(row["question"]))
        if is_interrupted:
            if len(answered) == 40:
                os.kill(os.getpid(), signal.SIGINT)
            await llm.chat("a", ignore_eos=True, max_tokens=15_000)

    answered, is_interrupted = [], True
    with pytest.raises(KeyboardInterrupt):
        pool.map(interrupted, questions(40), output=out)
    assert [job for job in pool.status()["jobs"] if job["kind"] == "live"] == []
    is_interrupted = False
    assert pool.map(interrupted, questions(40), output=out).reused == 40


def test_a_damaged_answer_or_file_is_asked_for_again(pool, out, caplog):
    pool.map(echo, questions(5), output=out)
    expected = read_rows(out)
    [file] = out.parent.glob("out.jsonl.state/answers/*.db")
    with sqlite3.connect(file) as db:
        db.execute("update answers set body = cast(replace(body, 'question', 'Question') as blob) where rowid = 2")
    db.close()
    assert [pool.map(echo, questions(5), output=out).reused for _ in range(2)] == [4, 5]
    file.write_bytes(b"no database" * 1000)
    out.unlink()
    assert [pool.map(echo, questions(5), output=out).reused for _ in range(2)] == [0, 5]
    assert read_rows(out) == expected and "cannot be read in full" in caplog.text


def test_an_output_that_is_not_ours_or_is_in_use_is_refused(pool, out):
    async def nested(llm, row):
        with pytest.raises(StateError, match="another run is using"):
            pool.map(echo, questions(1), output=out)
        return 1

    out.write_text("someone's work")
    with pytest.raises(UsageError, match="exists"):
        pool.map(echo, questions(1), output=out)
    assert pool.map(nested, questions(1), output=out, overwrite=True).failed == []
    out.unlink()
    assert pool.map(echo, questions(1), output=out).failed == []
