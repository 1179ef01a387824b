"""The options that say which rows to read and what to make of them, for `run` and `submit`."""

import json
from collections.abc import Sequence
from typing import Any

import click

from promptmill import data
from promptmill.data.write.paths import output_format
from promptmill.errors import UsageError
from promptmill.run.folders.choosing import share_for
from promptmill.run.from_options import input_options, request_spec
from promptmill.run.pipeline_spec import PipelineSpec
from promptmill.run.spec import OutputSpec, RunSpec

from .common import PATH, Options, together
from .pipeline_options import with_defaults

_ESCAPES = {"n": "a line break", "t": "a tab", "r": "a carriage return"}


def shard(text: str) -> tuple[int, int]:
    """The value of `--shard` or `--shard-files`."""
    part, slash, parts = text.partition("/")
    if not (slash and part.isdigit() and parts.isdigit()):
        raise ValueError(f"{text!r} is not I/N, such as 0/4")
    return int(part), int(parts)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not KEY=JSON, such as top_k=20")
    try:
        return name, json.loads(value)
    except ValueError:
        raise ValueError(f"{value!r} is not JSON; text needs its own quotes, as in {name}='\"text\"'") from None


option = click.option
request_options = together(
    option(
        "-i",
        "--input-file",
        "input_files",
        multiple=True,
        metavar="PATH",
        help="An input file, under vLLM's name for the option.",
    ),
    option("--prompt", "prompts", multiple=True, metavar="TEXT", help="A prompt, in place of a file. Repeatable."),
    option("--limit", type=int, metavar="N", help="Only the first N rows."),
    option("--shard", type=shard, metavar="I/N", help="Only the rows whose index modulo N is I, within any --limit."),
    option("--dry-run", is_flag=True, help="Show what would be sent, and which rows would fail."),
    option("--format", type=click.Choice(data.FORMATS), help="The input's format. [default: guessed]"),
    option("--encoding", metavar="NAME", help="The input's text encoding, such as cp1252. [default: guessed]"),
    option("--delimiter", metavar="CHAR", help="The character between a table's cells. [default: guessed]"),
    option("--quoting", type=click.Choice(data.QUOTINGS), help="Whether quotes enclose cells, or are text (none)."),
    option(
        "--no-header",
        is_flag=True,
        help="The table's first row is data. Its columns are 1, 2 and so on, and if only one has words, that is "
        "the prompt. A row with another number of cells than most fails.",
    ),
    option(
        "--sheet",
        metavar="NAME",
        help="Which sheet of a workbook, by its name or its number from 1. [default: the only visible one that has "
        "something on it]",
    ),
    option("--column", metavar="NAME", help="The column that holds the prompt, or a part of one, as in a.b[0]."),
    option("--messages-column", metavar="NAME", help="The column that holds a chat, also if it is written as text."),
    option(
        "--turns-column",
        metavar="NAME",
        help="The column that lists a user's turns, to run as one conversation. The parameters apply to every "
        "turn, and an image goes with the first. Not for submit, or with -n above 1.",
    ),
    option("--template", metavar="TEXT", help='The prompt, with columns in braces: "Summarise: {text}".'),
    option("--template-file", type=PATH, help="A file that holds the --template."),
    option("--image-column", metavar="NAME", help="The column that holds an image, its path or its URL."),
    option("--no-images", is_flag=True, help="Go on without the images that the input has."),
    option("--chat/--raw", default=None, help="Send text as a user's turn, or as it is. [default: raw]"),
    option("--system", metavar="TEXT", help="A system message. Implies --chat."),
    option(
        "--system-column",
        metavar="NAME",
        help="The column that holds each row's system message. An empty cell gives none.",
    ),
    option("--system-template", metavar="TEXT", help='A system message with columns in braces: "You are a {role}".'),
    option(
        "--drop-last-answer",
        is_flag=True,
        help="Leave out the assistant's answer at the end of a chat. It stays in the output's `input`.",
    ),
    option(
        "--continue-last-answer",
        is_flag=True,
        help="Have the model go on with the answer at the end of a chat. `text` has only what it adds.",
    ),
    option("--tools", type=PATH, help="A JSON file with a list of tools."),
    option(
        "--tools-column",
        metavar="NAME",
        help="The column that lists each row's tools, which may be bare functions. [default: tools]",
    ),
    option("--choices", metavar="A,B,C", help="Give each row the likeliest of these answers, and their probabilities."),
    option("--choices-column", metavar="NAME", help="The column that lists each row's own --choices."),
    option(
        "--task",
        type=click.Choice(data.TASKS),
        default="generate",
        help="What to do with each row, which gets `text`, an `embedding`, `probs` or a `score`. score reads "
        "`query` and `document(s)`. [default: generate]",
    ),
    option(
        "--lora",
        metavar="PATH",
        help="Run every row with this LoRA adapter. It is refused if it matches none of the model's layers. From "
        "vLLM 0.35, one for the embeddings or lm_head needs --enable-lora-embedding-modules.",
    ),
    option(
        "--truncate-prompt-tokens",
        type=int,
        metavar="N",
        help="Keep a prompt's last N tokens. -1 keeps what fits beside --max-tokens, or three quarters of the "
        "context if that is missing or does not fit.",
    ),
    option(
        "--add-special-tokens/--no-add-special-tokens",
        default=None,
        help="Let the tokenizer add its BOS token. Turn it off if your prompts already start with one. [default: "
        "to raw text, but not to chats]",
    ),
    option(
        "--max-tokens",
        type=int,
        metavar="N",
        help="The most tokens in an answer. [default: to its end, or that of the context]",
    ),
    option("--temperature", type=float, help="The sampling temperature; 0 is greedy. [default: the model's]"),
    option(
        "--top-p", type=float, help="Sample from the likeliest tokens up to this probability. [default: the model's]"
    ),
    option("--seed", type=int, help="Each row gets its own seed, from this and its request."),
    option(
        "-n",
        type=int,
        help="Samples for each prompt. `text` is the first, and `output_tokens` their sum. If one fails, the row "
        "fails, but keeps them all.",
    ),
    option("--stop", multiple=True, metavar="TEXT", help="Stop at this text. Repeatable."),
    option(
        "--json-schema",
        type=PATH,
        help="Answers follow this schema, and are parsed. Or FILE.py:CLASS for a pydantic class, whose validators "
        "run too, except under submit.",
    ),
    option(
        "--param",
        "params",
        type=_assignment,
        multiple=True,
        metavar="KEY=JSON",
        help="Any other sampling parameter, as in top_k=20. Repeatable.",
    ),
    option(
        "--override",
        "overrides",
        type=_assignment,
        multiple=True,
        metavar="KEY=JSON",
        help="A parameter that wins over a row's own. Repeatable.",
    ),
    option("--param-columns", type=_names, metavar="A,B", help="The columns that hold each row's own parameters."),
    option("--keep-columns", type=_names, metavar="A,B", help="The input's columns in the output. [default: all]"),
    option("--fail-on", type=click.Choice(["length"]), help="An answer that is cut off is a failed row."),
)


