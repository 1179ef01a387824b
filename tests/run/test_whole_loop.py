"""The loop of edit, run and look on real vLLM, with the requests counted at each step."""

import json

import pytest

from promptmill import Pool, show
from tests.support import EXACT, MODEL, read_rows, wait_until, write_rows

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

ROWS, SAMPLE, TOKENS = 12, 4, 16


def test_each_step_pays_only_for_what_is_new(shell):
    def command(template):
        options = ["--max-tokens", TOKENS, "--param", "ignore_eos=true", "--seed", 1, "--template", template]
        return ["run", "in.jsonl", "-o", "out.jsonl", "--broker", pool.address, *options]

    def engine_has_made(requests, samples):
        """In all, by the worker's own count, which comes with its heartbeats."""
        wait_until(lambda: pool.status()["totals"]["completed"] >= requests)
        totals = pool.status()["totals"]
        return (totals["completed"], totals["output_tokens"]) == (requests, samples * TOKENS)

    def sample(template, name):
        (shell.folder / name).write_text(shell.call(*command(template), "--sample", SAMPLE, "--json").stdout)
        return {row["index"]: row["text"] for row in read_rows(shell.folder / name)}

    write_rows(shell.folder / "in.jsonl", [{"number": number} for number in range(ROWS)])
    output, edited = shell.folder / "out.jsonl", "A poem about {number}:"
    with Pool(MODEL, workers=1, kv_cache_memory_bytes=2**28, **EXACT) as pool:
        sample("A story about {number}:", "first.jsonl")
        assert engine_has_made(SAMPLE, SAMPLE)
        texts = sample(edited, "second.jsonl")
        found = json.loads(shell.call("diff", "first.jsonl", "second.jsonl", "--json").stdout)
        assert found["rows"] == found["columns"]["text"]["changed"] == SAMPLE
        assert engine_has_made(2 * SAMPLE, 2 * SAMPLE) and not output.exists()

        pool.pause_generation(mode="keep")  # so that the run is still going when it is looked at
        running = shell.start(*command(edited))
        wait_until(lambda: show(output).done == SAMPLE)
        shown = read_rows(shell.call("show", "out.jsonl", "--json").stdout)
        assert {row["index"]: row["text"] for row in shown} == texts and running.process.poll() is None
        pool.resume_generation()
        assert running.process.wait(600) == 0 and engine_has_made(SAMPLE + ROWS, SAMPLE + ROWS)

        before = [row["text"] for row in read_rows(output)]
        shell.call(*command(edited), "-n", 2, "--update")
        assert engine_has_made(SAMPLE + 2 * ROWS, SAMPLE + 2 * ROWS)
        assert [row["completions"][0]["text"] for row in read_rows(output)] == before
