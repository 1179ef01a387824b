"""A model that one GPU cannot hold is divided. The GPUs are stood in for, and the weights are sparse files."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from promptmill import Pool, PoolError
from promptmill.worker.supervision.automatic_tp import fit_to_gpus
from promptmill.worker.supervision.checkpoint import read_checkpoint
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.supervisor import Supervisor
from tests.worker.hardware import H100_MIB, L4_MIB, MI300X_MIB, Card

GIB = 2**30


def shape(layers, heads, kv_heads=8, context=131_072, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"head_dim": 128, "max_position_embeddings": context, "dtype": "bfloat16"} | more


# The GiB of weights, and the configuration.
DENSE_8B, DENSE_70B, DENSE_405B = (15, shape(32, 32)), (131, shape(80, 64)), (756, shape(126, 128))
DENSE_32B = 61, shape(64, 64, context=32_768)
WINDOWED_27B = 51, {"text_config": shape(62, 32, 16, sliding_window=1024, sliding_window_pattern=6)}
LATENT_671B = 641, shape(61, 128, 128, 163_840, kv_lora_rank=512, qk_rope_head_dim=64, quantization_config={"a": 1})


@pytest.fixture
def model(tmp_path):
    def make(gib, config):
        (folder := tmp_path / "model").mkdir()
        shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
        for name in [*shards, "consolidated.safetensors"]:
            with (folder / name).open("wb") as file:
                file.truncate(gib * GIB // 2)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards * 2))}))
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    return make


def chosen(folder, words=(), **options):
    return fit_to_gpus(Settings.of(folder, options, words)).tensor_parallel_size


@pytest.mark.parametrize(
    ("weights", "mib", "count", "options", "size"),
    [
        pytest.param(DENSE_8B, H100_MIB, 8, {}, 1, id="a small model"),
        pytest.param(DENSE_32B, H100_MIB, 8, {}, 1, id="one GPU holds a context"),
        pytest.param(DENSE_70B, H100_MIB, 8, {}, 4, id="two hold the weights but no context"),
        pytest.param(DENSE_70B, H100_MIB, 8, {"max_model_len": "4k"}, 4, id="two hold no useful cache"),
        pytest.param(DENSE_70B, H100_MIB, 2, {"max_model_len": 4096}, 2, id="two are all there is"),
        pytest.param(DENSE_70B, H100_MIB, 8, {"gpus": "0,1", "max_model_len": -1}, 2, id="among the chosen GPUs"),
        pytest.param(DENSE_8B, L4_MIB, 4, {}, 2, id="the context needs a second GPU"),
        pytest.param(DENSE_8B, L4_MIB, 4, {"max_model_len": "8K"}, 1, id="a shorter context does not"),
        pytest.param(WINDOWED_27B, H100_MIB, 8, {}, 1, id="a window takes little cache"),
        pytest.param(LATENT_671B, 143_771, 8, {}, 8, id="latent attention"),
        pytest.param((122, DENSE_32B[1] | {"dtype": "float32"}), H100_MIB, 8, {}, 1, id="float32 is halved"),
        pytest.param(DENSE_32B, H100_MIB, 8, {"dtype": "float32"}, 4, id="float32 is asked for"),
        pytest.param(DENSE_70B, None, 2, {}, 1, id="memory of unknown size"),
    ],
)
def test_the_smallest_size_that_fits_is_chosen_and_named(hardware, model, caplog, weights, mib, count, options, size):
    hardware.nvidia(*[Card(mib)] * count)
    assert chosen(model(*weights), **options) == size
    assert [line.partition(",")[0] for line in caplog.messages] == [f"Using --tp {size}"] * (size > 1)


def test_amd_gpus_are_divided_alike(hardware, model):
    hardware.amd(*[MI300X_MIB] * 8)
    assert chosen(model(*DENSE_405B)) == 8


def test_the_supervisor_plans_its_workers_by_the_chosen_size(hardware, model, tmp_path, caplog):
    hardware.nvidia(*[Card()] * 9)
    supervisor = Supervisor(Settings.of(model(*DENSE_70B), {}), "ipc://unused", tmp_path, tmp_path)
    assert [slot.gpus for slot in supervisor._slots] == [list("0123"), list("4567")]
    assert supervisor._settings.engine_spec().parallel_sizes["tensor_parallel_size"] == 4
    assert "leaves 1 of the 9 GPUs idle" in caplog.text


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ([], {"tp": 1}),
        ([], {"workers": 2}),
        ([], {"pipeline_parallel_size": 2}),
        ([], {"data_parallel_size": 2}),
        ([], {"gpu_memory_utilization": 0.99}),
        (["-q", "fp8"], {}),
        (["--cpu_offload_gb=60"], {}),
        (["--kv-cache-dtype", "fp8"], {}),
        (["--config", "engine.yaml"], {}),
    ],
)
def test_an_option_for_placement_quantization_or_memory_leaves_it_to_the_user(
    hardware, model, monkeypatch, tmp_path, words, options
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "engine.yaml").write_text("quantization: fp8")
    hardware.nvidia(*[Card()] * 8)
    assert chosen(model(*DENSE_405B), words, **options) == 1


def test_a_pool_says_before_loading_what_is_needed_and_what_would_help(hardware, model, tmp_path):
    hardware.nvidia(*[Card()] * 8)
    with pytest.raises(PoolError) as refusal:
        Pool(model(*DENSE_405B), tmp_path / "state")
    for part in ("756.0 GiB", "8 x 79.6 GiB", "at least 11 such GPUs", "quantized", "--cpu-offload-gb 35", "--tp 8."):
        assert part in refusal.value.message
    assert not list((tmp_path / "state" / "logs").glob("worker*"))


def test_layers_are_the_remedy_where_the_heads_do_not_divide(hardware, model):
    hardware.nvidia(*[Card()] * 3)
    with pytest.raises(PoolError, match="--pipeline-parallel-size 3"):
        chosen(model(180, shape(80, 64)))


def test_a_context_that_fits_nowhere_gets_a_warning_with_what_to_do(hardware, model, caplog):
    hardware.nvidia(Card(L4_MIB))
    assert chosen(model(*DENSE_8B)) == 1
    assert "131,072 tokens needs about 16.0 GiB" in caplog.text and "--max-model-len" in caplog.text


@pytest.mark.parametrize("config", ["", "[1]", "{}", '{"num_attention_heads": "many", "text_config": 3}'])
def test_a_configuration_that_says_nothing_is_left_to_the_engine(hardware, model, tmp_path, config):
    hardware.nvidia(Card(), Card())
    folder = model(*DENSE_8B)
    (tmp_path / "model" / "config.json").write_text(config)
    assert chosen(folder) == 1


def test_a_checkpoint_with_a_shard_missing_has_no_size(model, tmp_path):
    folder = model(*DENSE_8B)
    assert read_checkpoint(folder, {}).size_bytes == 15 * GIB
    (tmp_path / "model" / "model-00002-of-00002.safetensors").unlink()
    assert read_checkpoint(folder, {}) is None


class Hub(BaseHTTPRequestHandler):
    """One repository, `org/big`, whose weights can be listed but not fetched."""

    def do_GET(self):
        files = [{"rfilename": name, "size": 131 * GIB} for name in ("model.safetensors", "pytorch_model.bin")]
        answers = {"/api/models/org/big": {"id": "org/big", "siblings": files}}
        answer = (answers | {"/org/big/resolve/main/config.json": DENSE_70B[1]}).get(self.path.partition("?")[0])
        body = json.dumps(answer).encode()
        self.send_response(200 if answer else 404)
        for name, value in {"Content-Length": len(body), "ETag": '"1"', "X-Repo-Commit": "a" * 40}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_a_model_on_the_hub_is_sized_without_its_weights(shell):
    script = f"from {read_checkpoint.__module__} import *\n"
    script += "print(read_checkpoint('org/big', {}).size_bytes >> 30, read_checkpoint('org/absent', {}))"
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shell.env = {name: value for name, value in shell.env.items() if not name.startswith("HF_")}
        shell.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(shell.folder)}
        shell.env["HF_HUB_DISABLE_TELEMETRY"] = "1"
        try:
            assert shell.python("-c", script).stdout == "131 None\n"
        finally:
            server.shutdown()
