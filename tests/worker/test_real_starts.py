"""Real vLLM starts from a stand-in for the Hub: what its user sees meanwhile, and when it fails."""

import json
import re
from pathlib import Path

import pytest
from safetensors import safe_open

from promptmill import Client
from promptmill.worker.engines.vllm.startup.load_phases import phase_begun_by
from tests.support import EXACT_FLAGS, ready_workers, wait_until
from tests.worker.engines import tiny_models
from tests.worker.hub import MEMBER, STRANGER, Hub

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(400)]

ENGINE = [*EXACT_FLAGS, "--kv-cache-memory-bytes", 2**26]


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """It has no chat template, and its weights have an index, as those of a large model do."""
    folder = Path(tiny_models.llama(tmp_path_factory.mktemp("model")))
    (folder / "chat_template.jinja").unlink()
    weights = folder / "model.safetensors"
    index = {
        "metadata": {"total_size": weights.stat().st_size},
        "weight_map": dict.fromkeys(safe_open(weights, "np").keys(), weights.name),
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture
def hub(base_model, shell):
    with Hub(base_model).running(shell) as hub:
        yield hub


def test_a_start_shows_its_download_and_its_phases_and_a_chat_then_says_what_the_model_lacks(shell, hub):
    hub.flows.clear()
    shell.env["HF_TOKEN"] = MEMBER
    serve, address = shell.start_listening("serve", "--model", "lab/gated", *ENGINE)
    wait_until(lambda: re.search(r"downloading, 1\d MB of 26 MB", serve.stderr) or serve.process.poll(), 240)
    with Client(address) as client:
        job = client.submit("a")
        [worker] = client.status()["workers"]
        assert worker["loading"]["phase"] == "downloading"
        assert 10 * 2**20 <= worker["loading"]["downloaded_bytes"] < worker["loading"]["total_bytes"]
        shown = shell.run("status", "--broker", address).stdout
        assert "loading (downloading, 1" in shown and "waiting for a worker with any model (downloading, 1" in shown
        job.cancel()
        hub.flows.set()
        assert wait_until(lambda: ready_workers(client), 120)[0]["loading"] is None
        outputs = client.chat([[{"role": "user", "content": "hi"}]] * 3)
    assert all("the model has no chat template: take its" in output.error.message for output in outputs)
    wait_until(lambda: "no chat template" in serve.stderr)
    assert serve.stderr.count("no chat template") == 1
    # So small a model passes through the later phases between two looks.
    lines = (shell.folder / "promptmill.state" / "logs" / "worker-0.log").read_text().splitlines()
    assert list(dict.fromkeys(filter(None, map(phase_begun_by, lines)))) == ["loading weights", "warming up"]


def test_a_download_that_stops_is_ended_with_the_name_of_the_log(shell, hub):
    hub.flows.clear()
    done = shell.run("run", "--prompt", "hi", "--model", "lab/open", *ENGINE, "--load-timeout", 25, status=1)
    assert re.search(r"no progress for 25 s \(downloading, 1\d MB of 26 MB\)", done.stderr), done.stderr
    assert "Initializing" in Path(re.search(r"Its log is (.*)", done.stderr)[1]).read_text()


@pytest.mark.parametrize(
    ("model", "token", "sentence"),
    [
        ("lab/gated", "", "lab/gated is gated, and there is no Hugging Face token: ask for access at {}/lab/gated,"),
        ("lab/gated", "hf_revoked", "does not accept your token for lab/gated: make a new one"),
        ("lab/gated-weights", STRANGER, "your token has no access to it: ask for access at {}/lab/gated-weights "),
        ("lab/private", "", "nor a public model on the Hugging Face Hub: if it is private, set HF_TOKEN"),
        ("lab/typo", STRANGER, "nor a model that your token can see on the Hugging Face Hub: check the name"),
    ],
    ids=["no token", "bad token", "no access", "private", "typo"],
)
def test_a_refusal_by_the_hub_gets_one_sentence(shell, hub, model, token, sentence):
    shell.env["HF_TOKEN"] = token
    *_, cause, log = shell.run("run", "--prompt", "hi", "--model", model, *ENGINE, status=1).stderr.splitlines()
    assert sentence.format(hub.url) in cause and log.startswith("Its log is")


def test_a_context_that_does_not_fit_gets_one_sentence_with_a_length_that_would(shell, base_model):
    words = ["--model", base_model, *EXACT_FLAGS, "--kv-cache-memory-bytes", 2**19]
    said = shell.run("run", "--prompt", "hi", *words, status=1).stderr
    assert "Starting again without promptmill's speed-ups" in said  # They take some memory too.
    cause = said.splitlines()[-2]
    assert re.search(r"a context of 1,024 tokens needs .*: give --max-model-len [1-5]\d\d or less", cause)
