import pytest

from promptmill import Pool, SamplingParams
from promptmill.launch.warm import keepers
from tests.support import EXACT, EXACT_FLAGS, MODEL, descendants, is_alive, read_rows, shared_memory, texts, write_rows

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

COUNTRIES = ["France", "Japan", "Peru"]
CACHE_BYTES = 2**29


def test_a_command_a_function_and_a_script_use_one_engine_and_nothing_is_left_of_it(shell):
    def run(*words):
        flags = [*EXACT_FLAGS, f"--kv-cache-memory-bytes={CACHE_BYTES}", "--temperature", 0, "--max-tokens", 8]
        done = shell.run("run", "in.jsonl", "--model", MODEL, *flags, *words)
        return [row["text"] for row in read_rows(done.stdout)], "Using the warm engines" in done.stderr

    write_rows(shell.folder / "in.jsonl", [{"country": country} for country in COUNTRIES])
    first, was_warm = run("--template", "The capital of {country} is", "--keep-warm", "10m")
    assert "Paris" in first[0] and not was_warm
    [engines] = keepers.list_engines()
    processes = descendants(engines.pid)
    files = shared_memory(processes)

    edited, was_warm = run("--template", "People in {country} speak")
    assert was_warm and edited != first
    (shell.folder / "ask.py").write_text(
        "async def ask(llm, row):\n"
        "    return {'text': (await llm.generate(f\"People in {row['country']} speak\")).text}\n"
    )
    assert run("--fn", "ask.py:ask") == (edited, True)
    with Pool(MODEL, **EXACT, kv_cache_memory_bytes=CACHE_BYTES) as pool:
        prompts = [f"The capital of {country} is" for country in COUNTRIES]
        assert texts(pool.generate(prompts, SamplingParams(temperature=0, max_tokens=8))) == first
    assert descendants(engines.pid) == processes

    assert shell.run("stop").stdout == f"Stopped {MODEL}.\n"
    assert files and not any(map(is_alive, processes)) and not any(file.exists() for file in files)
