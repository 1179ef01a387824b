import pytest

from tests.run.folders.corpus import Corpus


@pytest.fixture
def corpus(shell, pool):
    return Corpus(shell, pool)
