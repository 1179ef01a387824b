"""What `run --fn` and `run --turns-column` make of the command line."""

from typing import Any

import click

from promptmill.checked_options import flag_of
from promptmill.client.lora import LoRARequest
from promptmill.data import PromptOptions
from promptmill.errors import UsageError
from promptmill.run import user_code
from promptmill.run.pipeline_spec import EXAMPLE, PipelineSpec
from promptmill.run.request_spec import RequestSpec

from .common import Options, together

_NEED_A_FUNCTION = ("id", "concurrency", "row_timeout", "trace")
# These say how a row becomes a request, which is the function's job.
_NOT_WITH_A_FUNCTION = (
    *("column", "messages_column", "turns_column", "template", "template_file", "image_column", "param_columns"),
    *("system_column", "system_template", "drop_last_answer", "continue_last_answer", "choices", "choices_column"),
)

function_options = together(
    click.option("--fn", metavar="FILE.py:NAME", help="Run `async def NAME(llm, row)` for each row."),
    click.option(
        "--id", metavar="NAME", help="With --fn: the column that identifies a row. A repeated value is refused."
    ),
    click.option("--concurrency", type=int, metavar="N", help="With --fn or --turns-column: the most rows under way."),
    click.option(
        "--row-timeout",
        type=float,
        metavar="S",
        help="With --fn or --turns-column: a row fails after this long. Waiting for its turn does not count.",
    ),
)


def pipeline_from(options: Options) -> PipelineSpec | None:
    """None for a plain run. A function is imported and checked now, before any model loads."""
    if options["fn"] is None:
        if options["turns_column"] is not None:
            return PipelineSpec.among(options, overrides={})
        if given := [name for name in _NEED_A_FUNCTION if options.get(name) is not None]:
            raise UsageError(f"{flag_of(given[0])} goes with --fn or --turns-column")
        return None
    given = [name for name in _NOT_WITH_A_FUNCTION if options[name]] + ["task"] * (options["task"] != "generate")
    if given:
        raise UsageError(f"with --fn the function makes the requests; leave out {flag_of(given[0])}")
    function = user_code.load(
        "--fn", options["fn"], f"{EXAMPLE}\n\nin pipeline.py is run by --fn pipeline.py:summarise"
    )
    if function is None or isinstance(function, str):
        raise UsageError(f"--fn: {options['fn']} is no function. {EXAMPLE}")
    return PipelineSpec.among(options, function=function, overrides={})


def with_defaults(pipeline: PipelineSpec, request: RequestSpec, prompt: PromptOptions) -> PipelineSpec:
    """The options for a request become the defaults of the function's calls."""
    defaults: dict[str, Any] = {
        **request.params,
        "system": prompt.system,
        "tools": prompt.tools,
        "tokenization_kwargs": request.tokenization,
        "lora_request": request.adapter and LoRARequest(request.adapter[0], 1, request.adapter[1]),
        "fail_on": request.fail_on,
    }
    if request.answer_schema is not None:
        defaults["schema"] = request.answer_schema
        del defaults["structured_outputs"]
    return pipeline.model_copy(update={"defaults": defaults, "overrides": request.overrides})
