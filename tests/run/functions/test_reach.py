"""A step's digest changes with all that it can reach, and with nothing else."""

import importlib
import json
import os
import subprocess
import sys
import threading
from functools import partial

import pytest

from promptmill import UsageError
from promptmill.run.functions.reach import libraries
from promptmill.run.functions.reach.graph import Reach, digest_of_reach

# Each program defines `step`. The edit is to put 2 in place of 1 at the `@@`.
PROGRAMS = {
    "body": "def step(): return @@",
    "global": "LIMIT = @@\ndef step(): return LIMIT",
    "default": "CUT = @@\ndef step(cut=CUT): return cut",
    "keyword default": "def step(*, cut=@@): return cut",
    "helper of a helper": "def a(): return @@\ndef b(): return [a() for _ in 'x']\ndef step(): return b()",
    "circle": "def a(n): return step(n - @@)\ndef step(n): return n and a(n)",
    "closure": "def make(n): return lambda: n\nstep = make(@@)",
    "swapped closures": "def make(n): return lambda: n\na, b = make(@@), make(3 - @@)\ndef step(): return a() - b()",
    "partial": "import functools\ndef f(a, b): ...\nstep = functools.partial(f, b={'x', 'y', @@})",
    "method": "class A:\n def other(self): return @@\n def f(self): return self.other()\nstep = A().f",
    "method of a dict": "step = {'a': @@}.get",
    "state": "class A:\n def __call__(self): ...\nstep = A()\nstep.me, step.n = step, @@",
    "slots": "class A:\n __slots__ = ('n',)\na = A()\na.n = @@\ndef step(): return a",
    "base class": "import abc\nclass A(abc.ABC):\n N = @@\nclass B(A):\n def f(self): super().f()\nstep = lambda: B()",
    "property": "class A:\n @property\n def n(self): return @@\n @staticmethod\n def f(): ...\ndef step(): A().n",
    "cached property": "import functools\nclass A:\n @functools.cached_property\n def n(_): return @@\nstep = A",
    "own decorator": "import functools\ndef d(f): return functools.wraps(f)(lambda: f() + @@)\n@d\ndef step(): ...",
    "lru_cache": "import functools\n@functools.cache\ndef f(): return @@\ndef step(): return f()",
    "contextmanager": "import contextlib\n@contextlib.contextmanager\ndef f(): yield @@\ndef step(): return f()",
    "singledispatch": "import functools\n@functools.singledispatch\ndef step(x): ...\nstep.register(int, lambda x: @@)",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass A:\n f: object = lambda: 0\n n: int = @@\nstep = A",
    "enum": "import enum\nclass E(enum.Enum):\n A = @@\n B = 5\nALL = {E.A, E.B}\ndef step(): return ALL",
    "named tuple": "import typing\nclass A(typing.NamedTuple):\n n: int = @@\ndef step(): return A()",
    "generic": "import typing\nT = typing.TypeVar('T')\nclass A(typing.Generic[T]):\n N = @@\ndef step(): A[int]()",
    "pydantic field": "import pydantic as p\nclass A(p.BaseModel):\n n: int = p.Field(5, gt=@@)\n"
    "class B(p.BaseModel):\n a: list[A] | None = None\ndef step(): return B()",
    "pydantic validator": "import pydantic as p\nclass A(p.BaseModel):\n n: int\n m: int\n @p.field_validator('n')\n"
    " @classmethod\n def v(cls, n): return n + @@\na = A(n=1, m=2)\ndef step(): return a",
    "table of functions": "def a(): return @@\ndef b(): ...\nALL = {'x': {a, b, len}}\ndef step(): return ALL",
    "set in the code": "def step(x): return x in {'a', 'b', 'c', 'd', '@@'}",
    "order of a dict": "D = {@@: 0, 3 - @@: 0}\ndef step(): return list(D)",
    "pattern": "import re\nP = re.compile('@@')\ndef step(): return P",
    "array": "import numpy\nA = numpy.zeros((300, 300)).T\nA[150, 7] = @@\ndef step(): return A",
    "pandas": "import pandas\nF = pandas.DataFrame({'a': ['x', 'y@@'], 'b': [{1}, None]})\ndef step(): return F",
    "polars": "import polars\nF = polars.DataFrame({'a': ['x', 'y@@']})\ndef step(): return F",
    "arrow": "import pyarrow\nF = pyarrow.table({'a': ['x', None, 'y@@']})\ndef step(): return F",
    "random": "from random import random\nfrom os import environ\ndef step(): return random(), environ, @@",
    "data beside a handle": "import sqlite3, threading\nclass A:\n def close(self): ...\na = A()\n"
    "a.db, a.lock, a.n = sqlite3.connect(':memory:'), threading.Lock(), @@\ndef step(): return a",
}
PRINT_DIGESTS = """
import json, sys
from promptmill.run.functions.reach.graph import digest_of_reach
digests = {}
for name, source in json.load(sys.stdin).items():
    names = {"__name__": "__main__"}
    exec(compile("\\n\\nUNUSED = object()\\n" + source, "elsewhere.py", "exec"), names)
    digests[name] = digest_of_reach(names["step"]).hex()
print(json.dumps(digests))
"""


def step_of(source):
    names = {"__name__": "pipeline"}
    exec(source, names)
    return names["step"]


def digest(source, number=1):
    return digest_of_reach(step_of(source.replace("@@", str(number)))).hex()


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_edit_changes_the_digest(name):
    assert digest(PROGRAMS[name]) == digest(PROGRAMS[name]) != digest(PROGRAMS[name], 2)


