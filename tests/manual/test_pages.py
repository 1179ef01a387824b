"""What must hold for every page of the manual."""

import re

import click

from promptmill import cli
from tests.manual.pages import PAGES, anchors, examples, not_run

# These pages' blocks are no examples that a test could run.
NO_EXAMPLES = {
    "CONTRIBUTING.md",  # They run the tests themselves.
    "performance.md",  # They run benchmarks, as do those of the next page.
    "scale.md",
    "reference/python.md",  # They are signatures, and the docstrings' examples, which test_reference.py runs.
    "reference/commands.md",  # They name files and jobs that do not exist, so only their options are checked.
}
ENGINE_OPTIONS = {"--max-model-len", "--max-num-seqs", "--step-ms"}


def test_every_example_is_run_by_some_test():
    assert [(each.section, each.code) for each in not_run() if each.page not in NO_EXAMPLES] == []


def test_every_command_has_only_options_that_exist():
    blocks = [each for each in examples() if each.language == "sh" and each.page != "tutorial.md"]
    ours = [words[1:] for each in blocks for words in each.commands if words[0] == "promptmill"]
    assert len(ours) > 50
    for words in ours:
        context = click.Context(cli.promptmill)
        while isinstance(context.command, click.Group):
            name, *words = words
            context = click.Context(context.command.get_command(context, name), context)
        passed_on = context.command.make_context(name, words).params.get("words", ())
        assert {word for word in passed_on if word.startswith("-")} <= ENGINE_OPTIONS, words


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
