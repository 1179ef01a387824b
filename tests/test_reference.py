"""The docstrings and the help texts, the references that are made from them, and the site."""

import inspect
import pydoc
import re
import runpy
import textwrap
import typing

import click
import pytest

import promptmill
from promptmill import cli, next_token
from tests.support import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/reference"))
NAMES = {name: getattr(promptmill, name) for name in promptmill.__all__}
CLASSES = {name: each for name, each in NAMES.items() if inspect.isclass(each)}
PUBLIC = {
    **NAMES,
    **{f"{name}.{each}": member for name, kind in CLASSES.items() for each, member in SCRIPT["members"](kind).items()},
    "next_token.setup_model": next_token.setup_model,
}
COMMANDS = {context.command_path: context.command for context in SCRIPT["commands"](cli.promptmill, "promptmill")}
LEANS_ON_ANOTHER = re.compile(r"(As|The same|Likewise|See)\b")
# The examples run one after another, in a coroutine, with the names that they take for granted.
PROGRAM = """
import asyncio, os
from promptmill import *

async def main():
    with Pool("echo", engine="sim") as own_pool:
        os.environ["PROMPTMILL_BROKER"] = own_pool.address
        async with AsyncClient() as async_client:
{examples}

asyncio.run(main())
"""


def stands_alone(text):
    """A dataclass with no docstring gets its signature for one, which ends in no full stop."""
    summary = inspect.cleandoc(text or "").partition("\n\n")[0]
    return summary.endswith(".") and not LEANS_ON_ANOTHER.match(summary)


def test_every_public_name_has_a_docstring_whose_first_sentence_stands_alone():
    assert {"Pool.sleep", "AsyncJob.trim", "RequestOutput.outputs", "SamplingParams.clone"} <= PUBLIC.keys()
    assert [name for name, thing in PUBLIC.items() if not stands_alone(thing.__doc__)] == []


def test_a_call_names_each_of_its_options():
    named = {}
    for name, function in PUBLIC.items():
        annotation = getattr(function, "__annotations__", {}).get("options")
        for options in typing.get_args(annotation):
            named |= {(name, key): f"`{key}" in function.__doc__ for key in options.__optional_keys__}
    assert ("Client.chat", "tools") in named
    assert [option for option, is_named in named.items() if not is_named] == []


@pytest.mark.parametrize("name", ["Client.reload_weights", "Pool.sleep", "Job.wait", "Job.add"])
def test_the_help_of_a_blocking_method_has_the_arguments_and_the_docstring_of_its_coroutine(name):
    coroutine = PUBLIC["Async" + name.replace("Pool", "Client")]
    shown = pydoc.plain(pydoc.render_doc(PUBLIC[name]))
    assert all(parameter in shown for parameter in inspect.signature(coroutine).parameters)
    assert coroutine.__doc__.splitlines()[0] in shown
    assert "async " not in shown and "*args" not in shown


def test_every_example_in_a_docstring_runs_and_prints(shell):
    examples = {}
    for name, thing in PUBLIC.items():
        for code in re.findall(r"```python\n(.*?)```", SCRIPT["doc"](thing), re.DOTALL):
            client = "async_client" if name.startswith("Async") else "own_pool"
            code = code.replace('"Qwen/Qwen3-8B"', '"echo", engine="sim"')
            examples.setdefault(thing.__doc__, f"client = {client}\nprint('== {name}')\n{code}")
    program = PROGRAM.format(examples=textwrap.indent("\n".join(examples.values()), " " * 12))
    printed = dict(re.findall(r"^== (.*)\n((?:(?!== ).*\n)*)", shell.python("-c", program).stdout, re.MULTILINE))
    assert len(printed) == len(examples) > 10
    assert [name for name, text in printed.items() if not text.strip() or "Error" in text] == []
    assert "1 rows, 0 failed" in printed["Client.map"]
    assert printed["Client.submit"] == "a One\nb Two\n"


def test_every_command_and_option_has_a_help_text():
    texts = {path: command.help for path, command in COMMANDS.items()}
    for path, command in COMMANDS.items():
        for option in command.params:
            if isinstance(option, click.Option):
                texts[f"{path} {option.opts[0]}"] = (option.help or "").partition("[default")[0].strip()
    assert "promptmill control scale --drain-timeout" in texts
    assert [name for name, text in texts.items() if not stands_alone(text)] == []


def test_the_python_reference_has_every_public_class():
    assert sorted(" ".join(SCRIPT["GROUPS"].values()).split()) == sorted(promptmill.__all__)


def test_the_references_are_current_in_any_terminal_and_environment(monkeypatch):
    for name, value in {"COLUMNS": "40", "PROMPTMILL_BROKER": "ipc://other", "PROMPTMILL_KEY": "other.key"}.items():
        monkeypatch.setenv(name, value)
    committed = {page.name: page.read_text() for page in (ROOT / "docs/reference").iterdir()}
    assert committed == SCRIPT["pages"](), "run scripts/reference"


def test_the_site_builds_with_no_broken_link_and_loads_nothing_from_other_hosts(shell):
    site = shell.folder / "site"
    shell.python("-m", "mkdocs", "build", "--strict", "--config-file", ROOT / "mkdocs.yml", "--site-dir", site)
    assert 'href="docs/run.html"' in (site / "index.html").read_text()
    assert "best_of_n.py.html" in (site / "examples/index.html").read_text()
    assert "promptmill" in (site / "examples/best_of_n.py.html").read_text()
    loads = re.compile(r"""(?:<link[^>]* href=|<\w+[^>]* src=|url\(|@import )["']?((?:https?:)?//[^"')]*)""")
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert [url for file in files for url in loads.findall(file.read_text())] == []
