"""After random changes and kills, a run gives what a fresh one gives or is refused, and no answer is gone."""

import os
import random
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from promptmill.client.cache import pruning
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.run.state import State
from tests.support import read_rows, write_rows

# The simulated engine only repeats its prompt. With this, an answer also shows which model and which seed made it.
SIGNING_ENGINE = """
import sys
from pathlib import Path

if "promptmill.worker" in sys.orig_argv:
    from promptmill.worker.engines.sim.engine import SimEngine

    def signed(engine, request_id, body, add=SimEngine._add):
        folders = [engine._model, *(body.lora or ())[1:]]
        files = [path.read_text() for folder in folders for path in sorted(Path(folder).iterdir())]
        body.prompt = f"{''.join(files)}/{engine._options.dtype}/{body.seed} {body.prompt}"
        add(engine, request_id, body)

    SimEngine._add = signed
"""
# It is killed just before its Nth commit to the disk, if it makes that many.
KILLED = """
import os, sys
import promptmill.cli
from promptmill.client.cache.answer_file import AnswerFile

left = int(sys.argv.pop(1))

def dying(commit):
    def wrapped(*given):
        global left
        left -= 1
        return commit(*given) if left >= 0 else os.kill(os.getpid(), 9)
    return wrapped

os.fsync, AnswerFile.add = dying(os.fsync), dying(AnswerFile.add)
promptmill.cli.main()
"""
FUNCTION = """
def helper(text):
    return text + {suffix!r}

def grade(text):
    return helper(text)

async def function(llm, row):
    output = await llm.generate(row["prompt"])
    return {{"graded": [await llm.step(grade, sample.text, thread=True) for sample in output.outputs]}}
"""
MODEL_FILES = ["model/model.safetensors", "model/tokenizer.json", "model/generation_config.json", "model/config.json"]
ADAPTER = "adapter/adapter_model.safetensors"


@dataclass
class Project:
    """A user's folder, and the command that they run in it."""

    folder: Path
    chance: random.Random
    has_function: bool
    rows: list[str] = field(default_factory=lambda: [f"row {number % 5} a b c" for number in range(8)])
    options: dict[str, object] = field(default_factory=lambda: {"--seed": 1, "--max-tokens": 4})
    cache: list[str] = field(default_factory=list)
    is_output_edited: bool = False

    def __post_init__(self):
        for name in [*MODEL_FILES, ADAPTER, "adapter/adapter_config.json"]:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text("{}")
        self.output = self.folder / "out.jsonl"
        self.change_helper()
        self.change_rows()

    def command(self):
        words = ["run", "in.jsonl", "--engine", "sim", "--model", "./model", "--lora", "./adapter", "--step-ms", 0]
        words += [word for option in self.options.items() if option[1] is not None for word in option]
        return [*words, "--fn", "f.py:function"] if self.has_function else words

    def change(self):
        change = getattr(self, self.chance.choice([name for name in dir(self) if name.startswith("change_")]))
        print(change.__name__)
        change()

    def change_rows(self):
        place, row = self.chance.randrange(len(self.rows)), f"row {self.chance.randrange(9)}"
        self.rows = self.chance.choice(
            [[*self.rows, row], [*self.rows[:place], row, *self.rows[place + 1 :]], self.rows[::-1], [row, *self.rows]]
        )
        write_rows(self.folder / "in.jsonl", self.rows)

    def change_parameter(self):
        name, values = self.chance.choice([("--max-tokens", [2, 4, 9]), ("-n", [1, 2, 3]), ("--seed", [1, 2])])
        self.options[name] = self.chance.choice(values)

    def change_model(self):
        if name := self.chance.choice([*MODEL_FILES, None]):
            (self.folder / name).write_text(f'{{"version":{self.chance.randrange(3)}}}')
        else:
            self.options["--dtype"] = self.chance.choice(["float16", "float32"])

    def change_adapter(self):
        (self.folder / ADAPTER).write_text(f"epoch{self.chance.randrange(3)}")

    def change_helper(self):
        (self.folder / "f.py").write_text(FUNCTION.format(suffix="!" * self.chance.randrange(3)))

    def change_output(self):
        if self.output.exists() and self.chance.randrange(2):
            self.output.write_text(self.output.read_text().replace("index", "INDEX", 1))
            self.is_output_edited = True
        else:
            self.output.unlink(missing_ok=True)
            self.is_output_edited = False

    def change_limit(self):
        self.options["--limit"] = self.chance.choice([None, 3, 6])

    def change_shard(self):
        self.options["--shard"] = self.chance.choice([None, "0/2", "1/2"])

    def change_cache(self):
        self.cache = self.chance.choice([[], ["--cache", "cache"], ["--no-cache"]])

    def change_answers(self):
        state = State(self.folder / "out.jsonl.state")
        pruning.shrink_to([state.answers], 0)
        state.answers.close()

    def kept_answers(self):
        kept = set()
        for name in ("out.jsonl.state/answers", "cache"):
            folder = AnswerFolder(self.folder / name)
            kept |= {(name, entry.key, entry.fingerprint) for file in folder.files() for entry in file.entries()}
            folder.close()
        return kept

    def output_bytes(self):
        return self.output.read_bytes() if self.output.exists() else None


