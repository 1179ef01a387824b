"""One real engine on two machines, each with a network and shared memory of its own."""

import signal

import pytest

from promptmill import Client, Pool, SamplingParams
from tests.farm.network import Network
from tests.support import EXACT, EXACT_FLAGS, MODEL, descendants, ready_workers, sentences, wait_until
from tests.worker.engines import tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(600)]

CACHE_BYTES = 2**26
OWN_MEMORY = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"]
PROMPTS, GREEDY = sentences(12), SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)


def tokens(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


@pytest.mark.parametrize(
    "sizes",
    [
        ["--tp", 2],
        # vLLM cannot send tokens to experts on a CPU. A dense model that claims to have some runs the same cores.
        ["--data-parallel-size", 2, "--enable-expert-parallel", "--hf-overrides", '{"num_local_experts": 2}'],
    ],
    ids=["tensor parallel", "data parallel"],
)
def test_two_nodes_answer_as_one_does_also_when_the_followers_rank_is_killed(shell, sizes):
    model = tiny_models.llama(shell.folder / "model")
    with Pool(model, kv_cache_memory_bytes=CACHE_BYTES, **EXACT) as pool:
        expected = tokens(pool.generate(PROMPTS, GREEDY))

    del shell.env["VLLM_HOST_IP"]
    network = shell.enter_context(Network())
    first, second = network.add_host(), network.add_host()
    engine = ["--model", model, *EXACT_FLAGS, "--kv-cache-memory-bytes", CACHE_BYTES, "--max-num-seqs", 4]
    engine += [*sizes, "--nnodes", 2, "--master-addr", first.address, "--load-timeout", 120]
    with second.entered():
        follower = shell.start("worker", *engine, "--node-rank", 1, "--log-dir", "second", prefix=OWN_MEMORY)
    with first.entered():
        leader, address = shell.start_listening("serve", *engine, bind=f"ipc://{shell.temporary}/broker")

    with Client(address, connect_timeout=15) as client:

        def ready_worker():
            assert leader.process.poll() is None, leader.stderr
            return ready_workers(client)

        [before] = wait_until(ready_worker, 240)
        job = client.submit(PROMPTS, GREEDY)
        wait_until(lambda: job.status()["unfinished_tokens"], 60)
        [rank] = [each for each in descendants(follower.pid) if each.name().startswith("VLLM::Worker")]
        rank.kill()
        assert job.status()["completed"] < len(PROMPTS)
        assert tokens(job.result(row) for row in range(len(PROMPTS))) == expected
        [after] = ready_worker()
        assert (after["id"], after["losses"]) == (before["id"], 1) and after["pid"] != before["pid"]
    assert leader.stderr.count("Restarting worker") == 1
    assert leader.stop(signal.SIGTERM) == 0
    assert follower.process.wait(30) == 0


def test_the_nodes_share_a_seed_and_vllm_learns_of_them_only_from_the_supervisor(shell):
    program = f"""
from promptmill.errors import UsageError
from promptmill.worker.engines import EngineOptions, EngineSpec, Nodes
from promptmill.worker.engines.vllm.options import Options
print([Options(EngineSpec("vllm", "{MODEL}", nodes=Nodes(2, rank, "first", 1, seed=7))).engine.seed for rank in (0, 1)])
try:
    Options(EngineSpec("vllm", "{MODEL}", EngineOptions(("-n", "2"))))
except UsageError as error:
    print(error)
"""
    printed = shell.python("-c", program).stdout
    assert "[7, 7]" in printed and "give --nnodes" in printed
