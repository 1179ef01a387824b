import pytest

from tests.worker.engines.api.mock_server import KEY, MockServer


@pytest.fixture(autouse=True)
def no_key_of_the_developers(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def server():
    with MockServer() as server:
        yield server


@pytest.fixture
def shell(shell):
    shell.env["OPENAI_API_KEY"] = KEY
    return shell
