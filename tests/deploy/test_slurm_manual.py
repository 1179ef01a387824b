"""The manual's commands for Slurm, on a real Slurm whose four nodes each claim to have eight GPUs."""

import re

import pytest

from promptmill import Client
from tests.deploy.sandbox import our_processes
from tests.deploy.slurm import HOSTS, Job, Slurm
from tests.manual.pages import runs
from tests.s3 import s3_server
from tests.support import ROOT, read_rows, ready_workers, sentences, wait_until, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PROMPTS = sentences(8, words=400)  # These take long enough for a test to pause the pool.


@pytest.fixture(scope="module")
def farm(sandbox):
    with s3_server() as s3, Slurm(sandbox, nodes=4, gpus=8) as slurm:
        slurm.start()
        yield slurm, s3


@pytest.fixture
def slurm(farm, shell):
    slurm, _ = farm
    shell.env |= slurm.env
    (shell.folder / "deploy").symlink_to(ROOT / "deploy")
    yield slurm
    slurm.call("scancel", "--partition=all")
    wait_until(lambda: not slurm.call("squeue", "--noheader"), 90)
    wait_until(lambda: not our_processes(), 10)


def submit(shell, block):
    return re.fullmatch(r"Submitted batch job (\d+)\n", block.run(shell))[1]


def run_file(shell, slurm, block, workers):
    """Returns once all the job's workers have joined. They are paused, so the job cannot end under the test."""
    write_rows(shell.folder / "prompts.jsonl", PROMPTS)
    job = Job(slurm, shell.folder, submit(shell, block.simulated().replace("--step-ms 1", "--step-ms 50")))
    wait_until((job.folder / "address").exists)
    admin = shell.enter_context(Client(f"file:{job.folder}/address", key=job.folder / "admin.key"))
    wait_until(lambda: ready_workers(admin), 120)
    admin.pause_generation(mode="keep")
    wait_until(lambda: len(admin.status()["workers"]) == workers, 120)
    return job, admin


@runs("deploy.md#slurm", "command", "status", None)
def test_a_file_runs_on_four_nodes_and_its_pool_can_be_watched(shell, slurm, command, status):
    job, admin = run_file(shell, slurm, command, workers=4)
    printed = status.replace("1234", job.number).run(shell)
    assert all(host in printed for host in HOSTS.values()), printed
    admin.resume_generation()
    assert job.exit_status() == 0, job.log
    assert [row["text"] for row in read_rows(shell.folder / "answers.jsonl")] == PROMPTS


@runs("deploy.md#slurm", None, None, "command")
def test_four_nodes_make_two_workers(shell, slurm, command):
    job, admin = run_file(shell, slurm, command, workers=2)
    assert {worker["host"] for worker in admin.status()["workers"]} == {HOSTS["node1"], HOSTS["node3"]}
    admin.resume_generation()
    assert job.exit_status() == 0, job.log
    assert [row["text"] for row in read_rows(shell.folder / "answers.jsonl")] == PROMPTS


@runs("deploy.md#a-slurm-array", "command")
def test_an_array_rewrites_a_folder_in_an_object_store(shell, slurm, farm, command):
    _, s3 = farm
    s3.create_bucket(Bucket="corpus")
    for number in range(6):
        s3.put_object(Bucket="corpus", Key=f"raw/{number}.jsonl", Body=f'{{"text": "text {number}"}}\n')
    array = submit(shell, command.simulated().replace("--array=0-63", "--array=0-2"))
    for task in (Job(slurm, shell.folder, f"{array}_{index}") for index in range(3)):
        assert task.exit_status() == 0, task.log
    for number in range(6):
        [row] = read_rows(s3.get_object(Bucket="corpus", Key=f"rewritten/{number}.jsonl")["Body"].read().decode())
        assert row["text"] == f"Rewrite: text {number}"
