import pytest

from tests.gateway.rig import serve
from tests.support import Shell


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """`serve --http` on the simulated engine, with limits that a test can reach."""
    limits = ("--max-body-bytes", 100_000, "--max-upload-bytes", 4_000_000, "--max-live-requests", 3)
    with Shell(tmp_path_factory.mktemp("gateway")) as shell:
        api = serve(shell, "--step-ms", 2, "--max-num-seqs", 16, *limits).wait_for_a_worker()
        api.shell = shell
        yield api
        assert "Traceback" not in api.running.stderr, api.running.stderr
