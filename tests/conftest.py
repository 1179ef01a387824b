import ctypes
import os
import signal
from types import SimpleNamespace
from unittest import mock

import pytest

from promptmill import Pool
from promptmill.launch.key_folder import KeyFolder
from tests.support import Shell, descendants, wait_until

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ["OMP_NUM_THREADS"] = "1"  # threads that spin for each other crawl on a busy machine
os.environ.pop("PROMPTMILL_BROKER", None)
os.environ.pop("PROMPTMILL_KEY", None)

# A shell starts its background jobs with SIGINT ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_PR_SET_CHILD_SUBREAPER = 36


@pytest.fixture(scope="module", autouse=True)
def no_process_is_left():
    # Orphans become our children, so none can slip out of sight.
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    before = descendants()
    yield
    try:
        wait_until(lambda: descendants() <= before, timeout_s=10)
    finally:
        for process in descendants() - before:
            print("left behind:", process.cmdline())
            process.kill()


@pytest.fixture(scope="module", autouse=True)
def the_environment_is_put_back():
    """vLLM sets variables in any process that makes its configuration, and later engines would inherit them."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session", autouse=True)
def torch_keeps_its_cache_with_the_tests_files(tmp_path_factory):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell


@pytest.fixture(scope="module")
def pool():
    """Two simulated workers, a millisecond a step."""
    with Pool("echo", engine="sim", workers=2, step_ms=1, max_model_len=20_000) as pool:
        yield pool


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """`serve --key --http` on the simulated engine, with the tenants lab and shop."""
    from tests.gateway.rig import serve  # here, since OpenAI's package is slow to load and not on every machine

    with Shell(tmp_path_factory.mktemp("farm")) as shell:
        folder = KeyFolder(shell.folder / "keys")
        folder.create()
        folder.add("ann", "client", "lab")
        folder.add("bob", "client", "shop")
        api = serve(shell, "--key", folder.file("broker"), "--step-ms", 1).wait_for_a_worker()
        yield SimpleNamespace(shell=shell, folder=folder, key=folder.file, api=api, address=api.broker)
        assert "Traceback" not in api.running.stderr, api.running.stderr


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files run side by side. The tests with real engines stay in one line, since each takes gigabytes."""
    # The folders late in the alphabet have the long tests, such as the engines', which should not be left to the end.
    items.sort(key=lambda item: item.nodeid.split("/")[:2], reverse=True)
    for item in items:
        item.add_marker(pytest.mark.xdist_group("vllm" if item.get_closest_marker("vllm") else item.path.stem))


def pytest_make_parametrize_id(val, argname):
    """Each of xdist's processes must arrive at the same ids, and bytes may hold a time, as gzip's do."""
    return argname if isinstance(val, bytes) else None