def test_another_process_with_other_lines_paths_and_hash_seed_gets_the_same_digests():
    sources = {name: source.replace("@@", "1") for name, source in PROGRAMS.items()}
    command, env = [sys.executable, "-c", PRINT_DIGESTS], os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(command, input=json.dumps(sources), env=env, text=True)
    assert json.loads(printed) == {name: digest(source) for name, source in sources.items()}


@pytest.mark.slow
def test_a_tensor_counts_by_its_content():
    source = "import torch\nT = torch.tensor([0, @@], dtype=torch.bfloat16)\ndef step(): return T"
    assert digest(source) == digest(source) != digest(source, 2)


@pytest.fixture
def write_package(tmp_path, monkeypatch):
    def forget():
        for name in ("own_tools", "own_tools.grading"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def write(used, unused):
        forget()
        (tmp_path / "own_tools/grading.py").write_text(f"N = {used}\ndef grade(): return N\ndef other(): {unused}")

    (tmp_path / "own_tools").mkdir()
    (tmp_path / "own_tools/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    forget()


@pytest.mark.parametrize(
    ("source", "reaches_all"),
    [
        ("from own_tools.grading import grade\ndef step(): return grade()", False),
        ("import own_tools.grading\ndef step(): return own_tools.grading.grade()", False),
        ("def step():\n from own_tools.grading import grade\n return grade()", False),
        ("def step():\n import own_tools.grading as g\n return [g.grade() for _ in 'x']", False),
        ("def step(name):\n from own_tools import grading as g\n return getattr(g, name)()", True),
        ("from own_tools import grading\ndef step(name): return getattr(grading, name)()", True),
    ],
)
def test_of_the_users_own_modules_only_what_it_reaches_counts(write_package, source, reaches_all):
    digests = []
    for used, unused in [(1, "return 1"), (2, "return 1"), (1, "return 2")]:
        write_package(used, unused)
        digests.append(digest(source))
    assert digests[0] != digests[1]
    assert (digests[0] != digests[2]) == reaches_all


@pytest.mark.parametrize(
    "source", ["import yaml\ndef step(): yaml.dump", "from yaml import dump as step", "def step(): import yaml"]
)
def test_an_installed_package_counts_by_its_version(source, monkeypatch):
    assert libraries.version_of("yaml.loader") == importlib.metadata.version("PyYAML")
    before = digest(source)
    monkeypatch.setattr(libraries, "_installed_version", lambda package: "99")
    assert digest(source) != before


@pytest.mark.parametrize(
    "handle",
    [
        "sqlite3.connect(':memory:', timeout=@@)",
        "threading.Semaphore(@@)",
        "httpx.Client(timeout=@@)",
        "openai.OpenAI(api_key='@@').chat",
        "tempfile.TemporaryFile(prefix='@@')",
    ],
)
def test_a_handle_counts_by_its_type(handle):
    source = f"import {handle.partition('.')[0]}\nHANDLE = {handle}\ndef step(): return HANDLE"
    assert digest(source) == digest(source, 2) != digest("HANDLE = 1\ndef step(): return HANDLE")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("ROWS = (n for n in 'ab')\ndef f(): return ROWS\ndef step(): f()", "ROWS, which is a generator"),
        ("import mmap\nALL = {'a': mmap.mmap(-1, 9)}\ndef step(): return ALL", "ALL, which has a mmap"),
        ("def f(name): return globals()[name]\ndef step(): f('a')", r"f, which has a call of globals\(\)"),
        ("import importlib\ndef step(task): importlib.import_module(task)", r"a call of import_module\(\)"),
        ("from importlib import import_module\ndef step(task): import_module(task)", r"a call of import_module\(\)"),
        ("def step(task): __import__(task)", r"a call of __import__\(\)"),
    ],
)
def test_what_cannot_be_hashed_is_refused_by_name(source, said):
    with pytest.raises(UsageError, match=said):
        digest(source)


@pytest.mark.parametrize(("call", "counts"), [("eval(f(text, 1))", True), ("exec(f(text), {})", False)])
def test_the_files_imports_count_only_for_a_text_that_can_name_them(call, counts):
    source = f"def step(text, f): return {call}"
    assert (digest(f"from math import sqrt\n{source}") != digest(f"from cmath import sqrt\n{source}")) == counts


def test_a_caller_may_give_up_on_large_data():
    with pytest.raises(UsageError, match="more than 100,000 bytes"):
        digest_of_reach(partial(len, [str(number) for number in range(100_000)]), most_bytes=100_000)


class Table:
    hashed = threading.local()  # which no digest looks into

    def __getstate__(self):
        Table.hashed.times += 1

    def look_up(self, text): ...


TABLE = Table()


@pytest.mark.parametrize(
    "make",
    [
        lambda table, text: lambda: TABLE.look_up(text),
        lambda table, text: lambda: table.look_up(text),
        lambda table, text: partial(Table.look_up, table, text),
        lambda table, text: partial(table.look_up, text=text),
    ],
)
def test_what_rows_share_is_hashed_once_and_gives_the_digest_that_a_first_row_would(make):
    Table.hashed.times, reach, table = 0, Reach(), Table()
    digests = [reach.of_function(make(table, f"text {row}"), row).digest for row in range(2000)]
    assert Table.hashed.times == 1 and len(set(digests)) == 2000
    assert digests[-1] == digest_of_reach(make(table, "text 1999"))


def test_what_one_row_has_captured_is_hashed_at_each_call():
    reach, turns = Reach(), []

    def count():
        return len(turns)

    before = reach.of_function(count, row=0).digest
    turns.append("more")
    assert reach.of_function(count, row=0).digest != before
