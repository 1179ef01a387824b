import random
from collections import Counter
from itertools import groupby

import pytest

from promptmill.broker.scheduling import job_queue, side_workers
from promptmill.client.transport.live_job_state import LiveJobState
from promptmill.protocol import messages as m
from promptmill.protocol.prefix import prefix_key
from tests.broker.rig import prompts, rows

both_kinds = pytest.mark.parametrize("kind", ["generate", "submit"])


def names(texts):
    return [text.split()[0] for text in texts]


def questions(document, how_many):
    return prompts(f"{document} {'about it ' * 100}", how_many)


@both_kinds
def test_a_lower_priority_number_goes_first(rig, client, kind):
    worker = rig.worker(limit=0)
    client.submit(prompts("later", 20), priority=1)
    getattr(client, kind)(prompts("urgent", 20), priority=-1)
    client.generate(prompts("usual", 20))
    worker.offer(8)
    worker.finish_everything()
    assert names(worker.started) == ["urgent"] * 20 + ["usual"] * 20 + ["later"] * 20


def test_jobs_of_one_priority_share_the_pool_evenly_whatever_their_size(rig, client):
    worker = rig.worker(limit=12)
    client.submit(prompts("large", 2000))
    client.generate(prompts("live", 200))
    client.submit(prompts("small", 50))
    for _ in range(24):
        worker.finish(1)
    assert Counter(names(worker.running)) == {"large": 4, "live": 4, "small": 4}


@both_kinds
def test_rows_that_share_a_prefix_run_together(rig, client, kind):
    texts = [text for n in range(20) for text in questions(f"document{n}", 10)]
    random.Random(0).shuffle(texts)
    worker = rig.worker()
    getattr(client, kind)(texts)
    worker.finish_everything()
    assert [len(list(run)) for _, run in groupby(names(worker.started))] == [10] * 20


def test_a_stored_job_is_ordered_as_a_whole_and_not_by_its_window(rig, client):
    worker, job = rig.worker(limit=0), client.open_job()
    for _ in range(3):
        client.add(job, [text for n in range(1500) for text in questions(f"document{n}", 1)])
    worker.offer(30)
    assert len(rig.broker.stored.feeders[job].job.entries) < 1500
    assert set(Counter(names(worker.running)).values()) == {3}


def test_a_stream_of_low_keys_does_not_starve_a_high_one(rig, client):
    low, high = sorted(["one", "two"], key=lambda name: prefix_key(questions(name, 1)[0].encode()))
    worker, job = rig.worker(limit=100), client.open_job()
    client.add(job, questions(low, 2000) + questions(high, 1))
    for _ in range(20):
        client.add(job, questions(low, 200))
        worker.finish()
    assert names(worker.started).index(high) == 2000


def test_a_later_job_finds_the_worker_that_has_its_prefix(rig, client):
    workers = [rig.worker(f"w{n}") for n in range(4)]
    chats = [questions(f"chat{n}", 1)[0] for n in range(8)]
    client.generate(chats)
    homes = {name: worker for worker in workers for name in names(worker.running)}
    assert set(homes.values()) == set(workers)
    for worker in workers:
        worker.finish()
    for chat in chats:
        client.generate([chat + " and then the next turn" * 10])
        home = homes[names([chat])[0]]
        assert len(home.running) == 1
        home.finish()


@both_kinds
def test_one_hot_prefix_leaves_no_worker_idle(rig, client, kind):
    workers = [rig.worker(f"w{n}") for n in range(4)]
    client.generate(questions("hot", 1))
    getattr(client, kind)(questions("hot", 39))
    assert [len(worker.running) for worker in workers] == [8] * 4


@both_kinds
def test_a_small_job_is_spread_evenly_however_much_room_one_worker_has(rig, client, kind):
    workers = [rig.worker(f"w{n}", limit) for n, limit in enumerate([1000, 20, 20, 20])]
    getattr(client, kind)(prompts("row", 40))
    assert [len(worker.running) for worker in workers] == [10] * 4


