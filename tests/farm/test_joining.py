"""Which workers a pool takes."""

import signal

import msgpack
import pytest
import zmq

from promptmill import Client, JobError
from tests.support import SIM, ready_workers, sentences, texts, wait_until


def worker_of(address, weights, *words):
    return ["worker", "--broker", address, "--engine", "sim", "--model", weights, "--served-model-name", "m", *words]


def test_a_worker_that_differs_under_the_same_name_is_refused_and_runs_nothing(shell):
    _, address = shell.start_listening("broker")
    shell.start(*worker_of(address, "base", "--max-model-len", 100))
    with Client(address) as client:
        [first] = wait_until(lambda: ready_workers(client))
        refusal = shell.run(*worker_of(address, "tuned", "--max-model-len", 200), status=1).stderr
        assert "max-model-len 200 where they have 100, and weights tuned where they have base" in refusal
        assert f"such as {first['id']}:" in refusal and "Restarting" not in refusal
        assert {output.worker for output in client.generate(sentences(20))} == {first["id"]}
        shell.start(*worker_of(address, "base", "--max-model-len", 100, "--max-num-seqs", 3))
        wait_until(lambda: len(ready_workers(client)) == 2)


@pytest.mark.slow
def test_a_job_is_finished_with_the_weights_that_began_it_even_after_every_process_has_gone(shell):
    broker, address = shell.start_listening("broker")
    first = shell.start(*worker_of(address, "base"))
    with Client(address) as client:
        job = client.open_job("stream")
        job.add("a")
        assert texts([job.result(0)]) == ["a"]
        assert first.stop(signal.SIGTERM) == 0
        job.add("b")
        broker.stop(signal.SIGKILL)
        shell.start_listening("broker", bind=address)
        assert (
            "other weights than this worker has: admin/stream"
            in shell.run(*worker_of(address, "tuned"), status=1).stderr
        )
        job.cancel()
        shell.start(*worker_of(address, "tuned"))
        assert texts(client.generate("b")) == ["b"]
        with pytest.raises(JobError, match="'stream' was begun with other weights"):
            job.retry()
        assert job.status()["state"] == "cancelled"


def test_a_worker_stops_with_the_reason_at_a_broker_of_another_release(shell):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as broker:
        broker.linger = 0
        broker.bind("tcp://127.0.0.1:*")
        worker = shell.start("worker", "--broker", broker.last_endpoint.decode(), *SIM)
        peer, _ = broker.recv_multipart()
        broker.send_multipart([peer, msgpack.packb([99, "whatever comes later"])])
        assert worker.process.wait(30) == 1
    assert "protocol version 99" in worker.stderr and "Restarting" not in worker.stderr
