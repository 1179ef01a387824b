import contextlib

import pytest

from tests.broker.rig import Rig


@pytest.fixture
def rig():
    rig = Rig()
    with contextlib.closing(rig.database):
        yield rig


@pytest.fixture
def client(rig):
    return rig.client()