@pytest.mark.parametrize(
    ("texts", "max_tokens", "helps"),
    [
        (prompts("short answers", 500), 16, True),
        (prompts("long answers", 500), 2000, False),
        (prompts("no limit", 500), 0, False),
        (prompts("few", 20), 16, False),
        (prompts("long prompt " * 500, 500), 16, False),
    ],
    ids=["short answers", "long answers", "no limit", "few rows", "long prompts"],
)
def test_a_side_worker_gets_only_large_jobs_of_short_prompts_and_answers(rig, client, texts, max_tokens, helps):
    main, side = rig.worker("main"), rig.worker("side", side=True)
    client.submit(texts, max_tokens)
    assert (len(main.running), len(side.running)) == (8, 8 * helps)


@pytest.mark.parametrize(("tokens", "helps"), [(5, True), (1000, False)])
def test_a_job_without_a_limit_gets_side_workers_once_its_answers_prove_short(rig, client, tokens, helps):
    main, side = rig.worker("main", side_workers.ENOUGH_ANSWERS), rig.worker("side", side=True)
    client.submit(prompts("row", 1000))
    main.finish(tokens=tokens)
    assert bool(side.running) == helps


def test_a_worker_that_offers_endless_room_gets_a_bounded_window(rig, client, monkeypatch):
    monkeypatch.setattr("promptmill.protocol.limits.WINDOW_ROWS", 100)
    worker = rig.worker(limit=2**63 - 1)
    client.submit(prompts("row", 200))
    assert len(worker.running) == 100


def test_a_job_whose_model_has_an_empty_name_runs_on_the_pools_only_model(rig, client):
    worker, job = rig.worker(), "a" * 32
    client.call(m.OpenJob(job, "name", "", 0, None, "submit"))
    client.add(job, ["row"])
    assert worker.running == ["row"]


def test_a_slow_worker_gets_less_of_a_small_job(rig, client):
    fast, slow = rig.worker("fast", 100), rig.worker("slow", 100)
    job = client.submit(prompts("long", 2000))
    for _ in range(10):
        fast.finish(90)
        slow.finish(10)
    client.call(m.CancelJob(job))
    client.submit(prompts("first", 2))
    client.submit(prompts("tail", 60))
    assert 0 < len(slow.running) < len(fast.running) * 2 / 3


def test_a_next_turn_finds_its_prefix_though_the_last_one_still_seems_to_run(rig, client):
    """A live output goes straight to its client, and can be answered before its worker has reported."""
    workers = [rig.worker("a"), rig.worker("b")]
    client.generate(prompts("to learn their pace", 300))
    while any(worker.running for worker in workers):
        for worker in workers:
            worker.finish()
    talk = "word " * 100
    client.generate([talk])
    client.generate([f"{talk}more"])
    assert sorted(len(worker.running) for worker in workers) == [0, 2]


def test_many_small_calls_fill_a_large_worker_beside_a_small_one(rig, client):
    small, large = rig.worker("small", limit=0), rig.worker("large", limit=0)
    for text in prompts("call", 1500):
        client.generate([text])
    small.offer(10)
    large.offer(700)
    assert (len(small.running), len(large.running)) == (10, 700)


@pytest.mark.parametrize("priorities", [[0] * 40, range(40)], ids=["one priority", "each its own"])
def test_a_dispatch_looks_only_at_the_calls_that_are_next(rig, client, monkeypatch, priorities):
    monkeypatch.setattr(job_queue, "FRONT", 4)
    worker, texts = rig.worker(limit=2), prompts("call", 40)
    for text, priority in zip(texts, priorities, strict=True):
        client.generate([text], priority)
    assert len(rig.broker.registry.schedulers["model"].in_turn()) == 4
    worker.finish_everything()
    assert worker.started == texts


