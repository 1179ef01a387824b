"""Sessions, streams, the async client and the next-token loop."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from promptmill import (
    AsyncClient,
    Client,
    JobError,
    Pool,
    PoolError,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    UsageError,
)
from promptmill.next_token import setup_model
from tests.support import SIM, ready_workers, sentences, texts, wait_until

ENDLESS = SamplingParams(ignore_eos=True)


def test_a_session_is_fed_by_one_thread_and_read_by_another(pool):
    with pool.session() as session, ThreadPoolExecutor() as threads:
        assert session.get(timeout=0.01) == []
        added = threads.submit(lambda: [session.add(prompt)[0] for prompt in sentences(200)])
        outputs = []
        while len(outputs) < 200:
            outputs += session.get()
        assert (added.result(), session.unfinished) == (list(range(200)), 0)
        waiting = threads.submit(session.get)
        session.close()
        assert not waiting.result()
    assert texts(sorted(outputs, key=lambda output: output.index)) == sentences(200)


def test_requests_are_aborted_wherever_they_are():
    with Pool("echo", engine="sim", step_ms=1, max_num_seqs=2) as pool, pool.session() as session:
        indices = session.add(["a"] * 6000, ENDLESS)  # some run, some wait at the broker, and some are unsent
        wait_until(lambda: pool.status()["jobs"][0]["unfinished_tokens"])
        with pytest.raises(UsageError, match="indices"):
            session.abort([6000])
        session.abort(indices)
        outputs = []
        while session.unfinished:
            outputs += session.get()
    assert sorted(output.index for output in outputs) == indices
    assert {output.outputs[0].finish_reason for output in outputs} == {"abort"}
    assert sum(bool(output.outputs[0].token_ids) for output in outputs) == 2


@pytest.mark.parametrize("listen", ["auto", None])
def test_a_slow_reader_of_a_stream_gets_the_unread_parts_merged(pool, listen):
    with Client(pool.address, listen=listen) as client:
        parts = client.stream(prompt := sentences(1, words=2000)[0])
        first = next(parts)
        wait_until(lambda: [job["completed"] for job in client.status()["jobs"]] == [1])
        [rest] = parts
    assert first.outputs[0].text + rest.outputs[0].text == prompt


def test_leaving_a_stream_cancels_it(pool):
    for _ in pool.stream("a", ENDLESS):
        break
    wait_until(lambda: not pool.status()["jobs"])


def test_a_stream_that_loses_its_worker_says_so():
    with Pool("echo", engine="sim", workers=2, step_ms=1) as pool:
        parts = pool.stream("a b c", ENDLESS)
        first = next(parts)
        os.kill(next(w["pid"] for w in ready_workers(pool) if w["id"] == first.worker), signal.SIGKILL)
        with pytest.raises(RequestError) as lost:
            list(parts)
    assert lost.value.code == "worker_lost"


def run(pool, work):
    async def main():
        async with AsyncClient(pool.address) as client:
            return await work(client)

    return asyncio.run(main())


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_the_output_kind_says_what_each_output_holds(pool, kind):
    prompt = sentences(1, words=1500)[0]

    async def work(client):
        return [out async for out in client.generate(prompt, SamplingParams(output_kind=kind), "mine")]

    outputs = run(pool, work)
    assert {output.request_id for output in outputs} == {"mine"}
    assert (len(outputs) == 1) == (kind.name == "FINAL_ONLY")
    if kind.name == "DELTA":
        assert "".join(texts(outputs)) == prompt
    else:
        assert texts(outputs)[-1] == prompt and all(prompt.startswith(text) for text in texts(outputs))
        assert len(set(texts(outputs))) == len(outputs)


def test_two_clients_may_use_the_same_request_id(pool):
    async def work(client):
        async with AsyncClient(pool.address) as other:
            ours, theirs = client.generate("a", ENDLESS, "1"), other.generate("b " * 200, None, "1")
            await anext(ours), await anext(theirs)
            await client.abort("1")
            return [[out async for out in outputs][-1].outputs[0] for outputs in (ours, theirs)]

    ours, theirs = run(pool, work)
    assert (ours.finish_reason, set(ours.text.split())) == ("abort", {"a"})
    assert (theirs.finish_reason, theirs.text.split()) == ("stop", ["b"] * 200)


def test_a_request_goes_to_its_rank_and_fails_if_that_is_gone(pool):
    async def work(client):
        async def worker_of(rank):
            return [out async for out in client.generate("a", None, "r", data_parallel_rank=rank)][-1].worker

        with pytest.raises(JobError, match="no worker has rank 7"):
            await worker_of(7)
        return [await worker_of(rank) for rank in (1, 0, 1, 1)]

    by_rank = {worker["rank"]: worker["id"] for worker in ready_workers(pool)}
    assert run(pool, work) == [by_rank[rank] for rank in (1, 0, 1, 1)]


def test_the_state_properties_tell_of_an_absent_broker(tmp_path):
    async def main():
        async with AsyncClient(f"ipc://{tmp_path}/none", connect_timeout=0.1) as client:
            assert client.is_running and not client.errored
            with pytest.raises(PoolError):
                await client.check_health()
            assert client.errored and client.is_stopped and not client.is_running
            assert client.dead_error.code == "no_broker"

    asyncio.run(main())


def test_successive_tokens_and_turns_land_on_the_worker_that_has_their_prefix(pool):
    for opening in sentences(4, words=100):
        talk, outputs = [{"role": "user", "content": opening}], []
        for turn in range(5):
            outputs += pool.chat(talk, {"max_tokens": 5})
            talk += [{"role": "assistant", "content": "so"}, {"role": "user", "content": f"turn {turn} " * 10}]
        assert len({output.worker for output in outputs}) == 1
        assert all(output.num_cached_tokens >= 96 for output in outputs[1:])
    outputs = [pool.generate({"prompt_token_ids": list(range(n))}, {"max_tokens": 1})[0] for n in range(20, 80)]
    assert len({output.worker for output in outputs}) == 1


def test_the_next_token_backend_raises_the_errors_that_its_caller_expects(pool, monkeypatch):
    monkeypatch.setenv("PROMPTMILL_BROKER", pool.address)
    infer_next_token = setup_model("/some/checkpoint")
    assert infer_next_token([7, 8, 9], new_request=True) == 7
    with pytest.raises(ValueError, match="tokens"):
        infer_next_token([])
    with pytest.raises(RuntimeError, match="vocabulary"):
        infer_next_token([9_999_999])


def test_one_pool_serves_several_models(shell):
    _, address = shell.start_listening("broker")
    for model in ("small", "large"):
        shell.start("worker", "--broker", address, *SIM, "--model", model)
    with Client(address) as client:
        models = wait_until(lambda: len(ready := ready_workers(client)) == 2 and {w["id"]: w["model"] for w in ready})
        with pytest.raises(JobError, match="several models"):
            client.generate("a")
        client.pause_generation(model="small")
        assert {models[output.worker] for output in client.generate(sentences(20), model="large")} == {"large"}
        assert (client.is_paused(model="small"), client.is_paused(model="large")) == (True, False)
