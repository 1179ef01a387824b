"""From a folder to a folder, the file is the unit."""

import gzip
import os
import shutil
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import promptmill
from promptmill.data.read import formats
from tests.run.folders.corpus import prompts_of
from tests.run.test_record import FUNCTION, FUNCTIONS
from tests.support import SIM, read_rows, wait_until, write_rows


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that this process has read, as input or as output."""
    names, real = [], formats.storage.open_stored
    monkeypatch.setattr(formats.storage, "open_stored", lambda name: names.append(name) or real(name))
    return names


def test_each_file_appears_whole_while_the_others_run_and_a_kill_costs_none_of_them(corpus):
    for number in range(20):
        corpus.write(f"more-{number:02}.jsonl", prompts_of(str(number), 6, words=20))
    words = ["run", "in", "-o", "out/", *SIM]
    running = corpus.shell.start(*words, "--step-ms", 10, "--max-num-seqs", 4)
    wait_until(lambda: len(corpus.versions()) >= 6)
    running.stop(signal.SIGKILL)
    early = corpus.versions()
    assert len(early) < 20 and corpus.column("text").items() <= corpus.prompts.items()
    shown = promptmill.show(corpus.out)
    assert shown.status == "unfinished" and " of 24 files." in shown.summary

    corpus.lose_the_state()
    corpus.shell.call(*words, "--step-ms", 0)
    assert corpus.column("text") == corpus.prompts and early.items() <= corpus.versions().items()


def test_a_rerun_reads_no_finished_file_and_runs_a_new_one(corpus, opened):
    corpus.run()
    assert corpus.column("index") == {
        "a.jsonl": [0, 1, 2, 3, 4],
        "b.jsonl": [5, 6],
        "c.jsonl": [7, 8, 9, 10],
        "d.jsonl": [11],
    }
    before = corpus.versions()
    opened.clear()
    assert "12 rows done, 0 failed" in (said := corpus.run()) and "4 of them before this run" in said
    assert opened == []
    corpus.write("e.jsonl", ["new"])
    assert corpus.run().tokens == 1 and {*opened} == {"in/e.jsonl"}
    assert before.items() < corpus.versions().items()


def test_files_that_were_only_copied_are_read_once_and_stay_finished(corpus, opened):
    corpus.run()
    for folder in (corpus.source, corpus.out):
        moved = folder.rename(folder.with_name("moved"))
        shutil.copytree(moved, folder, copy_function=shutil.copyfile)
        shutil.rmtree(moved)
    before = corpus.versions()
    assert corpus.run().tokens == 0 and corpus.versions() == before
    opened.clear()
    corpus.run()
    assert opened == []


@pytest.mark.parametrize("has_state", [True, False])
def test_a_changed_input_is_refused_by_name_and_an_update_runs_only_its_new_rows(corpus, has_state):
    corpus.run()
    if not has_state:
        corpus.lose_the_state()
    status = (corpus.source / "c.jsonl").stat()
    corpus.write("c.jsonl", ["C-0 C-0 C-0", *corpus.prompts["c.jsonl"][:0:-1]])
    os.utime(corpus.source / "c.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "in/c.jsonl has changed since out/c.jsonl" in corpus.run(status=2)
    assert corpus.run("--update").tokens == 3
    assert corpus.column("text") == corpus.prompts
    set_aside = [row["text"] for file in corpus.state.glob("left-out-rows.jsonl") for row in read_rows(file)]
    assert set_aside == ([] if has_state else ["c-0 c-0 c-0"])


def test_appended_rows_run_unasked_and_the_later_files_only_get_new_numbers(corpus):
    corpus.run("--no-cache")
    corpus.write("a.jsonl", [*corpus.prompts["a.jsonl"], "one more"])
    assert corpus.run().tokens == 2
    assert corpus.column("text") == corpus.prompts
    assert [index for indices in corpus.column("index").values() for index in indices] == list(range(13))


def test_other_options_are_refused_with_the_difference_and_an_update_takes_them(corpus):
    corpus.run("--max-tokens", 2)
    before = corpus.versions()
    said = corpus.run("--max-tokens", 1, "--state", "elsewhere", status=2)
    assert "out was begun with other settings: parameter max_tokens was 2 and is now 1" in said
    assert "only copy" in corpus.run("--max-tokens", 1, "--update", "--state", "elsewhere", status=2)
    assert corpus.versions() == before and corpus.run("--max-tokens", 2).tokens == 0
    assert corpus.run("--max-tokens", 1, "--update").tokens == 12
    assert corpus.run("--max-tokens", 2, "--update").tokens == 0
    assert corpus.column("output_tokens")["b.jsonl"] == [2, 2]


@pytest.mark.slow
def test_another_model_is_refused_also_by_a_task_that_has_no_state(corpus):
    words = ["run", "in", "-o", "out/", *SIM, "--step-ms", 0]
    corpus.shell.call(*words)
    corpus.lose_the_state()
    assert "--dtype was auto and is now half" in corpus.shell.call(*words, "--dtype", "half", status=2).stderr
    before = corpus.versions()
    corpus.write("e.jsonl", ["new"])
    corpus.shell.call(*words, "--dtype", "half", "--allow-mixed")
    assert before.items() < corpus.versions().items()
    corpus.shell.call(*words, "--dtype", "half", "--update", "--overwrite")
    assert len(before.items() & corpus.versions().items()) == 4  # Their rows have come out the same.
    assert "--dtype was half and is now auto" in corpus.shell.call(*words, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", [["--update"], FUNCTION], ids=["plain", "function"])
def test_rows_that_the_context_cut_off_or_refused_go_on_in_a_longer_one(corpus, kind):
    (corpus.shell.folder / "f.py").write_text(FUNCTIONS)
    corpus.write("b.jsonl", ["1 2 3 4 5 6"])
    corpus.write("c.jsonl", ["1 2 3 4 5 6 7 8 9"])
    corpus.shell.call("run", "in", "-o", "out/", *SIM, "--max-model-len", 8, *kind, status=3)
    assert corpus.run(*kind).tokens == 4 + 9
    assert corpus.column("text") == corpus.prompts
    assert "4 of them before this run" in corpus.run(*kind)


def test_a_missing_output_is_written_from_the_answers_and_an_edited_one_needs_overwrite(corpus):
    corpus.run()
    (corpus.out / "a.jsonl").unlink()
    said = corpus.run()
    assert said.tokens == 0 and "--restart gives new ones" in said
    edited, status = corpus.out / "b.jsonl", (corpus.out / "b.jsonl").stat()
    edited.write_text(edited.read_text().replace("b-0", "B-0"))
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "out/b.jsonl has changed since" in corpus.run(status=2)
    assert corpus.run("--overwrite").tokens == 0 and corpus.column("text") == corpus.prompts
    assert corpus.run("--restart").tokens == 36


def test_the_output_of_an_input_that_is_gone_stays_until_overwrite(corpus):
    corpus.run()
    (corpus.source / "d.jsonl").unlink()
    assert "out/d.jsonl is from an input that this run does not have" in corpus.run()
    corpus.run("--overwrite", "--state", "another")
    assert "d.jsonl" in corpus.versions()
    corpus.run("--overwrite")
    assert "d.jsonl" not in corpus.versions()


def test_an_input_whose_common_folder_has_moved_is_not_paid_for_again(corpus):
    corpus.source.rename(corpus.shell.folder / "first")
    corpus.source.mkdir()
    (corpus.shell.folder / "first").rename(corpus.source / "first")
    corpus.run()
    corpus.write("second.jsonl", ["new"])
    assert "in/first/a.jsonl is finished as out/a.jsonl" in corpus.run(status=2)


def test_a_retry_with_other_parameters_runs_only_the_failed_rows(corpus):
    corpus.write("b.jsonl", ["short", "this one is too long"])
    corpus.run("--max-tokens", 4, "--fail-on", "length", status=3)
    corpus.lose_the_state()
    assert corpus.run("--max-tokens", 4, "--fail-on", "length", status=3).tokens == 0
    assert corpus.run("--max-tokens", 9, "--fail-on", "length", "--retry-failed").tokens == 5
    assert corpus.column("text") == corpus.prompts


def test_a_trial_with_a_limit_is_continued_and_a_later_one_leaves_the_folder_alone(corpus):
    corpus.run("--limit", 6)
    assert "max_tokens" in corpus.run("--max-tokens", 1, status=2)
    assert corpus.run().tokens == 18 and corpus.column("text") == corpus.prompts
    corpus.run("--limit", 6, status=2)
    assert corpus.column("text") == corpus.prompts


def test_a_damaged_file_fails_alone_by_name_and_has_no_output_until_it_is_mended(corpus):
    whole = gzip.compress("".join(f'"{os.urandom(300).hex()}"\n' for _ in range(600)).encode())
    (corpus.source / "b2.jsonl.gz").write_bytes(whole[:-2000])
    (corpus.source / "0.parquet").write_bytes(b"PAR1 and no more")
    said = corpus.run(status=3)
    assert "in/b2.jsonl.gz: cannot be read" in said and "in/0.parquet" in said and "4 of 6 files" in said
    assert corpus.versions().keys() == corpus.prompts.keys()
    assert "Not readable: in/0.parquet" in promptmill.show(corpus.out).summary
    (corpus.source / "0.parquet").unlink()
    (corpus.source / "b2.jsonl.gz").write_bytes(whole)
    assert 0 < corpus.run().tokens < 600
    assert promptmill.show(corpus.out).summary.startswith(f"{corpus.out} has 5 of 5 files.\n612 rows done")


def test_a_file_that_lacks_a_column_of_the_template_is_not_sent_its_braces(corpus):
    write_rows(corpus.source / "c.jsonl", [{"prompt": "p", "tone": "dry"}])
    assert "Not readable: in/a.jsonl: --template" in corpus.run("--template", "{prompt} {tone}", status=3)
    assert corpus.column("text") == {"c.jsonl": ["p dry"]}


def test_a_slip_in_the_options_is_refused_before_anything_is_written(corpus):
    assert "did you mean {prompt}" in corpus.run("--template", "{promt}", status=2)
    assert not corpus.out.exists() and not corpus.state.exists()


def test_parquet_keeps_its_types_in_every_file_and_an_empty_file_gets_an_empty_output(corpus):
    for name in ("p", "q"):
        table = pa.table({"prompt": [name, name], "tags": pa.array([[1], [ord(name)]], pa.list_(pa.uint8()))})
        pq.write_table(table, corpus.source / f"{name}.parquet")
    (corpus.source / "0.jsonl").touch()
    corpus.run("--flat")
    assert pq.read_table(corpus.out / "q.parquet")["tags"].equals(table["tags"])
    assert read_rows(corpus.out / "0.jsonl") == []


def test_an_empty_file_among_others_is_named(corpus):
    corpus.write("c.jsonl", [])
    said = corpus.run()
    assert "c.jsonl has no rows" in said and "the input has no rows" not in said
