import pytest

from promptmill.protocol import messages as m
from tests.broker.rig import text_of


def flip(rig, table, column, position):
    address, value = rig.database.execute(f"select address, {column} from {table} limit 1 offset 1").fetchone()
    changed = bytearray(value)
    changed[position] ^= 1
    rig.database.execute(f"update {table} set {column} = ? where address = ?", (bytes(changed), address))


@pytest.mark.parametrize("order", ["input", "finished"])
@pytest.mark.parametrize("position", [0, 17, -1])
def test_a_damaged_answer_fails_by_name_and_a_retry_runs_it_again(rig, client, order, position):
    worker, job = rig.worker(), client.submit(["a", "b", "c"])
    worker.finish_everything()
    flip(rig, "outputs", "body", position)
    for _ in range(2):
        rows, _ = client.call(m.ReadRows(job, order, 0, 10, wait=False))
        assert [text_of(body) for _, _, body, _ in rows] == ["a", "damaged", "c"]
        assert client.status(job).items() >= {"completed": 2, "failed": 1}.items()
    assert client.call(m.RetryRows(job, [1])) == 1
    worker.finish_everything()
    assert client.results(job) == ["a", "b", "c"]


def test_a_damaged_request_never_runs(rig, client):
    job = client.submit(["a", "b", "c"])
    flip(rig, "requests", "body", 9)
    worker = rig.worker()
    worker.finish_everything()
    assert (client.results(job), worker.started) == (["a", "damaged", "c"], ["a", "c"])
    assert client.call(m.RetryRows(job, [1])) == 0
