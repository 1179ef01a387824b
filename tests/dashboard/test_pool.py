"""What the page says about the pool as a whole, most of all when something is wrong."""

import signal
import time

import psutil
import pytest

from promptmill import Client
from tests.gateway.rig import Parts, line, serve
from tests.support import EXACT_FLAGS, MODEL, SIM, descendants, ready_workers, sentences, wait_until

_TIME = r"\d+:\d\d:\d\d"
_SECONDS_LEFT = "return (await (await fetch('dashboard/jobs')).json()).jobs.map((job) => [job.name, job.seconds_left])"
_CURVES = "return [...document.querySelectorAll('.curve')].map((curve) => [...curve.points].map((point) => point.x))"


@pytest.mark.slow
def test_the_page_follows_a_pool_from_empty_to_busy_to_a_worker_that_is_stuck_and_then_lost(page, shell):
    parts = Parts(shell)
    page.open(parts.api.url)
    page.shows("#no-jobs", "No jobs yet")
    page.shows("#no-workers", "No worker")

    parts.api.submit([line(str(n), ignore_eos=True, max_tokens=20) for n in range(5000)])
    page.shows(".job", "waiting for a worker with echo")
    page.shows("#backlog-note", "^5,000 have no worker$")
    supervisor = parts.start_worker("--step-ms", 10, "--max-num-seqs", 8)
    page.shows(".worker", r"ready\s+8 running")
    page.shows("#speed", "^[1-9]")

    with Client(parts.address) as client:
        worker = psutil.Process(ready_workers(client)[0]["pid"])
    worker.suspend()
    page.shows(".worker", rf"stuck.*Since {_TIME}.*it has stopped answering")
    page.shows("#unwell", "0 of 1 ready · 1 stuck")
    supervisor.stop(signal.SIGKILL)
    worker.kill()
    page.shows(".worker", rf"lost\s+Since {_TIME}.*: \w")
    assert page.texts("#workers-note, #no-workers") == ["0 of 1 ready · 1 lost"]
    assert "lost" in shell.run("status", "--broker", parts.address).stdout


@pytest.mark.slow
def test_a_worker_whose_supervisor_is_killed_is_lost_for_a_cause_that_can_be_understood(page, api):
    supervisor = api.shell.start("worker", "--broker", api.broker, *SIM)
    page.open(api.url)
    page.shows("#workers-note", "2 of 2 ready")
    # The guardian usually ends the worker before it can say anything.
    guardians = [each for each in descendants(supervisor.pid) if "-I" in each.cmdline()]
    for guardian in guardians:
        guardian.suspend()
    supervisor.stop(signal.SIGKILL)
    try:
        page.shows(".worker", "lost.*its supervisor has died")
    finally:
        for guardian in guardians:
            guardian.kill()
    page.shows("#workers-note", "1 of 2 ready · 1 lost")


@pytest.mark.slow
def test_an_engine_that_hangs_is_stuck(page, shell):
    api = serve(shell, "--hang-on", "tar").wait_for_a_worker()
    page.open(api.url)
    api.submit([line("a", "tar")])
    page.shows(".worker", rf"stuck.*Since {_TIME}.*makes no progress")


@pytest.mark.slow
def test_a_broker_that_was_away_leaves_a_gap_in_the_plot_and_the_totals_say_since_when(page, shell):
    parts = Parts(shell, "--connect-timeout", 5)
    parts.start_worker("--step-ms", 10, "--max-num-seqs", 8)
    parts.api.submit([line(str(n), ignore_eos=True, max_tokens=20) for n in range(5000)])
    page.open(parts.api.url)
    page.shows("#speed", "^[1-9]")
    since = page.shows("#done-scope", rf"since the broker started at {_TIME}")[0]
    stretches = len(page.run(_CURVES))

    parts.broker.process.send_signal(signal.SIGSTOP)
    page.shows("#trouble", "These figures are old: .*broker")
    wait_until(lambda: "within 3 s" not in page.texts("#trouble")[0])  # by now the gateway has given it up
    parts.broker.process.send_signal(signal.SIGCONT)
    page.shows("#link", "connected")
    wait_until(lambda: len(page.run(_CURVES)) > stretches)
    *_, before, after = page.run(_CURVES)
    assert after[0] - before[-1] > 3 * (before[-1] - before[0]) / len(before)
    assert since in page.texts("#done-scope")[0]

    assert not page.texts("#notice")
    parts.kill_broker()
    parts.start_broker()
    page.shows("#notice", rf"The broker restarted at {_TIME}.*the totals began again", 60)
    assert since not in page.texts("#done-scope")[0]


