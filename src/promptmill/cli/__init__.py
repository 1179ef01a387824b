"""The `promptmill` command. It may import every other package, and nothing imports it."""

import importlib
import io
import logging
import os
import re
import sys
import threading
from typing import NoReturn

import click
from tqdm import tqdm

from promptmill.errors import PromptmillError, Terminated, UsageError

from .repeated_options import check_repeats
from .signals import flush_briefly, on_termination
from .terminal import StandardErrorHandler

log = logging.getLogger("promptmill")

# Each is imported when it is used, so that a command starts quickly.
_COMMANDS = {
    "run": "run",
    **dict.fromkeys(("show", "diff"), "review"),
    "tune": "tune",
    **dict.fromkeys(("serve", "broker", "worker"), "serve"),
    "gateway": "gateway",
    **dict.fromkeys(("submit", "results", "cancel", "retry", "delete"), "jobs"),
    **dict.fromkeys(("jobs", "status"), "status"),
    "stop": "stop",
    "cache": "cache",
    "control": "control",
    "keys": "keys",
}
_CONFIGS = {"cc": "compilation", "sc": "speculative", "ac": "attention"}
_SHORT_CONFIG = re.compile(rf"^-({'|'.join(_CONFIGS)})(?=[.=])")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f".{_COMMANDS[cmd_name]}", __name__), cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command:
            check_repeats(command, words, ctx)
        return name, command, words


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.replace("_", "-"),
        "max_content_width": 110,
    },
)
@click.version_option(package_name="promptmill")
def promptmill() -> None:
    """Batch inference on vLLM: any number of prompts on any number of GPUs.

    \b
    Example:
      promptmill run prompts.jsonl -o answers.jsonl --model Qwen/Qwen3-8B
    """


def main() -> NoReturn:
    # tqdm's own lock is made at its first use, and slowly. A signal in that time would end in a traceback.
    tqdm.set_lock(threading.RLock())
    log.addHandler(StandardErrorHandler())
    log.setLevel(logging.INFO)
    on_termination()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    try:
        status = exit_status_of(sys.argv[1:])
    finally:
        flush_briefly()
    os._exit(status)  # a thread may still be waiting for standard input, which would abort a normal exit


def exit_status_of(words: list[str]) -> int:
    """Run the command in this process."""
    try:
        status = promptmill.main([_spelt_out(word) for word in words], prog_name="promptmill", standalone_mode=False)
        lost_output = _flush()
        return int(status or lost_output)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except PromptmillError as error:
        log.error("Error: %s", _naming_the_option(error.message, words))
        return 2 if isinstance(error, UsageError) else 1
    except (click.Abort, KeyboardInterrupt):
        return 130
    except Terminated:
        return 143


def _naming_the_option(message: str, words: list[str]) -> str:
    """A message that the command shares with Python leads with an argument, and the user has typed an option."""
    argument, colon, rest = message.partition(":")
    typed = {word.partition("=")[0].replace("_", "-") for word in words}
    option = f"--{argument.replace('_', '-')}"
    return f"{option}{colon}{rest}" if option in typed else message


def _flush() -> int:
    """Wait for the reader to take the last of the output. Returns 1 if it cannot be written."""
    try:
        sys.stdout.flush()
    except OSError:
        return 1
    return 0


def _spelt_out(word: str) -> str:
    """click would read vLLM's `-cc.mode=3` as a row of one-letter options, with `-o de=3` among them."""
    return _SHORT_CONFIG.sub(lambda found: f"--{_CONFIGS[found[1]]}-config", word)
