"""deploy/slurm.sh under a real Slurm."""

import json
import re

import pytest

from promptmill import Client
from tests.deploy.sandbox import SMALL_ENGINE, our_processes
from tests.deploy.slurm import HOSTS, Job, Slurm
from tests.support import ROOT, SIM, read_rows, ready_workers, sentences, wait_until, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FILES = ["in.jsonl", "-o", "out.jsonl", "--progress-interval", "0.2"]
SLOW_SIM = [*SIM, "--step-ms", "50", "--max-num-seqs", "4"]


@pytest.fixture(scope="module")
def cluster(sandbox):
    with Slurm(sandbox) as slurm:
        slurm.start()
        yield slurm


@pytest.fixture
def slurm(cluster, sandbox):
    yield cluster
    for log in sandbox.glob("*.out"):  # shown if the test has failed
        print(log.name, *log.read_text().splitlines()[-15:], sep="\n")
    cluster.call("scancel", "--partition=all")
    wait_until(lambda: not cluster.call("squeue", "--noheader"), 90)
    wait_until(lambda: not our_processes(), 10)


def progress(job):
    """The rows that were complete at each progress line, for each try."""
    tries = re.split(r"promptmill: try \d+", job.log)[1:]
    return [[json.loads(line)["completed"] for line in re.findall(r'{"type".*}', text)] for text in tries]


def wait_for_rows(job, rows, timeout_s=60):
    wait_until(lambda: any(count >= rows for counts in progress(job) for count in counts), timeout_s)


def connect(job):
    wait_until((job.folder / "address").exists)
    return Client(f"file:{job.folder}/address", key=job.folder / "admin.key")


def completed_and_running(client):
    (job,) = client.status()["jobs"]
    return job["completed"], job["running"]


def test_a_requeued_job_drains_and_resumes_on_other_nodes(slurm, tmp_path):
    prompts = sentences(48, words=60)
    write_rows(tmp_path / "in.jsonl", prompts)
    job = slurm.submit(tmp_path, ["--nodes=2", "--exclude=node3"], [*FILES, "--", *SLOW_SIM])
    with connect(job) as client:
        wait_until(lambda: len(ready_workers(client)) == 2)
        assert {worker["host"] for worker in ready_workers(client)} == {HOSTS["node1"], HOSTS["node2"]}
        wait_for_rows(job, 8)
        completed, running = completed_and_running(client)
    slurm.call("scontrol", "requeue", job.number)
    job.start_again("ExcNodeList=node1")

    assert job.exit_status() == 0, job.log
    assert [row["text"] for row in read_rows(tmp_path / "out.jsonl")] == prompts
    assert re.findall(r"broker at tcp://(.*):", job.log) == [HOSTS["node1"], HOSTS["node2"]]
    assert running and completed + running <= progress(job)[1][0] < len(prompts), job.log
    assert not job.folder.exists()


def test_a_job_drains_before_its_time_limit_and_requeues_itself_a_bounded_number_of_times(slurm, tmp_path):
    write_rows(tmp_path / "in.jsonl", sentences(2000, words=60))
    job = slurm.submit(tmp_path, ["--nodes=2", "--time=60"], [*FILES, "--", *SLOW_SIM], PROMPTMILL_MAX_REQUEUES="1")
    wait_for_rows(job, 1)
    job.update("TimeLimit=3")
    job.start_again()

    assert job.exit_status() == 143, job.log
    assert job["Restarts"] == "1" and "has had all its requeues" in job.log
    when_signalled = re.findall(r'"completed": (\d+)', job.log.partition("Finishing the rows")[0])[-1]
    [kept] = re.findall(r"Resuming: (\d+) rows", job.log)
    assert int(kept) >= int(when_signalled) + 4  # a worker runs four at once


