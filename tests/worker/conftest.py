import pytest

from tests.worker.hardware import Hardware


@pytest.fixture
def hardware(tmp_path, monkeypatch):
    return Hardware(tmp_path / "bin", monkeypatch)
