"""The manual's examples, with the simulated engine in place of the model, and loopback in place of other machines."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import textwrap

import click
import pandas
import pytest

from promptmill import Client, cli
from tests.data.workbooks import workbook
from tests.gateway.rig import ANY_PORT, Api, ask, line, said, serve
from tests.support import ROOT, Shell, read_rows, ready_workers, texts, wait_until, write_rows

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
# The examples in these have tests of their own.
NOT_RUN_HERE = {DOCS / f"{name}.md" for name in ("tutorial", "api", "keep-warm", "recipes")}
NOT_RUN_HERE |= set(DOCS.glob("reference/**/*.md"))

# Sections whose commands need a cluster manager or a real model, with the tests that stand for them.
ELSEWHERE = {
    "deploy.md#slurm": "tests/deploy/test_slurm.py",
    "deploy.md#a-slurm-array": "tests/deploy/test_slurm_array.py",
    "deploy.md#ray": "tests/deploy/test_ray.py",
    "deploy.md#compose": "tests/deploy/test_compose.py",
    "deploy.md#kubernetes": "tests/deploy/test_kubernetes.py",
    "labels.md#lm-evaluation-harness": "tests/drop_in/test_lm_eval.py",
}
# Sections whose commands build on each other. `follows` adds them.
FOLLOWED = set()

# What the fragments take for granted.
PRELUDE = """
import asyncio, os
from promptmill import *
address, prompt, prompts, ids, params = os.environ["PROMPTMILL_BROKER"], "a b", ["a b", "c"], [1, 2], SamplingParams()
pool = Client()
"""
# What each page's Python prints. The simulated engine repeats the prompt.
PRINTS = {
    "python.md#python": r"The capital of France is\n",
    "python.md#live-calls": r"Name a colour\.\n",
    "python.md#stored-jobs": r"1 a b\n2 c\n",
    "python.md#controls": r"step-100\n",
    "python.md#asyncclient": r"(a ?\n)?a b\n",
    "python.md#coming-from-vllmllm": r"The capital of France is\n",
    "pipelines.md#pipelines": r".*What is the topic of this\? Why is the sky .*",
    "pipelines.md#agent-libraries": r"MapResult\(1 rows, 0 failed.*'result': 'Do you have apples\?'.*",
    "http.md#http-openais-api-metrics-and-the-dashboard": r"",
    "looking.md#from-python": r".*\nfinished 2 0 \{\}\n2 1\n",
    "labels.md#in-python": r"(Yes|No) \{'Yes': \S+, 'No': \S+\} \S+\n-\S+ (True|False) 1\n",
}


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def parts(page):
    """Its headings and its blocks of code, in order."""
    return re.findall(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(language):
    """Each with its section, named as a link would name it."""
    for page in (page for page in PAGES if page not in NOT_RUN_HERE):
        section = page.name
        for title, its_language, code in parts(page):
            if title:
                section = f"{page.name}#{anchor_of(title)}"
            elif its_language == language:
                yield section, code


COMMANDS = [
    (section, words)
    for section, code in blocks("sh")
    if "python -m benchmarks" not in code
    for each in code.replace("\\\n", " ").splitlines()
    if (words := shlex.split(each.partition(" | ")[0], comments=True))
]


def follows(section):
    """Gives a test the section's commands, without the program's name, as `commands`."""
    FOLLOWED.add(section)
    commands = [words[1:] for its_section, words in COMMANDS if its_section == section]
    return pytest.mark.parametrize("commands", [commands], ids=[section])


def here(words):
    """The same command, for this machine. A broker takes any port, and writes its address to a file."""
    swaps = {"--bind": "tcp://127.0.0.1:*", "--broker": "file:address", "--http": ANY_PORT}
    swaps["--master-addr"] = "127.0.0.1"
    words = [swaps.get(before, word) for before, word in zip(["", *words], words, strict=False)]
    if words[0] in ("serve", "broker"):
        words += ["--bind", swaps["--bind"], "--address-file", "address"]
    return [*words, "--engine", "sim", "--step-ms", "1"] if "--model" in words else words


def add_inputs(folder):
    write_rows(folder / "prompts.jsonl", ["a b"])
    write_rows(folder / "batch.jsonl", [line("a", "a b")])
    write_rows(folder / "requests.jsonl", [line("a", "a b")])
    write_rows(folder / "interviews.jsonl", [{"turns": ["c", "a b"]}])
    write_rows(folder / "searches.jsonl", [{"query": "a", "documents": ["c", "a b"]}])
    (folder / "tickets.xlsx").write_bytes(workbook(March=[["question"], ["a b"]]))
    (folder / "reviews.csv").write_text("review\na b\n")
    pandas.DataFrame({"text": ["a b"]}).to_parquet(folder / "texts.parquet")
    function = "async def longest_of_four(llm, row):\n    return {'text': (await llm.chat(row['prompt'])).text}"
    (folder / "pipeline.py").write_text(function)
    for name, moods in (("moods.jsonl", ["good", "bad"]), ("moods-2.jsonl", ["good", "good"])):
        write_rows(folder / name, [{"index": index, "choice": mood} for index, mood in enumerate(moods)])
    (folder / "corpus").mkdir()
    write_rows(folder / "corpus" / "texts.jsonl", [{"text": "a b"}])
    (folder / "checkpoints" / "step-100").mkdir(parents=True)


@pytest.fixture
def shell(shell):
    add_inputs(shell.folder)
    shell.env["PROMPTMILL_BROKER"] = "file:address"
    return shell


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """One pool for all the examples that take one for granted."""
    with Shell(tmp_path_factory.mktemp("pool")) as shell:
        add_inputs(shell.folder)
        yield serve(shell, "--step-ms", 1, "--allow-controls").wait_for_a_worker()


def answers(shell):
    return [row["text"] for row in read_rows(shell.folder / "answers.jsonl")]


def curl(api, words):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    words = [word.replace("http://127.0.0.1:8000", api.url).replace("/checkpoints", "checkpoints") for word in words]
    return json.loads(subprocess.check_output(["curl", "--noproxy", "*", "--silent", "--fail", *words]))


@follows("folders.md#a-folder-of-files-on-many-machines")
def test_a_folder_is_rewritten(shell, commands):
    shell.call(*here(*commands))
    assert "has 1 of 1 file." in shell.call("show", "rewritten/").stdout


@follows("folders.md#several-tasks")
def test_two_tasks_fill_a_folder(shell, commands):
    *_, shown = (shell.call(*here(words)) for words in commands)
    assert "has 1 of 1 file." in shown.stdout


@follows("looking.md#what-has-finished-so-far")
def test_an_output_is_shown(shell, commands):
    assert "That is 1 of 2 rows" in shell.call(*commands[0]).stdout


@follows("looking.md#what-an-edit-has-changed")
def test_two_outputs_are_compared(shell, commands):
    assert "share 2 rows, and 1 changed" in shell.call(*commands[0]).stdout


@follows("commands.md#a-pool-that-keeps-running")
def test_a_job_is_submitted_and_fetched(shell, commands):
    serving, submit, results, status = map(here, commands)
    shell.start(*serving)
    assert shell.run(*submit).stdout == "nightly\n"
    shell.run(*results)
    assert answers(shell) == ["a b"]
    assert re.search(r"nightly .* finished", shell.run(*status).stdout)


@follows("commands.md#several-machines")
def test_a_run_uses_a_broker_and_a_worker_that_were_started_apart(shell, commands):
    keys, broker, worker, run = map(here, commands)
    shell.run(*keys)
    shell.start(*broker)
    shell.start(*worker)
    shell.run(*run)
    assert answers(shell) == ["a b"]


@follows("security.md#a-pool-with-keys")
def test_a_key_lets_its_owner_in_until_it_is_revoked(shell, commands):
    keys, add, serving, worker, submit, revoke = map(here, commands)
    shell.run(*keys)
    assert re.search(r"alice +client +research", shell.run(*add).stdout)
    for name in ("worker.key", "alice.key"):
        shutil.copy(shell.folder / "keys" / name, shell.folder)
    shell.start(*worker)
    assert Api(shell, shell.start(*serving)).http.get("/v1/models").status_code == 401
    name = shell.run(*submit).stdout.strip()
    with Client(f"file:{shell.folder / 'address'}", key=shell.folder / "keys" / "admin.key") as admin:
        assert texts(admin.job(f"research/{name}").results()) == ["a b"]
        wait_until(lambda: len(ready_workers(admin)) == 2)
    assert "alice" not in shell.run(*revoke).stdout


@follows("starting.md#a-model-on-several-nodes")
def test_two_nodes_make_one_worker(shell, commands):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1] - 1  # The simulated engine uses only the port after it.
    for words in commands:
        shell.start(*here(words), "--master-port", port)
    with Client(f"file:{shell.folder / 'address'}") as client:
        assert texts(client.generate("a b")) == ["a b"]
        assert len(ready_workers(client)) == 1


@follows("http.md#http-openais-api-metrics-and-the-dashboard")
def test_each_way_to_start_a_gateway_answers_a_chat(shell, commands):
    for number, words in enumerate(map(here, commands)):
        state = ["--state", f"{number}.state"] if words[0] == "serve" else []
        api = Api(shell, shell.start(*words, *state)).wait_for_a_worker()
        reply = api.openai.chat.completions.create(**ask("a b", model=api.openai.models.list().data[0].id))
        assert reply.choices[0].message.content == "a b"


@follows("http.md#live-requests")
def test_curl_gets_a_live_answer(api, commands):
    chat, _needs_a_real_model = commands
    assert curl(api, chat)["choices"][0]["message"]["content"] == "Name a colour."


@follows("http.md#controls")
def test_curl_replaces_the_weights(api, commands):
    replies = [curl(api, words) for words in commands]
    assert replies == [{"status": "paused"}, {"status": "reloaded", "version": "step-100"}, {"status": "resumed"}]


@follows("troubleshooting.md#some-rows-failed")
def test_a_row_that_was_cut_off_gets_more_tokens(shell, commands):
    first, retry = map(here, commands)
    write_rows(shell.folder / "prompts.jsonl", prompts := ["a b", " ".join(["word"] * 201)])
    assert "1 row done, 1 failed" in shell.run(*first, status=3).stderr
    shell.run(*retry)
    assert answers(shell) == prompts


@follows("reuse.md#resuming-and-reusing-answers")
def test_an_update_runs_only_the_new_row(shell, commands):
    (update,) = map(here, commands)
    shell.run(*[word for word in update if word != "--update"])
    write_rows(shell.folder / "prompts.jsonl", ["c", "a b"])
    assert "1 answer was reused" in shell.run(*update).stderr
    assert answers(shell) == ["c", "a b"]


@follows("reuse.md#the-cache-folder")
def test_a_cache_is_counted_and_keeps_what_is_new_and_small(shell, api, commands):
    shell.run("run", "prompts.jsonl", "-o", "answers.jsonl", "--broker", api.broker, "--cache", "shared-cache")
    count, prune = commands
    assert shell.run(*count).stdout.startswith("1 answer in")
    assert shell.run(*prune).stdout.startswith("Removed 0. 1 answer in")


def standing_alone(name):
    return [
        words[1:]
        for section, words in COMMANDS
        if words[:2] == ["promptmill", name] and section not in FOLLOWED | ELSEWHERE.keys()
    ]


@pytest.mark.parametrize("words", standing_alone("run"), ids=" ".join)
def test_a_run_writes_its_answer(shell, words):
    printed = shell.run(*here(words)).stdout
    if "--dry-run" in words:
        assert "Good or bad? a b" in printed
        return
    if "--sample" in words:
        assert "output: Sum this up: a b" in printed
        return
    output = shell.folder / words[words.index("-o") + 1]
    read = {".parquet": pandas.read_parquet, ".csv": pandas.read_csv}.get(
        ".parquet" if "parquet" in words else output.suffix
    )
    (row,) = read(output).to_dict("records") if read else read_rows(output)
    if "embed" in words:
        assert any(row["embedding"])
    elif "score" in words:
        assert list(row["ranks"]) == [2, 1]
    elif "--choices" in words:
        assert row["choice"] in words[words.index("--choices") + 1].split(",")
        assert sum(row["probs"].values()) == pytest.approx(1)
    else:
        assert (said(row) if "custom_id" in row else row["text"]).endswith("a b")


@pytest.mark.parametrize("words", standing_alone("tune"), ids=" ".join)
def test_tune_prints_a_command_to_run(shell, words):
    assert f"promptmill run {words[1]} " in shell.run(*here(words)).stdout


@pytest.mark.parametrize(
    ("section", "code"), [pytest.param(*each, id=each[0]) for each in blocks("python") if each[0] not in ELSEWHERE]
)
def test_python_prints_its_answer(shell, api, section, code):
    shell.env["PROMPTMILL_BROKER"] = api.broker
    code = re.sub(r'\b(Pool|LLM)\("[^"]*"', r'\g<0>, engine="sim"', code).replace("sleep(5)", "sleep(0.05)")
    code = code.replace("http://127.0.0.1:8000", api.url).replace(', tool_call_parser="hermes"', "")
    if code.startswith("async "):
        code = f"async def main():\n{textwrap.indent(code, '    ')}\nasyncio.run(main())"
    wide = "import pandas; pandas.set_option('display.max_colwidth', None, 'display.max_columns', None)\n"
    printed = shell.python("-c", PRELUDE + wide * ("to_pandas" in code) + code).stdout
    assert re.fullmatch(PRINTS.get(section, r".*\S.*"), printed, re.DOTALL), printed
    if "client.batches" in code:
        assert [said(row) for row in read_rows(shell.folder / "answers.jsonl")] == ["a b"]


def test_every_command_in_the_docs_is_run_somewhere():
    assert all((ROOT / path).exists() for path in ELSEWHERE.values())
    assert PRINTS.keys() <= {section for section, _ in blocks("python")}
    alone = standing_alone("run") + standing_alone("tune")
    for section, words in COMMANDS:
        if (DOCS / section.partition("#")[0]).exists():
            assert section in FOLLOWED | ELSEWHERE.keys() or words[1:] in alone, (section, words)


def test_every_command_has_only_options_that_exist():
    ours = [words[1:] for _, words in COMMANDS if words[0] == "promptmill"]
    assert len(ours) > 20
    for name, *words in ours:
        command = cli.promptmill.get_command(click.Context(cli.promptmill), name)
        passed_on = command.make_context(name, words).params.get("words", ())
        assert {word for word in passed_on if word.startswith("-")} <= {"--max-model-len"}, words


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in [anchor_of(title) for title, _, _ in parts(target)], (page.name, anchor)
