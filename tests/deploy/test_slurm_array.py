"""deploy/slurm_array.sh under a real Slurm, from and to an S3 server, on machines that vanish."""

import json
import shutil

import psutil
import pytest

from tests.deploy.sandbox import SMALL_ENGINE, kill_tree, our_processes
from tests.deploy.slurm import Job, Slurm
from tests.s3 import objects_in, s3_server
from tests.support import ROOT, SIM, descendants, read_rows, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def farm(sandbox):
    with s3_server() as s3, Slurm(sandbox) as slurm:
        slurm.start()
        yield slurm, s3
        slurm.call("scancel", "--partition=all")
        wait_until(lambda: not our_processes(), 60)


class Array:
    """Its tasks keep their states in `folder`, which stands for their machines' disks."""

    def __init__(self, slurm, folder, indices, words):
        self._slurm, self._folder = slurm, folder
        options = ["--parsable", f"--array={indices}", "--mem=100"]
        self._number = slurm.call("sbatch", *options, ROOT / "deploy" / "slurm_array.sh", *words, cwd=folder)

    def task(self, index):
        return Job(self._slurm, self._folder, f"{self._number}_{index}")

    def lose_machine(self, share):
        def find():
            return [each for each in descendants() if {"--shard-files", share} <= {*command_of(each)}]

        kill_tree(wait_until(find, 300)[0].pid)
        shutil.rmtree(self._folder / "out.state" / f"task-{share.replace('/', '-of-')}", ignore_errors=True)

    def wait(self):
        wait_until(lambda: not self._slurm.call("squeue", "--noheader"), 900)
        shutil.rmtree(self._folder / "out.state")


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def upload(s3, folder, prompts):
    for name, each in prompts.items():
        lines = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in each)
        s3.put_object(Bucket="bucket", Key=f"{folder}/in/{name}", Body=lines)
    return [f"s3://bucket/{folder}/in/", "-o", f"s3://bucket/{folder}/out/"]


def uploads_in(s3, folder):
    """When each output was written."""
    listed = s3.list_objects_v2(Bucket="bucket", Prefix=f"{folder}/out/", Delimiter="/").get("Contents", [])
    return {each["Key"]: each["LastModified"] for each in listed}


def rows_in(s3, folder):
    return {name: read_rows(content.decode()) for name, content in objects_in(s3, f"{folder}/out").items()}


def test_four_tasks_fill_one_folder_while_machines_vanish_and_every_row_is_there_once(farm, tmp_path):
    slurm, s3 = farm
    prompts = {f"{n:02}.jsonl": [" ".join([f"{n}-{row}"] * 40) for row in range(4 + n % 5)] for n in range(60)}
    words = [*upload(s3, "sim", prompts), *SIM, "--max-num-seqs", 4]
    published = {}
    for lost in (["0/4", "2/4"], ["1/4", "2/4", "3/4"]):
        array = Array(slurm, tmp_path, "0-3", [*words, "--step-ms", 40])
        wait_until(lambda before=published: len(uploads_in(s3, "sim")) >= len(before) + 6, 300)
        for share in lost:
            array.lose_machine(share)
        slurm.call("scancel", "--partition=all")
        array.wait()
        earlier, published = published, uploads_in(s3, "sim")
        assert earlier.items() < published.items() and len(published) < len(prompts)
    array = Array(slurm, tmp_path, "1-3", [*words, "--step-ms", 1])
    array.wait()

    assert [array.task(index).exit_status() for index in (1, 2, 3)] == [0] * 3, array.task(1).log
    assert published.items() < uploads_in(s3, "sim").items()
    rows = rows_in(s3, "sim")
    assert {name: [(row["index"], row["text"]) for row in each] for name, each in rows.items()} == {
        name: list(enumerate(each)) for name, each in prompts.items()
    }


def test_an_array_with_gaps_is_refused(farm, tmp_path):
    task = Array(farm[0], tmp_path, "0,2", ["in/", "-o", "out/", *SIM]).task(0)
    assert task.exit_status() == 2 and "no gaps" in task.log


@pytest.mark.vllm
def test_the_same_holds_on_real_vllm(farm, tmp_path, model_folder):
    slurm, s3 = farm
    prompts = {
        f"{n:02}.jsonl": [f"Question {n}.{row}: the capital of France is" for row in range(6)] for n in range(24)
    }
    engine = ["--model", model_folder, *SMALL_ENGINE, "--max-num-seqs", 2]
    words = [*upload(s3, "real", prompts), "--raw", "--temperature", 0, "--max-tokens", 8, *engine]
    # Each engine takes gigabytes, so only two tasks run at once.
    array = Array(slurm, tmp_path, "0-3%2", words)
    wait_until(lambda: uploads_in(s3, "real"), 600)
    array.lose_machine("0/4")
    array.wait()
    published = uploads_in(s3, "real")
    assert len(published) < len(prompts)
    array = Array(slurm, tmp_path, "0-1", words)
    array.wait()

    assert [array.task(index).exit_status() for index in (0, 1)] == [0, 0], array.task(0).log
    assert published.items() < uploads_in(s3, "real").items()
    rows = rows_in(s3, "real")
    assert {name: [row["input"]["prompt"] for row in each] for name, each in rows.items()} == prompts
    assert all(row["output_tokens"] and not row["error"] for each in rows.values() for row in each)
    assert "Paris" in rows["00.jsonl"][0]["text"]
