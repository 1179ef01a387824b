"""Makes a sample of all that users store, with unfinished work: `python -m tests.promises.make_state FOLDER`.

Make one for each new format. Never make a released format's again, since it stands for what users have.
The sample records where it was made, so make it in a folder such as /srv/sample, and then move it here.
"""

import shutil
import signal
import sys
from pathlib import Path

from promptmill import Client, Pool, SamplingParams
from promptmill.protocol import keys
from tests.gateway.rig import Api, line, serve
from tests.support import SIM, Shell, wait_until, write_rows

# An engine that runs one request at a time finishes those before this word, and none after.
STUCK = ("--hang-on", "second", "--max-num-seqs", 1, "--drain-timeout", 0)

PIPELINE = """\
from pathlib import Path


def shout(text):
    Path("a-step-ran").touch()
    return text.upper()


async def steps(llm, row):
    answer = await llm.chat(f"Say {row['text']}", n=2)
    label = await llm.choose(f"Say if it is good: {answer.text}", ["Yes", "No"])
    return {"loud": await llm.step(shout, answer.text), "choices": sorted(label.probs)}
"""


def make_run(shell):
    write_rows(
        shell.folder / "in.jsonl", [{"id": "007", "text": "first row"}, {"id": "x", "text": ""}, {"text": "second row"}]
    )
    run = shell.start("run", "in.jsonl", "-o", "out.jsonl", *SIM, *STUCK, "--seed", 1, "--progress-interval", 0)
    wait_until(lambda: run.completed() == 2)
    run.stop(signal.SIGINT)


def make_finished_runs(shell):
    for output in (["done.jsonl", "--order", "finished"], ["done/"]):
        shell.run("run", "in.jsonl", "-o", *output, *SIM, "--limit", 1, "--template", "Say {text}", "-n", 2)


def make_shared_folder(shell):
    """One of two tasks has finished."""
    (shell.folder / "corpus").mkdir()
    for name in ("a", "b"):
        write_rows(shell.folder / f"corpus/{name}.jsonl", [{"text": f"file_{name}"}])
    shell.run("run", "corpus", "-o", "parts/", *SIM, "--template", "Say {text}", "--shard-files", "0/2")


def make_kept_answers(shell):
    (shell.folder / "pipeline.py").write_text(PIPELINE)
    shell.run("run", "in.jsonl", "-o", "mapped.jsonl", *SIM, "--fn", "pipeline.py:steps", "--seed", 1)
    (shell.folder / "a-step-ran").unlink()
    labels = ["--template", "Say if it is good: {text}", "--choices", "Yes,No"]
    shell.run("run", "in.jsonl", "-o", "labels.jsonl", *SIM, *labels, "--cache", "cache")
    with Pool("echo", engine="sim", cache=shell.folder / "cache") as pool:
        pool.generate("Say it in Python", SamplingParams(logprobs=1))


def make_pool(shell):
    shell.run("keys", "keys", "--add", "ann", "--tenant", "lab", "--allow", "media-urls")
    key = shell.folder / "keys/ann.key"
    served = serve(shell, *STUCK, "--state", "pool", "--key", "keys/broker.key").wait_for_a_worker()
    with Client(served.broker, key=key) as ann, Client(served.broker, key=key.with_name("admin.key")) as admin:
        admin.reload_weights("/", "step-1")
        job = ann.submit(["first a", "", "second b"], SamplingParams(logprobs=1), name="half", metadata=[1, 2, 3])
        wait_until(lambda: job.status()["completed"] == 1)
        ann.open_job("open").add("third c", key="monday")
        shell.run("submit", "in.jsonl", "--name", "file", "--broker", served.broker, "--key", key)
        api = Api(shell, served.running, keys.read(key, "client").token)
        api.when(api.submit([line("x", "fourth d")], window="99999d"), lambda batch: batch.status == "in_progress")
    served.running.stop(signal.SIGTERM)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    with Shell(folder) as shell:
        make_run(shell)
        make_finished_runs(shell)
        make_shared_folder(shell)
        make_kept_answers(shell)
        make_pool(shell)
    for unwanted in [*folder.rglob("logs"), *folder.rglob("__pycache__")]:
        shutil.rmtree(unwanted)
    for name in ("address", "keys/.lock", "pool/broker.db.reserve", *folder.glob("*.state/**/lock")):
        (folder / name).unlink()
