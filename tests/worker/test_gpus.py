"""Finding a machine's GPUs, and what a worker is told about them. The hardware is stood in for."""

import json
from pathlib import Path

import psutil
import pynvml
import pytest

from promptmill import UsageError
from promptmill.worker.supervision import gpus, vllm_environment
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.vllm_environment import environment
from tests.worker.hardware import H100_MIB, MI300X_MIB, Card

MIB = 2**20


def groups(**options):
    return Settings.of("m", options).gpu_groups()


def test_nvidia_cards_get_a_worker_each_and_may_have_side_workers(hardware, tmp_path):
    hardware.nvidia(Card(), Card())
    hardware.amd(512)  # the processor's own
    assert groups() == [["0"], ["1"]] and gpus.side_workers_allowed(groups()) == 2
    assert gpus.smallest_memory(["0", "GPU-1f2c"]) == H100_MIB * MIB
    env = environment(["1"], 1, tmp_path)
    assert env["CUDA_VISIBLE_DEVICES"] == "1" and "HIP_VISIBLE_DEVICES" not in env


def test_the_compute_capability_is_that_of_the_oldest_card_also_if_it_is_divided(hardware):
    assert gpus.compute_capability() is None
    hardware.nvidia(Card(), Card(None, instances=1, capability=(8, 0)), Card(capability=(12, 1)))
    assert gpus.compute_capability() == 8.0


def test_each_mig_instance_gets_a_worker_and_a_card_beside_them_is_named_by_its_uuid(hardware):
    hardware.nvidia(Card(None, instances=2), Card(), Card(instances=0))
    assert groups() == [["GPU-1f2c-77"], ["MIG-0-0"], ["MIG-0-1"]]
    assert gpus.side_workers_allowed(groups()) == 0 and gpus.smallest_memory(["MIG-0-0"]) is None


@pytest.mark.parametrize(
    "card",
    [Card(None), Card(psutil.virtual_memory().total // MIB), Card(mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)],
    ids=["unified", "unified, and reported as the RAM", "exclusive"],
)
def test_a_card_that_cannot_be_divided_has_one_worker(hardware, card):
    hardware.nvidia(card)
    assert groups() == [["0"]] and gpus.side_workers_allowed(groups()) == 0


@pytest.mark.parametrize("wrapped", [True, False], ids=["gpu_data", "a bare list"])
def test_eight_amd_gpus_get_eight_workers_that_compile(hardware, tmp_path, wrapped):
    hardware.amd(*[MI300X_MIB] * 8, wrapped=wrapped)
    assert groups() == [[str(number)] for number in range(8)]
    assert gpus.smallest_memory(["7"]) == MI300X_MIB * MIB and gpus.side_workers_allowed(groups()) == 0
    env = environment(["4", "5"], 2, tmp_path)
    assert env["HIP_VISIBLE_DEVICES"] == env["CUDA_VISIBLE_DEVICES"] == "4,5" and "TORCH_COMPILE_DISABLE" not in env


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({"HIP_VISIBLE_DEVICES": "2,3"}, ["2", "3"]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ["1"]),
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, ["1"]),
        ({"HIP_VISIBLE_DEVICES": "-1"}, []),
    ],
)
def test_amds_variables_limit_the_gpus(hardware, monkeypatch, variables, names):
    hardware.amd(*[MI300X_MIB] * 4)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert gpus.visible_gpus() == names


def test_a_gpu_that_hip_hides_cannot_be_chosen(hardware, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    with pytest.raises(UsageError, match=r"HIP_VISIBLE_DEVICES \(2,3\)"):
        groups(gpus="0")


def test_a_processors_own_gpu_is_used_only_where_there_is_no_card(hardware):
    hardware.amd(24_560, 512)
    assert groups() == [["0"]]
    hardware.amd(512)
    assert groups() == [["0"]] and gpus.smallest_memory(["0"]) is None


def test_with_both_makes_the_build_of_vllm_decides_and_amd_smi_need_not_be_on_the_path(hardware):
    hardware.nvidia(Card())
    hardware.amd(MI300X_MIB, MI300X_MIB)
    (tools := hardware.folder.parent / "rocm" / "bin").mkdir(parents=True)
    (hardware.folder / "amd-smi").rename(tools / "amd-smi")
    assert groups() == [["0"]]
    hardware.vllm("vllm 0.32.0+rocm721")
    assert groups() == [["0"], ["1"]]


@pytest.mark.parametrize("printed", ["ERROR: no driver", "null", '{"error": 1}', "[1]"])
def test_tools_that_fail_or_print_something_else_mean_no_gpu(hardware, printed):
    hardware.program("amd-smi", {"static --vram --json": printed})
    assert groups() == [[]]


@pytest.mark.parametrize(
    ("programs", "packages", "variables", "setting"),
    [
        ([], [], {}, "0"),
        (["nvcc", "ninja"], [], {}, None),
        (["nvcc"], [], {}, "0"),
        (["cuda/bin/nvcc", "ninja"], [], {"CUDA_HOME": "bin/cuda"}, None),
        (["nvcc", "ninja"], [], {"CUDA_HOME": "bin/absent"}, "0"),
        ([], ["flashinfer_jit_cache"], {}, None),
        ([], ["flashinfer_cubin"], {}, "0"),
        ([], [], {"VLLM_USE_FLASHINFER_SAMPLER": "1"}, None),
    ],
)
def test_flashinfers_sampler_is_off_where_it_is_neither_built_nor_can_be(
    hardware, monkeypatch, tmp_path, programs, packages, variables, setting
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vllm_environment, "_USUAL_NVCC", str(tmp_path / "absent"))
    for name in programs:
        hardware.program(name, {})
    for name in packages:
        (tmp_path / name).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert environment(["0"], 1, tmp_path).get("VLLM_USE_FLASHINFER_SAMPLER") == setting


def test_deep_gemm_is_off_without_nvcc(hardware, monkeypatch, tmp_path):
    monkeypatch.setattr(vllm_environment, "_USUAL_NVCC", str(hardware.folder / "usual" / "nvcc"))
    assert environment(["0"], 1, tmp_path)["VLLM_USE_DEEP_GEMM"] == "0"
    hardware.program("usual/nvcc", {})
    assert "VLLM_USE_DEEP_GEMM" not in environment(["0"], 1, tmp_path)


@pytest.mark.vllm
@pytest.mark.slow
def test_vllm_finds_the_card_of_any_mig_instance_and_only_a_cards_own_memory_is_divided(shell):
    shell.env |= environment(["MIG-0-3"], 1, shell.temporary)
    found = json.loads(shell.python(Path(__file__).with_name("nvml.py")).stdout.splitlines()[-1])
    assert found == {"capability": [9, 0], "instance": None, "card": 192 * 2**30, "unified": None, "as RAM": None}
