import contextlib
from types import SimpleNamespace

import pytest

from promptmill.broker.peers.access import Access
from promptmill.launch.key_folder import KeyFolder
from promptmill.protocol.keys import BrokerKey
from tests.broker.rig import Rig
from tests.gateway.rig import serve
from tests.support import Shell


@pytest.fixture
def rig():
    """A broker in virtual time, with `rig.keys` by name."""
    broker = BrokerKey.new()
    members = {"worker": "admin", "admin": "admin", "ann": "lab", "al": "lab", "bob": "shop"}
    keys = {name: broker.issue(name, name if t == "admin" else "client", t) for name, t in members.items()}
    rig = Rig(Access(broker))
    rig.keys, rig.broker_key = keys, broker
    with contextlib.closing(rig.database):
        yield rig


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """`serve --key --http` on the simulated engine, with the tenants lab and shop."""
    with Shell(tmp_path_factory.mktemp("farm")) as shell:
        folder = KeyFolder(shell.folder / "keys")
        folder.create()
        folder.add("ann", "client", "lab")
        folder.add("bob", "client", "shop")
        api = serve(shell, "--key", folder.file("broker"), "--step-ms", 1).wait_for_a_worker()
        yield SimpleNamespace(shell=shell, folder=folder, key=folder.file, api=api, address=api.broker)
        assert "Traceback" not in api.running.stderr, api.running.stderr
