import pytest

from promptmill import Client
from tests.dashboard.browser import Page, chromium
from tests.gateway.rig import serve
from tests.support import Shell


def pytest_itemcollected(item):
    """A browser and a pool start a dozen processes, which on a loaded machine takes much of the usual time limit."""
    item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    page = Page(browser, tmp_path / "downloads")
    page.set_width(1280)
    yield page
    browser.get("about:blank")
    assert page.script_errors() == []


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("dashboard")) as shell:
        api = serve(shell, "--step-ms", 2, "--max-num-seqs", 16).wait_for_a_worker()
        api.shell, api.client = shell, shell.enter_context(Client(api.broker))
        yield api
        assert "Traceback" not in api.running.stderr, api.running.stderr


@pytest.fixture
def api(served):
    """`serve --http` on the simulated engine, with no jobs, and with `api.client`."""
    yield served
    for job in served.client.jobs():
        job.delete()
