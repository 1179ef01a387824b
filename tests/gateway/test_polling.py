import queue
import threading

from promptmill import Client
from promptmill.broker import server
from promptmill.broker.jobs.stored import StoredJobs
from tests.gateway.rig import ANY_PORT, Api, line
from tests.support import SIM, wait_until


def test_nothing_that_polls_the_pool_has_the_broker_describe_a_job_that_is_over(shell, monkeypatch):
    stop, addresses = threading.Event(), queue.Queue()
    arguments = "tcp://127.0.0.1:*", shell.folder / "state", stop, addresses.put, None, None
    broker = threading.Thread(target=server.serve, args=arguments)
    broker.start()
    shell.callback(broker.join)
    shell.callback(stop.set)
    address = addresses.get(timeout=30)
    client = shell.enter_context(Client(address))
    client.submit([], name="over").wait()

    described, describe = [], StoredJobs.describe
    monkeypatch.setattr(StoredJobs, "describe", lambda jobs, job: described.append(job.name) or describe(jobs, job))
    shell.start("worker", "--broker", address, *SIM)
    api = Api(shell, shell.start("gateway", "--broker", address, "--http", ANY_PORT)).wait_for_a_worker()
    api.ended(api.submit([line("a")]))
    wait_until(lambda: api.metric("output_tokens_per_second"))  # so the monitor has looked
    assert api.metric("jobs", state="finished") == 2
    assert api.openai.models.list().data
    client.scale(1)
    assert described and "over" not in described
    assert "over" in [job["name"] for job in client.status()["jobs"]]