def test_a_paused_pool_is_called_paused(page, api):
    page.open(api.url)
    api.client.pause_generation()
    try:
        api.client.submit(["a", "b"], name="held")
        page.shows("#notice", "^The pool is paused")
        page.lists("#backlog-note", ["2 wait for the pool to resume"])
        page.shows("#workers-note", "^(1 lost · )?1 paused$")
    finally:
        api.client.resume_generation()
    page.lists("#notice", [])
    page.shows("#workers-note", "^1 of . ready")


@pytest.mark.slow
def test_the_time_left_is_near_the_truth_when_a_second_job_starts_beside_a_first(page, shell):
    api = serve(shell, "--step-ms", 20, "--max-num-seqs", 16).wait_for_a_worker()
    client = shell.enter_context(Client(api.broker))
    page.open(api.url)
    client.submit(sentences(50), name="unserved", model="absent")
    jobs = {"first": client.submit(sentences(1400), {"ignore_eos": True, "max_tokens": 20}, name="first")}
    page.shows(".job", r"first.*about \d+ s left")
    page.shows("#backlog-note", "^50 have no worker · the other jobs end in about")
    jobs["second"] = client.submit(sentences(300, 4), {"ignore_eos": True, "max_tokens": 40}, name="second")
    wait_until(lambda: jobs["second"].status()["completed"])

    promised, ended = [], {}

    def look():
        now = time.monotonic()
        promised.extend((name, now, seconds) for name, seconds in page.run(_SECONDS_LEFT) if seconds is not None)
        ended.update({name: now for name in jobs.keys() - ended if jobs[name].status()["state"] == "finished"})
        return len(ended) == len(jobs)

    wait_until(look, 100)
    assert {name for name, _, _ in promised} == {"first", "second"}
    for name, at, seconds in promised:
        truth = ended[name] - at
        assert abs(seconds - truth) < 5 + 0.3 * truth, name


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_on_real_vllm_a_worker_is_killed_in_mid_job_and_the_page_shows_it_and_then_every_answer(page, shell):
    api = serve(shell, *EXACT_FLAGS, "--max-num-seqs", 4, model=["--model", MODEL]).wait_for_a_worker(400)
    client = shell.enter_context(Client(api.broker))
    prompts = [f"Question {n}: the capital of France is" for n in range(24)] + ["word " * 2000]
    job = client.submit(prompts, {"temperature": 0, "max_tokens": 12}, name="capitals")
    page.open(api.url)
    wait_until(lambda: job.status()["completed"], 120)
    psutil.Process(ready_workers(client)[0]["pid"]).kill()
    assert job.status()["state"] != "finished"
    page.shows(".worker", rf"restarting.*Since {_TIME}.*: \w", 60)
    page.shows("#workers-note", "0 of 1 ready · 1 restarting")
    page.shows(".worker", rf"ready.*Lost 1 time, last at {_TIME}", 300)
    page.shows(".job", "finished.*25 of 25", 120)

    page.click(".job [data-name]")
    page.shows(".cause", r"1 row\s+context_length_exceeded")
    assert page.texts(".row [data-input]")[:24] == prompts[:24]
    assert page.texts(".row [data-answer]")[:24] == [job.result(n).outputs[0].text for n in range(24)]
