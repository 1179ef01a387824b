"""Tenants, and the comparison of workers, on real vLLM."""

import pytest
from huggingface_hub import snapshot_download

from promptmill import Client, SamplingParams
from promptmill.launch.key_folder import KeyFolder
from promptmill.protocol import keys
from tests.gateway.rig import Api, ask, serve
from tests.support import EXACT_FLAGS, MODEL, ready_workers, wait_until
from tests.worker.engines.models import perturbed_model

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

TEXT = "word " * 300


def test_tenants_share_no_cache_and_only_the_same_weights_may_join(shell):
    folder = KeyFolder(shell.folder / "keys")
    folder.create()
    folder.add("bob", "client", "shop")
    pool = serve(shell, *EXACT_FLAGS, "--key", folder.file("broker"), model=["--model", MODEL]).wait_for_a_worker(400)

    def cached(name):
        with Client(pool.broker, key=folder.file(name)) as client:
            [output] = client.generate(TEXT, SamplingParams(max_tokens=1))
        api = Api(shell, pool.running, keys.read(folder.file(name), "client").token)
        reply = api.openai.chat.completions.create(**ask(TEXT, model=MODEL, max_tokens=1))
        return output.num_cached_tokens, reply.usage.prompt_tokens_details.cached_tokens

    first, again, other = map(cached, ("client", "client", "bob"))
    assert first == other == (0, 0) and min(again) >= 256

    worker = ["worker", "--broker", pool.broker, "--key", folder.file("worker"), "--served-model-name", MODEL]
    tuned = perturbed_model(shell.folder / "tuned")
    refusal = shell.run(*worker, *EXACT_FLAGS, "--model", tuned, "--max-model-len", 512, status=1).stderr
    assert "it has max-model-len 512 where they have 1024, and weights " in refusal

    copy = shell.start(*worker, *EXACT_FLAGS, "--model", snapshot_download(MODEL, allow_patterns="config.json"))
    with Client(pool.broker, key=folder.file("client")) as client:
        wait_until(lambda: len(ready_workers(client)) == 2 or copy.process.poll() is not None, 400)
    assert copy.process.poll() is None, copy.stderr
