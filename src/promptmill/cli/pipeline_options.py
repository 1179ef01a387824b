"""What `run --fn` and `run --turns-column` make of the command line."""

from dataclasses import replace
from typing import Any

import click

from promptmill.client.lora import LoRARequest
from promptmill.errors import UsageError
from promptmill.run import user_code
from promptmill.run.functions.function_spec import EXAMPLE, Pipeline
from promptmill.run.spec import Plan

from .common import Options, together

_NEED_A_FUNCTION = {
    "id_column": "--id",
    "concurrency": "--concurrency",
    "row_timeout": "--row-timeout",
    "trace": "--trace",
}
# These say how a row becomes a request, which is the function's job.
_NOT_WITH_A_FUNCTION = (
    *("column", "messages_column", "turns_column", "template", "template_file", "image_column", "param_columns"),
    *("system_column", "system_template", "drop_last_answer", "continue_last_answer", "choices", "choices_column"),
)

function_options = together(
    click.option("--fn", metavar="FILE.py:NAME", help="Run `async def NAME(llm, row)` for each row."),
    click.option("--id", "id_column", metavar="NAME", help="With --fn: the column that identifies a row."),
    click.option("--concurrency", type=int, metavar="N", help="With --fn: the most rows under way."),
    click.option("--row-timeout", type=float, metavar="S", help="With --fn: a row fails after this long."),
)


def pipeline_from(options: Options) -> Pipeline | None:
    """None for a run of one request a row. A function is imported and checked now, before any model loads."""
    settings = options["id_column"], options["concurrency"], options["row_timeout"], options["trace"]
    if options["fn"] is None:
        if options["turns_column"] is not None:
            return Pipeline(None, *settings)
        if given := [flag for name, flag in _NEED_A_FUNCTION.items() if options[name] is not None]:
            raise UsageError(f"{given[0]} goes with --fn or --turns-column")
        return None
    given = [name for name in _NOT_WITH_A_FUNCTION if options[name]] + ["task"] * (options["task"] != "generate")
    if given:
        raise UsageError(f"with --fn the function makes the requests; leave out --{given[0].replace('_', '-')}")
    function = user_code.load(
        "--fn", options["fn"], f"{EXAMPLE}\n\nin pipeline.py is run by --fn pipeline.py:summarise"
    )
    if function is None or isinstance(function, str):
        raise UsageError(f"--fn: {options['fn']} is no function. {EXAMPLE}")
    return Pipeline(function, *settings)


def with_defaults(pipeline: Pipeline, plan: Plan) -> Pipeline:
    """The options for a request become the defaults of the function's calls."""
    recipe = plan.recipe
    defaults: dict[str, Any] = {
        **recipe.params,
        "system": plan.prompt.system,
        "tools": plan.prompt.tools,
        "tokenization_kwargs": recipe.tokenization,
        "lora_request": recipe.adapter and LoRARequest(recipe.adapter[0], 1, recipe.adapter[1]),
        "fail_on": "length" if recipe.fail_on_length else None,
    }
    if recipe.schema is not None:
        defaults["schema"] = recipe.schema
        del defaults["structured_outputs"]
    return replace(pipeline, defaults=defaults, overrides=recipe.overrides)
