"""`run --add-model`: the other models that a function calls."""

import os
import shlex

import click

from promptmill.errors import UsageError
from promptmill.worker.supervision.settings import Settings

from .common import Options
from .engine_options import PASS_ON, engine_options, keep_warm_option, settings_from

# These are about the machine. The others, such as a tokenizer or a context's length, are about one model.
_INHERITED = ("engine", "launcher", "gpus", "stall_timeout", "load_timeout", "drain_timeout", "keep_warm")

add_model_option = click.option(
    "--add-model",
    multiple=True,
    metavar="'NAME [OPTION]...'",
    help="With --fn: another model, with its own engine options. Models that need the same GPUs take turns.",
)


@click.command(context_settings=PASS_ON, add_help_option=False)
@click.argument("words", nargs=-1)
@engine_options
@keep_warm_option
def _one_model() -> None:
    """It only parses what one --add-model was given."""


def added_models(options: Options) -> tuple[Settings, ...]:
    """The settings of each, checked before any model loads."""
    if options["add_model"] and not options["fn"]:
        raise UsageError("--add-model goes with --fn, whose calls choose it with model=NAME")
    if options["add_model"] and options["broker"]:
        raise UsageError("--add-model is not an option for --broker, whose pool has its own engines")
    return tuple(_settings_of(text, options) for text in options["add_model"])


def _settings_of(text: str, of_the_run: Options) -> Settings:
    try:
        name, *words = [text] if os.path.isdir(text) else shlex.split(text) or [""]  # noqa: PTH112
        if not name or name.startswith("-"):
            raise UsageError("give a model's name, and then its options")
        with _one_model.make_context("--add-model", ["--model", name, *words]) as context:
            own = context.params
            inherited = {} if own["base_url"] else {each: of_the_run[each] for each in _INHERITED if own[each] is None}
            settings = settings_from(own | inherited, list(own["words"]), will_start=not of_the_run["dry_run"])
        settings.refuse_follower()
    except (ValueError, UsageError, click.UsageError) as error:
        reason = error.format_message() if isinstance(error, click.UsageError) else error
        raise UsageError(f"--add-model {text!r}: {reason}") from None
    return settings