def run(shell, words, killed_at=10**6):
    command = [sys.executable, "-B", "-c", KILLED, *map(str, [killed_at, *words])]
    done = subprocess.run(command, cwd=shell.folder, env=shell.env, capture_output=True, text=True)
    print(*words, f"-> {done.returncode}", *[line for line in done.stderr.splitlines() if line[:1] != "{"], sep=" ")
    assert done.returncode in (0, 2, -9) and "Traceback" not in done.stderr
    return done


def run_as_advised(shell, project):
    """Each refusal is answered with the mildest option that it names. Returns what the last try has said."""
    advice = []
    while True:
        words = [*project.command(), "-o", "out.jsonl", *project.cache, *advice]
        before, kept = project.output_bytes(), project.kept_answers()
        done = run(shell, words, project.chance.randrange(12) if project.chance.randrange(2) else 10**6)
        if done.returncode == -9:
            done = run(shell, words)
        assert kept <= project.kept_answers() or "--restart" in advice
        if done.returncode == 0:
            assert "--overwrite" in advice or not project.is_output_edited
            project.is_output_edited = False
            return done.stderr
        assert project.output_bytes() == before
        refusal = done.stderr.splitlines()[-1]
        option = next(
            each for each in ("--update", "--overwrite", "--restart") if each in refusal and each not in advice
        )
        advice = [each for each in advice if (each, option) != ("--update", "--restart")] + [option]


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 2), *(pytest.param(seed, 10, marks=pytest.mark.slow) for seed in range(1, 5))]
)
@pytest.mark.timeout(900)
def test_the_output_is_that_of_a_fresh_run_and_no_answer_is_gone(shell, seed, rounds):
    (shell.folder / "site").mkdir()
    (shell.folder / "site/sitecustomize.py").write_text(SIGNING_ENGINE)
    shell.env["PYTHONPATH"] = os.pathsep.join([str(shell.folder / "site"), *sys.path])
    project = Project(shell.folder, random.Random(seed), has_function=seed % 2 == 1)
    run_as_advised(shell, project)
    for number in range(rounds):
        for _ in range(project.chance.randint(1, 3)):
            project.change()
        before = project.output_bytes()
        if "left as it is" in run_as_advised(shell, project):
            assert project.options["--limit"] and project.output_bytes() == before
            continue
        assert run(shell, [*project.command(), "-o", f"fresh-{number}.jsonl"]).returncode == 0
        assert read_rows(project.output) == read_rows(shell.folder / f"fresh-{number}.jsonl")
        assert "{}" in project.output.read_text(), "the answers should be signed"