def spec_from(
    options: Options,
    paths: Sequence[str],
    output: str | None = None,
    pipeline: PipelineSpec | None = None,
    by_file: OutputSpec | None = None,
) -> RunSpec:
    """The input and the requests that the options describe, already checked. A folder's files leave out `output`.

    If `by_file` is an output that suits it, the file is the unit, and none is opened yet.
    """
    paths = [*paths, *options["input_files"]]
    if bool(paths) == bool(options["prompts"]):
        raise UsageError("give either input files (- is standard input) or --prompt")
    request = request_spec(options)
    may_be_parquet = output is not None and (data.is_output_folder(output) or output_format(output) == "parquet")
    read, prompt = input_options({**options, "keeps_types": may_be_parquet}, has_function=bool(options.get("fn")))
    notes: list[str] = []
    share = share_for(paths, read, by_file, notes) if by_file else None
    if share:
        source = data.Input.of_no_files(read, prompt, notes)
    elif paths:
        source = data.Input(paths, read, prompt, output)
    else:
        source = data.Input.of_prompts(options["prompts"], read, prompt)
    if prompt.has_choices and source.is_openai_batch:
        raise UsageError("OpenAI batch lines say what they ask for; leave out --choices")
    source.notes += _escape_notices(options)
    return RunSpec(source, request, pipeline=pipeline and with_defaults(pipeline, request, prompt), share=share)


def _escape_notices(options: Options) -> list[str]:
    """Between ordinary quotes, a shell passes `\\n` on as two characters."""
    typed = {
        "--stop": options["stop"],
        "--prompt": options["prompts"],
        **{f"--{name.replace('_', '-')}": [options[name] or ""] for name in ("template", "system", "system_template")},
    }
    notices = []
    for name, texts in typed.items():
        # In longer texts, the other escapes are more likely LaTeX, as in \times and \right.
        letters = _ESCAPES if name == "--stop" else "n"
        found = [letter for letter in letters for text in texts if f"\\{letter}" in text and "\n" not in text]
        if found:
            notices.append(
                f"{name} has a backslash and the letter {found[0]}, which are taken as typed; "
                f"for {_ESCAPES[found[0]]}, put $ before single quotes in bash or zsh, as in $'\\{found[0]}'"
            )
    return notices
