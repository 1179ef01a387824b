import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from promptmill import Client, JobError, Pool, SamplingParams, WaitTimeoutError
from tests.support import sentences, texts, wait_until

ENDLESS = SamplingParams(ignore_eos=True)


def test_results_come_in_input_order_with_their_metadata(pool):
    prompts = sentences(5000)
    job = pool.submit(iter(prompts), metadata=({"id": n} for n in range(5000)))
    outputs = list(job.results())
    assert texts(outputs) == prompts
    assert [output.metadata for output in outputs] == [{"id": n} for n in range(5000)]
    assert job.result(4321).outputs[0].text == prompts[4321]
    assert job.wait().items() >= {"state": "finished", "total": 5000, "completed": 5000, "failed": 0}.items()
    with pytest.raises(JobError, match="no row 5000"):
        job.result(5000)


def test_the_same_name_and_content_is_one_job(pool):
    first = pool.submit(sentences(5000), name="twice")
    cursors = [output.cursor for output in first.results()]
    assert [output.cursor for output in pool.submit(sentences(5000), name="twice").results()] == cursors
    assert [job.name for job in pool.jobs()].count("twice") == 1


@pytest.mark.parametrize(
    "other", [(sentences(4096),), (sentences(5001),), (["x", *sentences(4999)],), (sentences(5000), {"max_tokens": 1})]
)
def test_the_same_name_with_other_content_is_refused(pool, other):
    pool.submit(sentences(5000), name="taken")
    with pytest.raises(JobError, match="other prompts or parameters"):
        pool.submit(*other, name="taken")
    assert pool.job("taken").status()["total"] == 5000


def test_the_order_of_parameters_does_not_make_another_job(pool):
    first = pool.submit("a", {"temperature": 0, "max_tokens": 5}, name="ordered")
    assert pool.submit("a", {"max_tokens": 5, "temperature": 0}, name="ordered").status()["id"] == first.status()["id"]


def test_an_unknown_model_is_the_same_error_from_every_call(pool):
    for call in (pool.generate, pool.tokenize):
        with pytest.raises(JobError) as refusal:
            call("a", model="other")
        assert refusal.value.code == "unknown_model"


def test_a_submit_that_was_cut_short_is_completed_by_the_next(pool):
    def failing():
        yield from sentences(9000)
        raise OSError

    with pytest.raises(OSError):
        pool.submit(failing(), name="cut")
    assert texts(pool.submit(sentences(10_000), name="cut").results()) == sentences(10_000)


def test_producers_add_to_an_open_job_and_a_repeated_key_adds_nothing(pool):
    job = pool.open_job("open")
    assert job.add(["a", "b"], key="first") == [0, 1]
    with Client(pool.address) as other:
        assert other.open_job("open").add("c", metadata="mine") == [2]
        assert other.job("open").add(sentences(5000), key="first") == [0, 1]
    job.close()
    assert [(o.outputs[0].text, o.metadata) for o in job.results()] == [("a", None), ("b", None), ("c", "mine")]
    with pytest.raises(JobError, match="closed"):
        job.add("late")
    with pytest.raises(JobError, match="made by open_job"):
        pool.submit("a", name="open")


def test_a_follower_goes_on_from_a_cursor_until_the_job_is_closed(pool):
    job = pool.open_job("followed")
    job.add(sentences(10))
    read = list(itertools.islice(job.results("finished"), 10))
    job.trim(read[-1].cursor)
    with Client(pool.address) as other, ThreadPoolExecutor() as threads:
        rest = threads.submit(lambda: texts(other.job("followed").results("finished", after=read[-1].cursor)))
        job.add("one more")
        job.close()
        assert rest.result() == ["one more"]
    assert texts(job.results("finished")) == ["one more"]
    with pytest.raises(JobError, match="trimmed"):
        job.result(0)


def test_a_cancelled_job_keeps_its_finished_rows_and_retry_resumes_it(pool):
    job = pool.submit(["quick", "slow"], [None, SamplingParams(ignore_eos=True, max_tokens=1000)])
    job.result(0)
    job.cancel()
    assert job.wait()["state"] == "cancelled"
    assert [output.error and output.error.code for output in job.results()] == [None, "cancelled"]
    assert texts(job.results(partial=True)) == ["quick"]
    job.retry()
    assert len(job.result(1).outputs[0].token_ids) == 1000


def test_a_retried_row_appears_again_under_a_new_cursor(pool):
    job = pool.submit(["good", "", None])
    before = list(job.results())
    assert job.retry() == 1  # the last never was a request
    [again] = job.results("finished", after=max(output.cursor for output in before))
    assert (again.index, again.error.message) == (1, "the prompt is empty")
    assert job.status()["failed"] == 2


def test_waiting_has_a_timeout_and_deleting_frees_the_name(pool):
    job = pool.submit("a", ENDLESS, name="slow")
    for wait in (job.wait, lambda timeout: job.result(0, timeout), lambda timeout: list(job.results(timeout=timeout))):
        with pytest.raises(WaitTimeoutError):
            wait(timeout=0.05)
    job.delete()
    with pytest.raises(JobError, match="deleted"):
        job.status()
    assert texts(pool.submit("b", name="slow").results()) == ["b"]


def test_a_job_expires(pool):
    pool.submit("a", name="brief", ttl=3)
    wait_until(lambda: "brief" not in [job.name for job in pool.jobs()])


def test_a_job_for_an_absent_model_waits_and_says_for_what(pool):
    status = pool.submit("a", model="absent").status()
    assert (status["state"], status["waiting_for"]) == ("waiting", "a worker with absent")


def test_a_pool_with_a_state_folder_resumes_its_jobs(tmp_path):
    prompts = sentences(200)
    with Pool("echo", state=tmp_path, engine="sim", step_ms=5, max_num_seqs=2) as pool:
        first = next(pool.submit(prompts, name="kept").results("finished"))
        assert pool.job("kept").status()["completed"] < 200
    with Pool("echo", state=tmp_path, engine="sim", step_ms=0) as pool:
        outputs = list(pool.submit(prompts, name="kept").results())
    assert texts(outputs) == prompts
    assert outputs[first.index].worker == first.worker != outputs[-1].worker
