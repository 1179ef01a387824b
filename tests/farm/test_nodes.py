"""How the nodes of one engine start, fail and stop together. The engine is the simulated one."""

import signal
import socket
import time
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest

from promptmill import Client, Pool, PoolError, UsageError
from promptmill.protocol import limits
from promptmill.worker.supervision.nodes import follower, link
from promptmill.worker.supervision.nodes.roster import Roster
from promptmill.worker.supervision.settings import Settings
from tests.support import SIM, descendants, is_alive, ready_workers, sentences, texts, wait_until

ROWS = sentences(8, words=100)


@pytest.fixture
def port():
    """One whose successor is free. The simulated engine does not use the port itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1] - 1


@pytest.fixture
def engine(port):
    return [*SIM, "--step-ms", 10, "--tp", 6, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]


def pool_for(port, **options):
    nodes = {"tp": 6, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
    return Pool("echo", engine="sim", step_ms=10, **nodes | options)


def ranks_of(node):
    return [each for each in descendants(node.pid) if "promptmill.worker" in each.cmdline()]


def running_job(client):
    job = client.submit(ROWS)
    wait_until(lambda: job.status()["running"])
    return job


def answers(job):
    return texts(job.result(row) for row in range(len(ROWS)))


def test_a_followers_death_restarts_every_node_and_the_rows_run_again(shell, engine, port):
    nodes = [shell.start("worker", *engine, "--nnodes", 3, "--node-rank", rank) for rank in (1, 2)]
    with pool_for(port, nnodes=3) as pool:
        [bystander], [victim] = (wait_until(lambda node=node: ranks_of(node)) for node in nodes)
        job = running_job(pool)
        victim.kill()
        assert answers(job) == ROWS
        [worker] = ready_workers(pool)
        assert (worker["losses"], worker["last_loss"]["cause"]) == (1, "on node 2, its process was killed by SIGKILL")
        assert not is_alive(bystander) and all(wait_until(lambda node=node: ranks_of(node)) for node in nodes)
    assert [node.process.wait(10) for node in nodes] == [0, 0]


def test_a_leader_that_is_killed_and_started_again_gets_fresh_ranks(shell, engine):
    leader, _ = shell.start_listening("serve", *engine)
    follower = shell.start("serve", *engine, "--node-rank", 1, "--headless")
    wait_until(lambda: "Working as node 1" in follower.stderr)
    [first] = ranks_of(follower)
    ranks_of(leader)[0].kill()
    [second] = wait_until(lambda: not is_alive(first) and ranks_of(follower))
    leader.stop(signal.SIGKILL)
    assert "a b" in shell.run("run", "--prompt", "a b", *engine).stdout
    assert follower.process.wait(10) == 0 and not is_alive(second)


def test_a_follower_that_is_told_to_stop_lets_the_rows_finish_and_another_takes_its_place(shell, engine, port):
    follower = shell.start("worker", *engine, "--node-rank", 1)
    with pool_for(port) as pool:
        job = running_job(pool)
        assert follower.stop(signal.SIGTERM) == 0
        assert answers(job) == ROWS and pool.status()["totals"]["retries"] == 0
        assert not ready_workers(pool)
        shell.start("worker", *engine, "--node-rank", 1)
        assert texts(pool.generate("a")) == ["a"]


def test_a_follower_that_falls_silent_is_given_up_and_may_come_back(shell, engine, port, monkeypatch, caplog):
    follower = shell.start("worker", *engine, "--node-rank", 1)
    with pool_for(port) as pool:
        [before] = wait_until(lambda: ranks_of(follower))
        with monkeypatch.context() as patch:
            patch.setattr(limits, "SILENCE_S", 1)
            follower.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: "on node 1, it did not answer" in caplog.text)
        follower.process.send_signal(signal.SIGCONT)
        assert texts(pool.generate("a")) == ["a"] and not is_alive(before)


def test_a_node_with_other_options_is_refused_and_so_is_the_older_of_two_with_one_rank(shell, engine):
    _, address = shell.start_listening("serve", *engine)
    refusal = shell.run("worker", *engine, "--node-rank", 1, "--tp", 2, "--max-model-len", 9, status=2).stderr
    assert "node 1 differs from node 0 in --max-model-len, --tensor-parallel-size" in refusal
    older = shell.start("worker", *engine, "--node-rank", 1)
    wait_until(lambda: ranks_of(older))
    shell.start("worker", *engine, "--node-rank", 1)
    assert older.process.wait(30) == 2 and "give each its own --node-rank" in older.stderr
    with Client(address) as client:
        assert texts(client.generate("a")) == ["a"]


@pytest.mark.slow
def test_a_load_that_fails_ends_every_nodes_command_with_the_cause(shell, engine, port):
    follower = shell.start("worker", *engine, "--node-rank", 1, "--load-ms", 10**6)
    wait_until(lambda: "waiting for the other nodes" in follower.stderr)
    with pytest.raises(PoolError, match="no progress for 2 s"):
        pool_for(port, load_ms=10**6, load_timeout=2)
    assert follower.process.wait(10) == 1 and "node 0 has given up" in follower.stderr


def test_a_node_that_never_comes_is_named(shell, engine, port):
    with pytest.raises(PoolError, match=r"node 1 of 2 did not join within 0\.2 s"):
        pool_for(port, load_timeout=0.2)
    done = shell.run("worker", *engine, "--node-rank", 1, "--load-timeout", 0.2, status=1)
    assert f"node 0 did not answer at tcp://127.0.0.1:{port + 1}" in done.stderr


def test_a_port_that_is_taken_is_an_error_that_names_the_options(port):
    with socket.create_server(("127.0.0.1", port + 1)), pytest.raises(PoolError, match=r"in use.*--master-port"):
        pool_for(port)


def test_each_node_has_its_share_of_the_gpus_and_one_worker():
    settings = Settings.of("m", {"tp": 16, "nnodes": 2, "master_addr": "first", "gpus": range(16)})
    assert (settings.gpu_groups(), settings.workers) == ([list("01234567")], 1)


def test_a_name_that_leads_to_loopback_only_on_its_own_machine_is_told_from_loopback_itself():
    assert link.is_local_alias("node7", "127.0.1.1")
    assert not any(link.is_local_alias(*pair) for pair in [("localhost", "::1"), ("127.0.0.1",) * 2, ("a", "10.0.0.1")])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nnodes": 0}, "nnodes: give a whole number"),
        ({"nnodes": 4}, "4 does not divide 6"),
        ({"node_rank": 2}, "below --nnodes"),
        ({"node_rank": 1}, "the other nodes run `promptmill worker`"),
        ({"master_addr": None}, "give --master-addr"),
        ({"master_port": 65535}, "master_port"),
        ({"workers": 2}, "make one worker"),
        ({"launcher": "ray"}, "cannot span nodes"),
        ({"gpus": [0, 1]}, "needs 3 GPUs"),
    ],
)
def test_a_wrong_setting_is_named(port, options, cause):
    with pytest.raises(UsageError, match=cause):
        pool_for(port, **options)


def test_headless_is_not_ignored_on_the_first_node(shell):
    assert "--node-rank above 0" in shell.run("serve", *SIM, "--headless", status=2).stderr


def test_a_follower_starts_with_the_cache_and_the_speed_ups_that_the_leader_chose(port, tmp_path):
    settings = Settings("echo", "sim", tensor_parallel_size=2, nnodes=2, master_addr="127.0.0.1", master_port=port)
    roster, node = Roster(settings), follower.Follower(replace(settings, node_rank=1), tmp_path, tmp_path)

    def exchange():
        node.poll()
        roster.exchange(time.monotonic(), is_ready=False)

    with mock.patch.object(follower, "Child", wraps=follower.Child) as child, ExitStack() as stack:
        stack.callback(roster.close)
        stack.callback(node.kill)
        wait_until(lambda: exchange() or not roster.absent)
        roster.begin(has_speedups=False, cache_blocks=90)
        wait_until(lambda: exchange() or child.called)
    spec = child.call_args.args[1]["follow"]
    assert (spec["has_speedups"], spec["placement"]["cache_blocks"]) == (False, 90)
