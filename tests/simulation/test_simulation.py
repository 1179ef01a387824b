import pytest

from tests.simulation.world import World, simulate


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (100, 200, 300))])
def test_every_request_gets_one_right_output_whatever_fails(first_seed):
    for seed in range(first_seed, first_seed + 100):
        simulate(seed)


def test_a_seed_decides_every_frame():
    checksums = [simulate(seed) for seed in range(10)]
    assert checksums == [simulate(seed) for seed in range(10)]
    assert len(set(checksums)) == 10


def test_a_failure_names_its_seed(monkeypatch):
    monkeypatch.setattr(World, "run", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError, match=r"python -m tests\.simulation --seed 17"):
        simulate(17)
