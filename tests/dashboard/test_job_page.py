"""Looking into a job, and acting on it."""

import csv
import json
import re

import pyarrow.parquet
import pytest

from promptmill import JobError
from tests.gateway.rig import line
from tests.support import read_rows, sentences, wait_until, write_rows

MARKUP = "<img src=x onerror=alert(1)>"
ENDLESS = {"ignore_eos": True, "max_tokens": 100_000}
WHERE = ".row [data-where]"


def open_job(page, api, name, fields=""):
    page.open(f"{api.url}/#job={api.client.job(name).status()['id']}{fields}")
    page.shows("#summary h2", re.escape(name))


@pytest.mark.slow
def test_the_rows_of_a_running_job_can_be_read_all_together_or_only_the_failed_or_cut_off_ones(page, api):
    params = [{}, {"max_tokens": 1}, {}, ENDLESS]
    api.client.submit([f"say {MARKUP}", "too many words", "", "on and on"], params, name=MARKUP)
    page.open(api.url)
    page.shows(".job", "3 of 4")
    page.click(".job [data-name]")
    page.lists(".row .badge", ["answered", "cut off", "failed"])
    assert page.texts(".row .text")[:4] == [f"say {MARKUP}", f"say {MARKUP}", "too many words", "too"]
    assert page.texts("#summary h2, #summary .badge") == [MARKUP, "running"]
    assert not page.texts("main img")
    page.choose("#show", "all")
    page.shows(".row", "unfinished.*on and on")
    page.choose("#show", "failed")
    page.lists(WHERE, ["index 2"])
    page.choose("#show", "cut_off")
    page.lists(WHERE, ["index 1"])
    page.browser.refresh()
    page.lists(WHERE, ["index 1"])

    loaded = page.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(url.startswith(api.url) for url in loaded)


def test_failures_have_the_lines_and_ids_of_their_file_over_http_and_from_disk(page, api):
    bad = {4: line("d", max_tokens=0), 7: line("g") | {"method": "GET"}, 10: line(MARKUP, max_tokens=-1), 11: b"no"}
    batch = api.ended(api.submit([bad.get(n, line(str(n)) if n in (1, 6, 9) else b"") for n in range(1, 12)]))
    (api.shell.folder / "in.jsonl").write_bytes(api.openai.files.content(batch.input_file_id).content)
    api.shell.run("submit", "in.jsonl", "--broker", api.broker, "--name", "from-disk")
    api.client.job("from-disk").wait()
    for name in (batch.id, "from-disk"):
        open_job(page, api, name, "&show=failed")
        page.lists(".row [data-id]", ["d", "g", MARKUP, ""])
        assert [where.split("line ")[1] for where in page.texts(WHERE)] == ["4", "7", "10", "11"]
        page.shows(".cause", r"2 rows\s+HTTP 400\s+max_tokens")
        page.shows("#causes-note", "3 causes in 4 failed rows")
        wrong_method, not_json = page.texts(".row [data-input]")[1::2]
        assert (json.loads(wrong_method), not_json) == (bad[7], "no")


def test_a_row_has_the_id_of_its_column_and_a_refused_line_its_text(page, api):
    (api.shell.folder / "ids.csv").write_text("id,prompt\n0,\nb-2,fine\nc,one,too many\n")
    api.shell.call("submit", "ids.csv", "--broker", api.broker, "--name", "ids")
    open_job(page, api, "ids")
    page.lists(".row [data-id]", ["0", "b-2", ""])
    assert page.texts(".row [data-input]")[1:] == ["fine", "c,one,too many"]


def test_the_failures_follow_as_more_rows_fail_and_as_they_are_retried(page, api):
    job = api.client.open_job("growing")
    job.add([""] * 2)
    open_job(page, api, "growing", "&show=failed")
    page.lists(WHERE, ["index 0", "index 1"])
    job.add([""] * 18)
    page.lists(WHERE, [f"index {n}" for n in range(20)])
    page.shows(".cause", "^20 rows")

    api.client.pause_generation()
    try:
        page.double_click("#retry", apart_s=0)
        page.lists(".row, .cause", [])
        page.lists("#outcome", ["20 failed rows will run again."])
    finally:
        api.client.resume_generation()
    page.shows(".cause", "^20 rows")


