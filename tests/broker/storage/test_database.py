import contextlib
import sqlite3

import pytest

from promptmill.broker.core import Broker
from promptmill.broker.storage.database import FILE, FORMAT, open_database
from promptmill.broker.storage.store import Store
from promptmill.errors import StateError
from tests.broker.rig import prompts


def start_broker(folder):
    with open_database(folder) as database:
        broker = Broker(Store(database), 0.0)
        broker.flush(0.0)
        return broker


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def make_foreign(path):
    path.unlink()
    execute(path, "create table recipes(name); insert into recipes values('soup')")


def overwrite(path, start):
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * (len(data) - start))


@pytest.fixture
def folder(tmp_path):
    with open_database(tmp_path) as database:
        store = Store(database)
        store.add_model("model")
        store.commit()
    return tmp_path


def test_a_sound_database_opens_with_what_was_committed(folder):
    assert start_broker(folder).registry.models == ["model"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        pytest.param(lambda path: path.write_bytes(b""), "is damaged", id="empty"),
        pytest.param(lambda path: path.write_bytes(b"some notes\n" * 500), "is damaged", id="text"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:5000]), "is damaged", id="cut short"),
        pytest.param(lambda path: overwrite(path, 100), "is damaged", id="bad schema"),
        pytest.param(lambda path: overwrite(path, 4096), "is damaged", id="bad tables"),
        pytest.param(lambda path: execute(path, "drop table jobs"), "is damaged", id="missing table"),
        pytest.param(make_foreign, "not a promptmill database", id="foreign"),
        pytest.param(lambda path: execute(path, f"pragma user_version = {FORMAT + 1}"), "upgrade", id="newer"),
    ],
)
def test_a_database_that_cannot_be_used_is_refused_and_left_as_it_was(folder, harm, message):
    harm(folder / FILE)
    before = contents(folder)
    with pytest.raises(StateError, match=message) as refusal:
        start_broker(folder)
    assert str(folder) in refusal.value.message
    assert contents(folder) == before


def test_a_second_broker_is_refused_and_leaves_the_first_unharmed(folder):
    with open_database(folder) as first:
        before = contents(folder)
        with pytest.raises(StateError, match="in use by another broker"):
            start_broker(folder)
        assert contents(folder) == before
        first.execute("insert into models values('another', null)")
        first.commit()
    assert start_broker(folder).registry.models == ["model", "another"]


def test_a_step_of_deleting_a_job_does_not_grow_with_the_job(rig, client):
    def work_of_one_step(rows):
        job = client.open_job()
        for _ in range(rows // 4000):
            client.add(job, prompts("p", 4000))
        steps = []
        rig.database.set_progress_handler(lambda: steps.append(1), 100)
        Store(rig.database).sweep(rig.broker.stored.records[job])
        rig.database.set_progress_handler(None, 0)
        return len(steps)

    assert work_of_one_step(32_000) < 1.5 * work_of_one_step(4000)
