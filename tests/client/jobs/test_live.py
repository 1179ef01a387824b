import asyncio
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import zmq

from promptmill import (
    AsyncClient,
    Client,
    JobError,
    Pool,
    PoolError,
    SamplingParams,
    UsageError,
    WaitTimeoutError,
)
from promptmill.client.jobs import live
from promptmill.client.transport import live_job_state
from promptmill.protocol import codec, limits
from promptmill.protocol.bodies import error_output
from promptmill.protocol.messages import Outputs
from tests.support import ready_workers, sentences, texts, wait_until

ENDLESS = SamplingParams(ignore_eos=True)


def relayed(client):
    return client.status()["broker"]["relayed_outputs"]


def is_idle(client):
    status = client.status()
    return not status["jobs"] and not any(worker["requests"] for worker in status["workers"])


def test_outputs_are_in_input_order_when_they_finish_in_reverse(pool):
    prompts = [" ".join(["word"] * length) for length in (300, 200, 100, 1)]
    assert [index for index, _ in pool.as_completed(prompts)] == [3, 2, 1, 0]
    outputs = pool.generate(prompts)
    assert texts(outputs) == [output.prompt for output in outputs] == prompts
    assert [output.request_id for output in outputs] == ["0", "1", "2", "3"]


def test_no_prompts_and_one_prompt_return(pool):
    assert pool.generate([]) == pool.chat([]) == list(pool.as_completed(iter([]))) == []
    assert texts(pool.generate("just one")) == ["just one"]


def test_chat_takes_one_conversation_or_many(pool):
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello there"}]
    assert texts(pool.chat(talk)) == ["hello there"]
    assert texts(pool.chat(conversations=talk)) == texts(pool.chat(messages=talk)) == ["hello there"]
    with pytest.raises(UsageError, match="only one"):
        pool.chat(talk, messages=talk)
    assert texts(pool.chat([talk, talk[:1]])) == ["hello there", "Be brief."]


def test_outputs_bypass_the_broker_unless_the_client_does_not_listen(pool):
    prompts, before = sentences(100), relayed(pool)
    assert texts(pool.generate(prompts)) == prompts
    assert relayed(pool) == before
    with Client(pool.address, listen=None) as client:
        assert texts(client.generate(prompts)) == prompts
    assert relayed(pool) == before + 100


def test_a_client_that_workers_cannot_reach_is_served_through_the_broker(pool):
    with Client(pool.address) as client:
        client._background.call(lambda: client._core.connection._inbox.open("auto", pool.address))
        os.unlink(client._core.connection._pending.address.removeprefix("ipc://"))  # noqa: PTH108
        before = relayed(pool)
        assert texts(client.generate(sentences(10))) == sentences(10)
        assert relayed(pool) == before + 10


def test_an_output_without_the_jobs_token_is_ignored(pool):
    with ThreadPoolExecutor() as threads, zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        call = threads.submit(pool.generate, "a b", SamplingParams(ignore_eos=True, max_tokens=2000))
        [job] = wait_until(lambda: [job for job in pool.status()["jobs"] if job["running"]])
        stranger.connect(pool._core.connection._pending.address)
        stranger.send(b"not a message")
        stranger.send(codec.encode(Outputs(job["id"], [error_output(0, "forged", "no")], "a guess")))
        assert len(call.result()[0].outputs[0].token_ids) == 2000


def test_prompts_that_share_a_document_compute_it_about_once():
    prompts = [f"{document} question {n}" for n in range(6) for document in sentences(60, words=400)]
    with Pool("echo", engine="sim", workers=2, step_ms=1, kv_tokens=4000) as pool:
        outputs = pool.generate(prompts, {"max_tokens": 2})
    assert sum(output.num_cached_tokens == 0 for output in outputs) <= 66
    assert len({output.worker for output in outputs}) == 2


def test_an_endless_source_is_read_only_as_far_as_there_is_room(pool, monkeypatch):
    monkeypatch.setattr(live, "AHEAD_ROWS", 100)
    monkeypatch.setattr(live_job_state, "UNREAD_ROWS", 100)
    numbers = itertools.count()
    outputs = pool.as_completed(f"row {n}" for n in numbers)
    index, first = next(outputs)
    assert first.outputs[0].text == f"row {index}"
    wait_until(lambda: [job["limited_by"] for job in pool.status()["jobs"]] == ["reader"])
    assert texts(pool.generate("others go on")) == ["others go on"]
    assert pool.status()["jobs"][0]["total"] < 20_000
    outputs.close()
    wait_until(lambda: is_idle(pool))


def test_a_source_may_wait_for_earlier_outputs(pool):
    answered = threading.Semaphore()

    def source():
        for n in range(5):
            answered.acquire()
            yield f"turn {n}"

    seen = []
    for _, output in pool.as_completed(source()):
        seen.append(output.outputs[0].text)
        answered.release()
    assert seen == [f"turn {n}" for n in range(5)]


def test_an_error_in_the_source_reaches_the_caller(pool):
    with pytest.raises(ZeroDivisionError):
        pool.generate(str(1 / n) for n in (1, 0))
    with pytest.raises(UsageError, match="SystemExit"):
        pool.generate(sys.exit(reason) for reason in ["bad input"])