def test_causes_that_differ_only_in_numbers_are_one_and_are_counted_beyond_one_reply(page, api):
    job = api.client.open_job("many")
    job.add([{"prompt_token_ids": [2**30 + n]} if n in (5, 1100, 1202) else "" for n in range(1203)])
    open_job(page, api, "many")
    page.lists(".cause a", ["1,200 rows", "3 rows"])
    page.click(".cause:last-child a")
    page.lists(WHERE, ["index 5", "index 1100", "index 1202"])
    page.click(".cause:first-child a")
    page.lists(WHERE, [f"index {n}" for n in range(26) if n != 5])
    page.click("#all-causes")
    page.lists(WHERE, [f"index {n}" for n in range(25)])


def test_a_row_of_any_shape_can_be_shown(page, api):
    job = api.client.open_job("odd")
    job.add("", metadata={(1, 2): "a tuple for a key"})
    job.add("word " * 5000 + "last", {"max_tokens": 1})
    open_job(page, api, "odd")
    page.shows(".row", "a tuple for a key")
    page.shows(".row", r"25,004 characters in all.*last")


def test_paging_with_the_keyboard_keeps_the_focus_up_to_the_last_page(page, api):
    api.client.submit(sentences(30), name="thirty").wait()
    open_job(page, api, "thirty")
    page.shows(WHERE, "index 24")
    page.focus("#rows-next")
    page.press("\n")
    page.lists(WHERE, [f"index {n}" for n in range(25, 30)])
    assert (page.focused(), page.node("#rows-next").get_attribute("aria-disabled")) == ("rows-next", "true")
    page.click("#rows-previous")
    page.shows(WHERE, "index 0")


@pytest.mark.parametrize(
    ("show", "before"), [("finished", range(475, 500)), ("all", range(475, 500)), ("failed", range(250, 500, 10))]
)
def test_previous_leads_to_the_rows_just_before_wherever_the_reader_began(page, api, show, before):
    api.client.submit(["a" if n % 10 else "" for n in range(510)], name="long").wait()
    open_job(page, api, "long", f"&show={show}&start=500")
    page.shows(WHERE, "index 500")
    page.click("#rows-previous")
    page.lists(WHERE, [f"index {n}" for n in before])


def test_a_cancel_that_came_too_late_and_a_retry_with_nothing_left_say_so(page, api):
    job = api.client.open_job("ending")
    job.add([""])
    open_job(page, api, "ending")
    page.shows("#facts", "1 failed")
    page.click_unseen("#cancel", meanwhile=job.close)
    page.lists("#summary .badge, #outcome", ["finished", "Nothing was cancelled, since the job had already finished."])

    api.client.pause_generation()
    try:
        page.click_unseen("#retry", meanwhile=job.retry)
        page.lists("#outcome", ["No failed row was left to run again."])
    finally:
        api.client.resume_generation()


def test_a_job_can_be_cancelled_resumed_and_after_a_confirmation_deleted(page, api):
    job = api.client.submit(["on and on"], ENDLESS, name="endless")
    open_job(page, api, "endless")
    address = page.browser.current_url
    for button, state, said in [
        ("#cancel", "cancelled", "Cancelled. The rows that have finished are kept."),
        ("#retry", "running", "Resumed, with 1 unfinished row."),
    ]:
        page.click(button)
        page.lists("#summary .badge, #outcome", [state, said])
        assert job.status()["state"] == state

    page.click("#delete")
    page.shows("#confirm", "Delete endless?")
    page.press("\n")  # the harmless answer has the focus
    page.lists("#confirm", [])
    assert job.status()["state"] == "running"
    page.click("#delete")
    page.click("#yes")
    page.shows("#no-jobs")
    assert api.client.jobs() == []
    page.open(address)
    page.shows("#no-job", "no such job")


def test_cancelling_a_batch_is_confirmed_and_is_final(page, api):
    batch = api.when(api.submit([line("long", ignore_eos=True)]), lambda now: now.status == "in_progress")
    open_job(page, api, batch.id)
    page.click("#delete")
    page.shows("#consequence", "answers, for good. The batch has no result files yet.*Cancel stops it and keeps the")
    page.click("#no")
    page.click("#cancel")
    page.click("#yes")
    assert api.ended(batch).status == "cancelled"
    page.shows("#hint", "cannot be retried")
    assert page.node("#retry").get_attribute("aria-disabled") == "true"
    with pytest.raises(JobError, match="make a new batch"):
        api.client.job(batch.id).retry()
    page.shows("#facts", "batch status: cancelled")
    page.click("#delete")
    page.shows("#consequence", "for good. The batch's files stay.$")


