"""`promptmill run` on real vLLM: tensor parallelism, deaths, and starts that fail."""

import psutil
import pytest

from promptmill import Pool, SamplingParams
from tests.support import (
    EXACT,
    EXACT_FLAGS,
    MODEL,
    descendants,
    kill_ours_and_see_the_engines_end,
    read_rows,
    stop_and_see_nothing_left,
    wait_until,
    write_rows,
)
from tests.worker.engines.reference import with_llm

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def named(processes, title):
    return [process for process in processes if title in " ".join(process.cmdline())]


@pytest.mark.slow
def test_tensor_parallel_workers_give_the_same_tokens_and_die_with_their_parent(shell):
    prompts = ["The capital of France is", "One, two, three,"]

    def work(llm):
        import vllm

        return [out.outputs[0].text for out in llm.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=12))]

    expected = with_llm("distilbert/distilgpt2", EXACT, work)
    server, address = shell.start_listening("serve", "--model", "distilbert/distilgpt2", "--tp", "2", *EXACT_FLAGS)
    wait_until(lambda: "Serving" in server.stderr or server.process.poll() is not None, 300)
    given = [f"--prompt={prompt}" for prompt in prompts]
    done = shell.run("run", *given, "--broker", address, "--temperature", 0, "--max-tokens", 12)
    assert [row["text"] for row in read_rows(done.stdout)] == expected

    tree = descendants(server.pid)
    assert len(named(tree, "Worker_TP")) == 2
    kill_ours_and_see_the_engines_end(server)


@pytest.mark.slow
def test_no_row_is_lost_when_the_core_is_killed():
    prompts = [f"Fact number {n}:" for n in range(24)]
    params = [SamplingParams(temperature=0, max_tokens=2 + n, ignore_eos=True) for n in range(24)]
    with Pool(MODEL, **EXACT) as pool:
        expected = [output.outputs[0].token_ids for output in pool.generate(prompts, params)]
        [before] = pool.status()["workers"]
        job = pool.submit(prompts, params)
        next(job.results("finished"))
        [core] = named(descendants(before["pid"]), "EngineCore")
        core.kill()
        assert job.status()["completed"] < 24
        assert [output.outputs[0].token_ids for output in job.results()] == expected
        assert not psutil.pid_exists(before["pid"])


@pytest.mark.slow
def test_a_killed_run_leaves_no_process_and_the_same_command_finishes_it(shell):
    write_rows(shell.folder / "in.jsonl", [{"prompt": f"Fact number {n}:", "max_tokens": 8} for n in range(40)])
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--model", MODEL, *EXACT_FLAGS, "--max-num-seqs", 4]
    command += ["--param", "ignore_eos=true", "--progress-interval", 0.1]
    first = shell.start(*command)
    wait_until(lambda: first.completed() >= 8, 300)
    tree = descendants(first.pid)
    assert named(tree, "EngineCore")
    stop_and_see_nothing_left(first, tree)
    assert "--chat" in first.stderr

    second = shell.run(*command)
    progress = read_rows("\n".join(line for line in second.stderr.splitlines() if line.startswith("{")))
    # The finished rows count again once the input has been read, which is before any token is generated.
    before_any_token = [line["completed"] for line in progress if not line["generated_response_tokens"]]
    assert first.completed() <= max(before_any_token) < 40
    assert [(row["index"], row["output_tokens"]) for row in read_rows(shell.folder / "out.jsonl")] == [
        (n, 8) for n in range(40)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--model", "./no-such-model"], 1, "no-such-model"),
        (["--model", MODEL, "--dtpye", "float32"], 2, "Did you mean --dtype"),
        (["--model", MODEL, "--lora-modules", "a=b"], 2, "control add-lora"),
        (["--model", MODEL, "--dtype", "float33"], 2, "float33"),
        (["--model", MODEL, "--max-model-len", "99999"], 1, "the model's context: give at most 8192"),
        (["--model", MODEL, "--enforce-eager", "--kv-cache-memory-bytes", "9000000", "--workers", "2"], 1, "KV cache"),
    ],
)
def test_a_start_that_fails_gives_its_cause_once(shell, words, status, cause):
    done = shell.run("run", "--prompt", "hi", *words, status=status)
    assert len([line for line in done.stderr.splitlines() if cause in line]) == 1
    assert "Restarting" not in done.stderr