def test_jobs_beyond_the_front_of_the_queue_get_their_turns(rig, client, monkeypatch):
    monkeypatch.setattr(job_queue, "FRONT", 4)
    monkeypatch.setattr(job_queue, "TURN", 3)
    worker = rig.worker(limit=0)
    for n in range(20):
        (client.submit if n % 2 else client.generate)(prompts(f"job{n}", 50))
    worker.offer(1)
    for _ in range(59):
        worker.finish(1)
    assert Counter(names(worker.started)) == {f"job{n}": 3 for n in range(20)}


def test_with_more_calls_than_room_those_that_have_begun_go_on(rig, client):
    worker = rig.worker(limit=0)
    for n in range(100):
        client.generate(prompts(f"document{n}", 8))
    worker.offer(16)
    for _ in range(15):
        worker.finish()
    # Two sets alternate, since room is offered before the client has acknowledged the answers.
    assert Counter(names(worker.started)) == {f"document{n}": 8 for n in range(32)}


@pytest.mark.parametrize("other", [{"max_tokens": 8}, {"rank": 0}])
def test_calls_of_different_kinds_are_served_as_they_came(rig, client, other):
    worker, texts = rig.worker(limit=0, rank=0), prompts("call", 10)
    for n, text in enumerate(texts):
        client.generate([text], **other if n % 2 else {})
    worker.offer(1)
    worker.finish_everything()
    assert worker.started == texts


@pytest.mark.parametrize("others", [{"rank": 9}, {"rank": 9, "priority": 1}])
def test_work_that_they_cannot_take_leaves_a_small_job_spread_over_the_workers(rig, client, monkeypatch, others):
    monkeypatch.setattr(job_queue, "FRONT", 4)
    rig.worker("busy", limit=0, rank=9)
    workers = [rig.worker(f"w{n}", limit=30) for n in range(4)]
    for n in range(200):
        client.generate(prompts(f"other{n}", 2), **others)
    client.generate(prompts("small", 20))
    assert [len(worker.running) for worker in workers] == [4, 4, 4, 4]


def test_a_short_call_beside_a_backlog_of_long_answers_gets_no_side_worker(rig, client):
    rig.worker("main", limit=8)
    side = rig.worker("side", limit=64, side=True)
    client.generate(prompts("long", 1000), max_tokens=2000)
    client.generate(["short"], max_tokens=8)
    assert side.started == []


@pytest.mark.parametrize("priority", [0, 1])
def test_a_short_job_behind_many_calls_for_long_answers_gets_the_side_workers(rig, client, priority):
    rig.worker("main", limit=8)
    side = rig.worker("side", limit=64, side=True)
    for text in prompts("long", job_queue.FRONT + 50):
        client.generate([text], max_tokens=2000)
    client.generate(prompts("short", 2000), priority, max_tokens=8)
    assert Counter(names(side.started)) == {"short": 64}


def test_jobs_that_wait_for_their_input_let_no_lower_priority_go_first(rig, client, monkeypatch):
    monkeypatch.setattr(job_queue, "FRONT", 4)
    worker = rig.worker(limit=0)
    for text in prompts("gathering", 4):
        client.call(m.AddRows(client.open_job(), text, b"", rows([text]), bulk=True))
    client.generate(["urgent"])
    client.generate(["later"], priority=1)
    worker.offer(1)
    assert worker.started == ["urgent"]


@pytest.mark.parametrize("priority", [0, 1])
def test_calls_for_a_busy_rank_hold_up_nobody_else(rig, client, monkeypatch, priority):
    monkeypatch.setattr(job_queue, "FRONT", 4)
    rig.worker("busy", limit=0, rank=0)
    free = rig.worker("free", limit=2, rank=1)
    for text in prompts("pinned", 20):
        client.generate([text], rank=0)
    client.generate(["anywhere"], priority)
    assert free.started == ["anywhere"]


def test_calls_that_only_wait_cost_their_client_no_work_at_a_pulse(rig, client, monkeypatch):
    rig.worker(limit=0)
    for text in prompts("call", 10):
        client.generate([text])
    monkeypatch.setattr(LiveJobState, "feeds", lambda *_, **__: pytest.fail("it looked for something to say"))
    rig.wait(2)
    assert len(rig.broker.live.jobs) == 10
