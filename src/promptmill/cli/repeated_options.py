"""An option that is given twice with two values. By itself, click takes the last and says nothing."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import click

from promptmill.errors import UsageError

log = logging.getLogger("promptmill")

_ASSIGNMENTS = ("params", "overrides")  # These may be repeated, each time for another key.


class EngineOption(click.Option):
    """As in vLLM, its last value counts. Scripts rely on that, and so does the command that `tune` prints."""


def check_repeats(command: click.Command, words: Sequence[str], parent: click.Context) -> None:
    """Refuse two values for one of the command's options, and warn of two for one of the engine's."""
    if isinstance(command, click.Group):
        if words and (subcommand := command.get_command(parent, words[0])):
            check_repeats(subcommand, words[1:], parent)
        return
    options = [param for param in command.params if isinstance(param, click.Option)]
    parsed = _parsed_as_repeatable(options, words, parent)
    of_the_engine = list(_unknown_options(parsed.args, options))
    for option in options:
        if isinstance(option, EngineOption):
            of_the_engine += _values_of(option, parsed)
        else:
            for repeat in _repeats(_values_of(option, parsed)):
                raise UsageError(f"{repeat}; give only one")
    for repeat in _repeats(of_the_engine):
        log.warning("%s; the last one counts.", repeat)


def _parsed_as_repeatable(options: list[click.Option], words: Sequence[str], parent: click.Context) -> click.Context:
    """Flags and unknown words stay in its `args`. Whatever is wrong with a value is left for the command to refuse."""
    with_values = [option for option in options if not option.is_flag]
    parser = click.Command(None, add_help_option=False)
    parser.params = [click.Option([*each.opts, each.name or ""], type=each.type, multiple=True) for each in with_values]
    return parser.make_context(None, list(words), parent, resilient_parsing=True, ignore_unknown_options=True)


def _values_of(option: click.Option, parsed: click.Context) -> list[tuple[str, Any]]:
    """Each time that the option was given, as a name and a value."""
    flag, values = option.opts[0], parsed.params.get(option.name or "") or ()
    if option.secondary_opts:
        return [(flag, word) for word in parsed.args if word in (*option.opts, *option.secondary_opts)]
    if option.name in _ASSIGNMENTS:
        return [(f"{flag} {key}", value) for key, value in values]
    return [] if option.multiple else [(flag, value) for value in values]


def _unknown_options(words: list[str], known: list[click.Option]) -> Iterator[tuple[str, str]]:
    """Each with its first value. In vLLM, a name that ends in `+` adds to a list."""
    ours = {flag for option in known for flag in (*option.opts, *option.secondary_opts)}
    for word, following in pairwise([*words, ""]):
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        has_value = equals or (following and not following.startswith("--"))
        if flag.startswith("--") and has_value and flag not in ours and not flag.endswith("+"):
            yield flag, value if equals else following


def _repeats(given: Iterable[tuple[str, Any]]) -> Iterator[str]:
    last: dict[str, Any] = {}
    for name, value in given:
        if last.get(name, value) != value:
            yield f"{name} is given twice, as {str(last[name])[:80]!r} and as {str(value)[:80]!r}"
        last[name] = value
