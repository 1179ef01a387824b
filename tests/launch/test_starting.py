"""A pool starts from wherever people start it, and divides the GPUs as they expect."""

import sys

import psutil
import pytest

from promptmill import Pool, UsageError
from promptmill.worker.supervision.settings import Settings
from tests.support import ready_workers

USE_A_POOL = """
def use():
    from promptmill import Pool
    pool = Pool("echo", engine="sim")
    print(pool.generate("it works")[0].outputs[0].text, flush=True)
    return pool
"""


def test_a_script_needs_no_main_guard_and_no_close(shell):
    (shell.folder / "worker.py").write_text(USE_A_POOL + "use()")
    assert shell.python("worker.py").stdout == "it works\n"
    assert not list(shell.temporary.iterdir())


def test_a_daemonic_process_may_start_a_pool(shell):
    start = "import multiprocessing as m; p = m.Process(target=lambda: use().close(), daemon=True); p.start(); p.join()"
    assert shell.python("-c", USE_A_POOL + start).stdout == "it works\n"


def test_a_long_temporary_folder_is_no_obstacle(shell):
    shell.env["TMPDIR"] = str(shell.folder / ("t" * 120))
    (shell.folder / ("t" * 120)).mkdir()
    assert shell.python("-c", USE_A_POOL + "use().close()").stdout == "it works\n"


def test_the_package_imports_no_engine_and_no_ray(shell):
    imports = "import sys, promptmill, promptmill.cli.run; promptmill.Pool"
    script = imports + "; print({'torch', 'vllm', 'ray'} & sys.modules.keys())"
    assert shell.python("-c", script).stdout == "set()\n"


@pytest.mark.parametrize(
    ("visible", "options", "groups"),
    [
        ("4,5,6,7", {"tensor_parallel_size": 2}, [["4", "5"], ["6", "7"]]),
        ("4,5,6,7", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, [["4", "5", "6", "7"]]),
        ("4,5,6", {"tp": 2}, [["4", "5"]]),
        ("4,5,6,7", {"gpus": [5, 7]}, [["5"], ["7"]]),
        ("GPU-8f2c, MIG-11ab", {}, [["GPU-8f2c"], ["MIG-11ab"]]),
        ("", {"tensor_parallel_size": 2}, [[]]),
        ("-1", {}, [[]]),
    ],
)
def test_visible_gpus_are_split_into_groups(monkeypatch, visible, options, groups):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("promptmill.worker.supervision.settings.vllm_is_for_cpu", lambda: False)
    assert Settings.of("m", options).gpu_groups() == groups


def test_more_workers_than_groups_share_them_evenly():
    with Pool("echo", engine="sim", gpus="0,1,2,3", tensor_parallel_size=2, data_parallel_size=4) as pool:
        assert sorted(worker["gpus"] for worker in ready_workers(pool)) == [["0", "1"]] * 2 + [["2", "3"]] * 2


def test_no_workers_means_none_whatever_the_data_parallel_size():
    assert Settings.of("m", {"workers": 0, "data_parallel_size": 4}).workers == 0


def test_eight_workers_that_start_at_once_look_for_ports_in_different_places(monkeypatch):
    monkeypatch.setenv("VLLM_PORT", "29500")
    with Pool("echo", engine="sim", gpus=range(8)) as pool:
        ports = sorted(int(psutil.Process(worker["pid"]).environ()["VLLM_PORT"]) for worker in ready_workers(pool))
    assert ports == list(range(29500, 29500 + 8 * 16, 16))


def test_a_missing_ray_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match="its ray extra"):
        Pool("echo", engine="sim", launcher="ray")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": [0], "tensor_parallel_size": 2}, "needs 2 GPUs"),
        ({"gpus": [0, 0]}, "twice"),
        ({"gpus": 2}, "list of GPUs"),
        ({"workers": "many"}, "workers"),
        ({"launcher": "slurm"}, "launcher"),
        ({"launcher": "ray", "gpus": [0]}, "Ray chooses"),
        ({"step_sm": 1}, "step_sm"),
        ({"step_ms": "fast"}, "step_ms"),
    ],
)
def test_a_wrong_setting_is_named_and_leaves_nothing_running(options, cause):
    before = psutil.Process().children()
    with pytest.raises(UsageError, match=cause):
        Pool("echo", engine="sim", **options)
    assert psutil.Process().children() == before
