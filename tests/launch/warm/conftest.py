import tempfile

import pytest

from promptmill.launch.warm import keepers


@pytest.fixture
def shell(shell, monkeypatch):
    """This process and the shell's commands find the same warm engines, which are those of this test alone."""
    for name, value in {"TMPDIR": str(shell.temporary), "PROMPTMILL_BROKER": f"ipc://{shell.temporary}/none"}.items():
        monkeypatch.setenv(name, value)
        shell.env[name] = value
    monkeypatch.setattr(tempfile, "tempdir", str(shell.temporary))
    monkeypatch.chdir(shell.folder)
    yield shell
    keepers.stop_engines()