def test_an_async_client_refuses_a_second_loop(pool):
    client = AsyncClient(pool.address)
    with asyncio.Runner() as first:
        first.run(client.status())
        with pytest.raises(UsageError, match="event loop"):
            asyncio.run(client.status())
        first.run(client.close())


def test_ctrl_c_cancels_a_call_and_the_next_gets_only_its_own(pool):
    def interrupt():
        wait_until(lambda: any(job["running"] for job in pool.status()["jobs"]))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(interrupt)
        pool.generate(sentences(20), ENDLESS)
    assert texts(pool.generate(["new one", "new two"])) == ["new one", "new two"]
    wait_until(lambda: is_idle(pool))


def test_a_timeout_cancels_the_call(pool):
    with pytest.raises(WaitTimeoutError, match="2 requests"):
        pool.generate(["a", "b"], ENDLESS, timeout=0.1)
    wait_until(lambda: is_idle(pool))


def test_eight_threads_share_a_client(pool):
    batches = [[f"thread {t} row {n}" for n in range(200)] for t in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda prompts: texts(pool.generate(prompts)), batches)) == batches


def test_both_clients_work_inside_a_running_loop(pool):
    async def notebook():
        async with AsyncClient(pool.address) as client:
            pairs = [pair async for pair in client.as_completed(sentences(50))]
        return {index: output.outputs[0].text for index, output in pairs}, texts(pool.generate("in a cell"))

    assert asyncio.run(notebook()) == (dict(enumerate(sentences(50))), ["in a cell"])


def test_a_request_past_the_size_limit_fails_alone(pool):
    huge, small = pool.generate(["x" * limits.REQUEST_BYTES, "small"])
    assert (huge.error.code, small.error) == ("too_large", None)


@pytest.mark.parametrize(
    ("arguments", "options", "name"),
    [
        ((5,), {}, "prompts"),
        ((["a", "b"], [{}]), {}, "sampling_params"),
        (("a", {"max_tokens": "ten"}), {}, "max_tokens"),
        (("a", "hot"), {}, "sampling_params"),
        (("a",), {"priorty": 1}, "priorty"),
        (("a",), {"priority": "high"}, "priority"),
        (("a",), {"timeout": -1}, "timeout"),
    ],
)
def test_a_wrong_argument_is_named(pool, arguments, options, name):
    with pytest.raises(UsageError, match=name):
        pool.generate(*arguments, **options)


def test_a_call_for_another_model_lists_the_pools(pool):
    with pytest.raises(JobError, match="it has: echo"):
        pool.generate("a", model="other")


def test_an_absent_broker_is_an_error(tmp_path):
    with Client(f"ipc://{tmp_path}/none", connect_timeout=0.2) as client, pytest.raises(PoolError, match="no broker"):
        client.generate("a")


def test_closing_a_pool_ends_the_calls_that_wait_on_it():
    with ThreadPoolExecutor() as threads:
        with Pool("echo", engine="sim") as pool:
            call = threads.submit(pool.generate, "a", ENDLESS)
            wait_until(lambda: ready_workers(pool)[0]["requests"])
        with pytest.raises(PoolError, match="closed"):
            call.result()
    with pytest.raises(PoolError, match="closed"):
        pool.generate("a")


def test_numpys_numbers_are_taken_and_common_slips_are_explained(pool):
    assert texts(pool.generate("a b c", SamplingParams(max_tokens=numpy.int64(2)))) == ["a b"]
    with pytest.raises(UsageError, match="Did you mean max_tokens"):
        SamplingParams(max_token=2)
    [output] = pool.generate([[{"role": "user", "content": "a"}]])
    assert '{"messages"' in output.error.message


def test_lazy_arguments_that_call_the_client_never_hang_it(pool):
    prompts = ["a b c", "d e"]
    params = (SamplingParams(max_tokens=len(pool.tokenize(prompt)) - 1) for prompt in prompts)
    assert texts(pool.generate(prompts, params, timeout=30)) == ["a b", "d"]
    assert texts(pool.generate(prompts, lora_request=(pool.status() and None for _ in prompts))) == prompts
    with pytest.raises(UsageError, match="give it as a list"):
        pool.submit(prompts, lora_request=(pool.status() and None for _ in prompts))


def test_arguments_of_the_wrong_type_raise_our_own_error(pool):
    for call in (lambda: pool.score("q", None), lambda: pool.generate("a", tokenization_kwargs=5)):
        with pytest.raises(UsageError):
            call()


def test_a_client_may_wait_for_its_broker_without_a_limit(pool):
    with Client(pool.address, connect_timeout=None) as client:
        assert texts(client.generate("a")) == ["a"]
        assert client.model_info()["name"] == "echo"


def test_a_forked_child_gets_its_error_even_if_another_thread_was_in_a_call(pool):
    def child():
        with pytest.raises(PoolError, match="make a new Client"):
            pool.status()

    process = multiprocessing.get_context("fork").Process(target=child)
    with pool._background._lock:
        process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
