"""A request's samples are spread over idle workers, and come back as one output."""

import pytest

from promptmill.broker.scheduling.joined_output import join
from promptmill.protocol import messages as m
from promptmill.protocol import parts
from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import OK, Output
from promptmill.worker.engines import EngineInfo
from tests.broker.rig import prompts

both_kinds = pytest.mark.parametrize("kind", ["generate", "submit"])
SEEDED = {"n": 64, "seed": 100}
SEEDS = list(range(100, 164))


@pytest.fixture
def workers(rig):
    return [rig.worker(f"w{n}", limit=64) for n in range(4)]


def answers(client, job):
    """Of a live or a stored job, in input order."""
    if isinstance(job, str):
        page, _ = client.call(m.ReadRows(job, "input", 0, 100, wait=False))
        return [unpack(body) for _, _, body, _ in page]
    return [unpack(output.body) for output in sorted(job.unread)]


def seeds(answer):
    return [sample["stop_reason"] for sample in answer["outputs"]]


@both_kinds
@pytest.mark.parametrize("max_tokens", [1000, 10], ids=["a part of each", "the fewest cuts"])
def test_five_prompts_give_four_workers_equal_shares_and_the_samples_of_their_seeds(
    rig, client, workers, kind, max_tokens
):
    texts = prompts("word " * 100, 5)
    job = getattr(client, kind)(texts, max_tokens=max_tokens, params=SEEDED)
    assert [worker.samples_started for worker in workers] == [80] * 4
    assert [len(worker.running) for worker in workers] == [5 if max_tokens == 1000 else 2] * 4
    assert client.call(m.GetStatus())["jobs"][0]["running"] == 5
    for worker in reversed(workers):
        worker.finish()
    rig.wait(1)
    assert [(each["outputs"][0]["text"], seeds(each)) for each in answers(client, job)] == [(t, SEEDS) for t in texts]
    totals = client.call(m.GetStatus())["totals"]
    assert [totals[name] for name in ("completed", "prompt_tokens", "output_tokens", "retries")] == [5, 5, 320, 0]
    assert not any(worker.tracker.owes_outputs for worker in workers)


def test_the_seed_that_a_client_gave_a_row_moves_on_too(rig, client, workers):
    job = client.generate(["row"], params={"n": 64}, seed=100)
    for worker in workers:
        worker.finish()
    assert seeds(*answers(client, job)) == SEEDS


@pytest.mark.parametrize("params", [{"n": 64}, SEEDED], ids=["no seed", "its own seed"])
def test_engines_that_were_given_one_seed_draw_different_samples_of_a_request(rig, client, workers, params):
    for worker in workers:
        worker.tracker.loaded(EngineInfo(1024, 64, 1024, False, {}, is_seeded=True))
    job = client.generate(["row"], params=params)
    for worker in workers:
        assert worker.samples_started == 16
        worker.finish()
    drawn_with = seeds(*answers(client, job))
    assert drawn_with == SEEDS if "seed" in params else len(set(drawn_with)) == 64


@pytest.mark.parametrize(
    "options",
    [
        {"params": {"n": 15}},
        {"params": {"n": 64, "seed": -5}},
        {"params": {"n": 64, "seed": 2**63 - 10}},
        {"params": {"n": 5000}},
        {"params": SEEDED, "stream": True},
        {"params": SEEDED, "rank": 0},
        {"params": SEEDED, "kept": {"samples": [], "cut_at": None, "prompt_tokens": 1, "made_by": "w|s"}},
    ],
    ids=["few samples", "a negative seed", "a seed at the limit", "too many", "a stream", "pinned", "a top-up"],
)
def test_these_requests_stay_whole(rig, client, workers, options):
    client.generate(["row"], **options)
    assert sorted(len(worker.running) for worker in workers) == [0, 0, 0, 1]


def test_a_request_whose_prompt_costs_more_than_its_samples_stays_whole(rig, client, workers):
    client.generate(["word " * 10_000], max_tokens=4, params=SEEDED)
    assert sorted(len(worker.running) for worker in workers) == [0, 0, 0, 1]