def test_the_task_of_an_array_that_has_the_arrays_id_drains_and_requeues_only_itself(slurm, tmp_path):
    write_rows(tmp_path / "in.jsonl", sentences(2000, words=60))
    words = ["in.jsonl", "-o", '"out-$SLURM_ARRAY_TASK_ID.jsonl"', "--progress-interval", "0.2", "--", *SLOW_SIM]
    options = ["--array=0-1", "--nodes=1", "--exclusive", "--time=60", "--requeue", "--signal=B:USR1@180"]
    command = " ".join(["exec", str(ROOT / "deploy" / "slurm.sh"), *words])
    array = slurm.call("sbatch", "--parsable", *options, "--wrap", command, cwd=tmp_path)
    other, last = (Job(slurm, tmp_path, f"{array}_{task}") for task in (0, 1))
    for task in (other, last):
        wait_for_rows(task, 1)
    assert last["JobId"] == array
    last.update("TimeLimit=3")
    wait_until(lambda: last["Restarts"] == "1", 120)
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0") and "Finishing" not in other.log


def test_a_finished_run_that_is_submitted_again_changes_nothing(slurm, tmp_path):
    write_rows(tmp_path / "in.jsonl", ["fine", "x " * 100])
    words = [*FILES, "--", *SIM, "--max-model-len", "50"]
    assert slurm.submit(tmp_path, ["--nodes=3"], words).exit_status() == 3
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["text"] for row in rows] == ["fine", None]
    assert slurm.submit(tmp_path, ["--nodes=3"], words).exit_status(20) == 3
    assert read_rows(tmp_path / "out.jsonl") == rows


def test_nodes_that_share_one_worker_finish_a_file_and_drain_for_a_requeue(slurm, tmp_path):
    prompts = sentences(16, words=60)
    write_rows(tmp_path / "in.jsonl", prompts)
    job = slurm.submit(tmp_path, ["--nodes=3"], [*FILES, "--", *SLOW_SIM, "--tp", "6", "--nnodes", "3"])
    with connect(job) as client:
        wait_for_rows(job, 4)
        assert [worker["host"] for worker in ready_workers(client)] == [HOSTS["node1"]]
        completed, running = completed_and_running(client)
    slurm.call("scontrol", "requeue", job.number)
    job.start_again()

    assert job.exit_status() == 0, job.log
    assert [row["text"] for row in read_rows(tmp_path / "out.jsonl")] == prompts
    assert running and completed + running <= progress(job)[1][0] < len(prompts), job.log
    assert all(job.log.count(f"Working as node {rank} of the engine at {HOSTS['node1']}") == 2 for rank in (1, 2))


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([*FILES, *SIM], 2, "usage: sbatch"),
        ([*FILES, "--", *SIM, "--tp", "3", "--nnodes=3"], 2, "--nnodes must divide the job's 2 nodes"),
        (["absent.jsonl", "-o", "out.jsonl", "--", *SIM], 2, "absent.jsonl"),
        ([*FILES, "--", "--model", "/absent/model"], 1, "/absent/model does not exist"),
    ],
)
def test_a_job_that_cannot_run_gives_up_its_nodes_and_says_why(slurm, tmp_path, words, status, cause):
    write_rows(tmp_path / "in.jsonl", sentences(3))
    job = slurm.submit(tmp_path, ["--nodes=2"], words)
    assert job.exit_status(30) == status, job.log
    assert cause in job.log and job["Restarts"] == "0"


@pytest.mark.vllm
def test_real_vllm_resumes_on_another_node(slurm, tmp_path, model_folder):
    write_rows(tmp_path / "in.jsonl", ["The capital of France is"] * 60)
    engine = ["--model", model_folder, *SMALL_ENGINE, "--max-num-seqs", "4"]
    words = [*FILES, "--raw", "--temperature", "0", "--max-tokens", "16", "--", *engine]
    job = slurm.submit(tmp_path, ["--nodes=1", "--exclude=node2,node3"], words)
    wait_for_rows(job, 4, timeout_s=300)
    slurm.call("scontrol", "requeue", job.number)
    job.start_again("ExcNodeList=node1")

    assert job.exit_status(300) == 0, job.log
    rows = read_rows(tmp_path / "out.jsonl")
    assert len(rows) == 60 and len({row["text"] for row in rows}) == 1 and "Paris" in rows[0]["text"]
    assert 4 <= progress(job)[1][0] < 60 and job["BatchHost"] != "node1"
