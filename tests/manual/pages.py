"""Reads the manual's pages, and says which of their examples a test runs.

A section is named as a link would name it, as in "deploy.md#slurm", and ends at the next heading of any level.
"""

import ast
import functools
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    section: str
    language: str
    code: str

    @property
    def page(self):
        return self.section.partition("#")[0]

    @property
    def commands(self):
        """The words of each line of a shell block, up to its first pipe."""
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line.partition(" | ")[0], comments=True))]

    def replace(self, old, new):
        """Fails if the page no longer says `old`, so that no test goes on with a swap that does nothing."""
        assert old in self.code, f"{self.section} does not say {old!r}"
        return Block(self.section, self.language, self.code.replace(old, str(new)))

    def simulated(self):
        """With the simulated engine in place of the model's."""
        code = re.sub(r"--model \S+", r"\g<0> --engine sim --step-ms 1", self.code)
        code = re.sub(r'\bPool\("[^"]*"', r'\g<0>, engine="sim", step_ms=1', code)
        assert code != self.code, f"{self.section} names no model"
        return Block(self.section, self.language, code)

    def run(self, shell, *arguments, before="", **variables):
        """Runs it in the shell's folder, after the code in `before`, and returns what it printed."""
        program = [sys.executable, "-c"] if self.language == "python" else ["bash", "-euo", "pipefail", "-c"]
        path = os.pathsep.join([str(Path(sys.executable).parent), shell.env["PATH"]])
        done = subprocess.run(
            [*program, before + self.code, *map(str, arguments)],
            cwd=shell.folder,
            env=shell.env | {"PATH": path} | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def anchors(page):
    return [anchor_of(title) for title, _, _ in _HEADING_OR_BLOCK.findall(page.read_text()) if title]


@functools.cache
def all_blocks():
    found = []
    for page in PAGES:
        section = name = str(page.relative_to(DOCS if page.is_relative_to(DOCS) else ROOT))
        for title, language, code in _HEADING_OR_BLOCK.findall(page.read_text()):
            if title:
                section = f"{name}#{anchor_of(title)}"
            else:
                found.append(Block(section, language, code))
    return found


def examples(section=None):
    """The blocks of shell or Python in a section, or in the whole manual."""
    return [each for each in all_blocks() if each.language in ("sh", "python") and section in (None, each.section)]


def runs(section, *names):
    """Declares that a test runs examples of a section, and passes them to it as arguments.

    Give a name for each of the section's examples in turn, or `None` for one that another test runs:

        @runs("deploy.md#ray", "program", None)
        def test_the_program_scales_its_pool(shell, program): ...

    Write the arguments out, since `not_run` reads them from the source.
    """
    named = _named(section, names)
    return pytest.mark.parametrize(list(named), [pytest.param(*named.values(), id=section)])


@functools.cache
def not_run():
    """The examples that no test both asks for and uses. This reads the source, so it sees tests that are left out."""
    used = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        if "@runs(" in (source := path.read_text()):
            for test in ast.parse(source).body:
                if isinstance(test, ast.FunctionDef) and test.name.startswith("test_"):
                    used.update(_used_by(test))
    return [each for each in examples() if each not in used]


def _named(section, names):
    blocks = examples(section)
    assert len(blocks) == len(names), f"{section} has {len(blocks)} examples, and its test expects {len(names)}"
    return {name: block for name, block in zip(names, blocks, strict=True) if name}


def _used_by(test):
    mentioned = {node.id for statement in test.body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    for decorator in test.decorator_list:
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "runs":
            section, *names = map(ast.literal_eval, decorator.args)
            yield from (block for name, block in _named(section, names).items() if name in mentioned)
