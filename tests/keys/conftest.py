import contextlib

import pytest

from promptmill.broker.peers.access import Access
from promptmill.protocol.keys import BrokerKey
from tests.broker.rig import Rig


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