def test_requests_stay_whole_while_every_worker_has_work(rig, client, workers):
    client.generate(prompts("many", 40), params=SEEDED)
    client.generate(["one more"], params=SEEDED)
    assert all(worker.samples_started == 64 * len(worker.started) for worker in workers)


@both_kinds
def test_a_lost_worker_costs_only_the_part_that_it_was_running(rig, client, workers, kind):
    job = getattr(client, kind)(["row"], params=SEEDED)
    workers[0].finish()
    everyone = [*workers, workers[0].vanish(), workers[1].vanish()]
    for worker in everyone[2:]:
        worker.finish()
    assert seeds(*answers(client, job)) == SEEDS
    assert sum(worker.samples_started for worker in everyone) == 64 + 16


@both_kinds
def test_no_part_runs_again_after_a_restart_of_the_broker(rig, client, workers, kind):
    job = getattr(client, kind)(["row"], params=SEEDED)
    workers[0].finish()
    rig.restart_broker()
    rig.wait(5)
    for worker in workers:
        worker.finish()
    rig.wait(5)
    assert seeds(*answers(client, job)) == SEEDS
    assert [worker.samples_started for worker in workers] == [16] * 4


def test_an_abort_keeps_the_parts_that_have_finished_and_every_samples_place(rig, client):
    first, second = rig.worker("first"), rig.worker("second")
    job = client.generate(["row"], params=SEEDED)
    first.limit = 0
    first.finish()
    second.limit = 0
    second.vanish()
    job.abort([0])
    client.tracker.send_aborts(job)
    rig.settle()
    [answer] = answers(client, job)
    assert [sample["finish_reason"] for sample in answer["outputs"]] == ["stop"] * 32 + ["abort"] * 32


def test_a_request_whose_parts_kill_two_engines_fails_once_and_stops_the_others(rig, client, workers):
    job = client.submit(["poison"], params=SEEDED)
    workers[0].die()
    workers[1].die()
    assert client.results(job) == ["engine_crash"]
    assert workers[2].running == workers[3].running == []


def test_a_sample_that_breaks_a_rule_is_named_by_its_place_in_the_whole_request(rig, client, workers):
    job = client.generate(["row"], params=SEEDED, fail_on_length=True)
    for number, worker in reversed(list(enumerate(workers))):
        worker.finish(reason="length" if number >= 2 else "stop")
    [answer] = answers(client, job)
    assert answer["error"][1].startswith("in sample 33 of 64, ")
    assert seeds(answer) == SEEDS


def joined(*answers_of_parts):
    """Each part has one sample. They are given in the order in which they finished, with that sample's number."""
    outputs = []
    for number, fields in answers_of_parts:
        answer = {"outputs": [{"token_ids": [7] * 10}], "prompt_tokens": 3, **fields}
        outputs.append(Output(parts.part_ticket(0, range(number, number + 1)), OK, 3, 0, 10, pack(answer)))
    return unpack(join(0, outputs).body)


def test_an_answer_has_a_fingerprint_only_if_one_model_made_all_its_parts():
    assert joined((0, {"made_by": "w|s"}), (1, {"made_by": "w|s|4096"}))["made_by"] == "w|s|4096"
    assert "made_by" not in joined((0, {"made_by": "w|s"}), (1, {"made_by": "other|s"}))
    assert "made_by" not in joined((0, {"made_by": "w|s"}), (1, {}))


def test_each_sample_says_which_weights_made_it():
    before, after = (2, {}), (0, {"weights": "v2"})
    across = (1, {"weights": "v2", "earlier_weights": [("default", {1: 4})]})
    answer = joined(before, after, across)
    assert (answer["weights"], answer["earlier_weights"]) == ("v2", [["default", {0: 0, 1: 4}]])


def test_a_part_that_is_not_readable_fails_its_request_and_not_the_broker():
    output = join(0, [Output(parts.part_ticket(0, range(8)), OK, 0, 0, 0, b"\xc1")])
    assert unpack(output.body)["error"][0] == "engine_error"