@pytest.mark.parametrize("ending", ["cancelled", pytest.param("expired", marks=pytest.mark.slow)])
def test_the_lines_that_a_batch_never_ran_are_failed_lines_as_in_the_api(page, api, ending):
    lines = [line("done"), line("bad", max_tokens=0), *(line(f"long-{n}", **ENDLESS) for n in range(3))]
    batch = api.submit(lines, window="15s" if ending == "expired" else "24h")
    api.when(batch, lambda now: now.request_counts.completed and now.request_counts.failed)
    if ending == "cancelled":
        api.openai.batches.cancel(batch.id)
    batch = api.ended(batch)
    errors = api.lines(batch.error_file_id)
    assert (batch.status, batch.request_counts.failed) == (ending, 4)
    page.open(api.url)
    page.lists(".job [data-failed]", ["4 failed"])
    page.click(".job [data-failed]")
    page.shows("#facts", "1 answered.* 4 failed")
    page.lists(".row [data-id]", [each["custom_id"] for each in errors])
    page.lists(".cause [data-count], .cause [data-code]", ["3 rows", errors[-1]["error"]["code"], "1 row", "HTTP 400"])
    page.click(".cause a")
    page.lists(".row [data-id]", ["long-0", "long-1", "long-2"])


@pytest.mark.slow
def test_the_results_so_far_download_in_each_format_as_the_results_command_writes_them(page, api):
    write_rows(api.shell.folder / "in.jsonl", [{"prompt": text} for text in ("=1+1", MARKUP, "")])
    api.shell.run("submit", "in.jsonl", "--broker", api.broker, "--name", "from-disk")
    api.client.job("from-disk").wait()
    open_job(page, api, "from-disk")
    assert read_rows(page.download("jsonl")) == read_rows(
        api.shell.run("results", "from-disk", "--broker", api.broker, status=3).stdout
    )

    job = api.client.submit(["on and on", "=1+1", MARKUP], [ENDLESS, {}, {}], name="so far")
    wait_until(lambda: job.status()["completed"] == 2)
    open_job(page, api, "so far")
    table = page.download("csv")
    assert table.name == "so far.csv"
    assert [row["text"] for row in csv.DictReader(table.read_text().splitlines())] == ["'=1+1", MARKUP]
    assert pyarrow.parquet.read_table(page.download("parquet"))["text"].to_pylist() == ["=1+1", MARKUP]
    assert job.status()["state"] == "running"


@pytest.mark.parametrize(
    ("endpoint", "body", "answer"),
    [
        ("/v1/completions", {"prompt": "a b"}, "^a b$"),
        ("/v1/responses", {"input": "a b"}, "^a b$"),
        ("/v1/embeddings", {"input": "a b"}, "embedding"),
        ("/v1/rerank", {"query": "a b", "documents": ["c"]}, "relevance_score"),
    ],
)
def test_a_batch_for_any_endpoint_can_be_read_and_downloaded(api, endpoint, body, answer):
    api.ended(api.submit([{"custom_id": "x", "method": "POST", "url": endpoint, "body": body}, b"no"], endpoint))
    path = f"/dashboard/jobs/{api.http.get('/dashboard/jobs').json()['jobs'][0]['id']}"
    good, bad = api.http.get(f"{path}/rows").json()["rows"]
    assert good["input"].startswith("a b") and re.search(answer, good["answer"]) and bad["outcome"] == "failed"

    def download(extension):
        return api.http.get(api.http.post(f"{path}/download?format={extension}").json()["url"])

    assert [row["custom_id"] for row in read_rows(download("jsonl").text)] == ["x", None]
    assert [row["custom_id"] for row in csv.DictReader(download("csv").text.splitlines())] == ["x", ""]
    table = pyarrow.parquet.read_table(pyarrow.BufferReader(download("parquet").content))
    assert table["custom_id"].to_pylist() == ["x", None]


def test_a_run_is_listed_with_its_progress_and_can_only_be_cancelled(page, api):
    write_rows(api.shell.folder / "run.jsonl", ["a", "", {"prompt": "on", "sampling_params": ENDLESS}])
    running = api.shell.start("run", "run.jsonl", "--broker", api.broker, "-o", "/dev/null")
    page.open(api.url)
    page.shows(".job", "run-.*2 of 3")
    page.click(".job [data-name]")
    page.shows("#hint", "keeps its rows in its own state folder")
    assert "1 answered" in page.texts("#facts")[0] and not page.texts(".row")
    page.click("#cancel")
    assert running.process.wait(30) == 1 and "cancelled" in running.stderr
