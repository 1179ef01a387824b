"""The public surface, as one line for each fact that a user's program may rely on.

`python -m tests.promises.surface` adds what is new to the record. It never removes a line.
"""

import dataclasses
import enum
import inspect
import json
import re
import tempfile
import typing
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import promptmill
from promptmill import cli, data, next_token
from promptmill.gateway.app import PARTS
from promptmill.protocol.job_status import JobState
from promptmill.protocol.messages import WorkerState
from promptmill.worker.engines.sim.engine import SimOptions
from tests.gateway.rig import line, serve
from tests.promises.codes import codes_in_the_source, source_files
from tests.support import SIM, Shell, read_rows, wait_until, write_rows

RECORD = Path(__file__).with_name("surface.txt")
SHOWN_BASES = (Exception, ValueError, TimeoutError, dict)
MADE_BY_USERS = ("Pool", "LLM", "Client", "AsyncClient", "LoRARequest", "StructuredOutputsParams")


def surface(shell):
    facts = [*python(), *commands(cli.promptmill, "promptmill"), *of_a_pool(shell), *of_a_run(shell)]
    facts += [f"route {method} {r.path}" for part in PARTS for r in part.router.routes for method in r.methods]
    facts += [f"error code {code}" for code in codes_in_the_source()]
    facts += [f"worker state {state}" for state in typing.get_args(WorkerState)]
    facts += [f"job state {state}" for state in typing.get_args(JobState)]
    facts += [f"simulated engine option {name}" for name in SimOptions.model_fields]
    facts += [
        f"variable {name}" for path in source_files() for name in re.findall("PROMPTMILL_[A-Z]+", path.read_text())
    ]
    # The dashboard's own routes change with its page.
    return {fact for fact in facts if "/dashboard/" not in fact}


def python():
    yield from parameters("next_token.setup_model", next_token.setup_model)
    yield from parameters("next_token.infer_next_token", next_token.InferNextToken.__call__)
    for name in promptmill.__all__:
        kind = getattr(promptmill, name)
        if inspect.isfunction(kind):
            yield from parameters(name, kind)
            continue
        bases = [base for base in kind.__mro__[1:-1] if base in SHOWN_BASES or base.__name__ in dir(promptmill)]
        yield from [f"class {name}", *(f"class {name} is a {base.__name__}" for base in bases)]
        if issubclass(kind, BaseModel):
            yield from (f"field {name}.{each} = {field.default!r}" for each, field in kind.model_fields.items())
        elif issubclass(kind, enum.Enum):
            yield from (f"member {name}.{each.name} = {each.value}" for each in kind)
        elif issubclass(kind, promptmill.PromptmillError) and kind is not promptmill.PromptmillError:
            yield f"attribute {name}.code = {kind.code}"
        elif name in MADE_BY_USERS:
            yield from parameters(name, kind.__init__)
        if dataclasses.is_dataclass(kind):
            yield from (f"attribute {name}.{field.name}" for field in dataclasses.fields(kind))
        for attribute, value in inspect.getmembers_static(kind):
            value = getattr(value, "__func__", value)  # A class method wraps its function.
            is_ours = str(getattr(getattr(value, "fget", value), "__module__", "")).startswith("promptmill.")
            if is_ours and not attribute.startswith("_") and inspect.isfunction(value):
                yield from parameters(f"{name}.{attribute}", value)
            elif is_ours and not attribute.startswith("_") and isinstance(value, property):
                yield f"attribute {name}.{attribute}"


def parameters(name, function):
    own = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    required = [each.name for each in own if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    yield f"call {name}({', '.join(required)}){' awaited' if inspect.iscoroutinefunction(function) else ''}"
    for position, each in enumerate(own):
        if each.kind == each.VAR_KEYWORD:
            [options] = typing.get_args(each.annotation) or [None]
            yield from (f"call {name} keyword {key}" for key in getattr(options, "__optional_keys__", ["*"]))
        elif each.default is not each.empty:
            where = "keyword" if each.kind == each.KEYWORD_ONLY else f"argument {position}"
            yield f"call {name} {where} {each.name} = {each.default!r}"


def commands(command, name):
    context = click.Context(command)
    yield f"command {name}"
    for option in command.params:
        if isinstance(option, click.Option):
            for flag in option.opts + option.secondary_opts:
                yield f"command {name} {flag}{'' if option.is_flag else ' VALUE'}"
                yield from (f"command {name} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    for each in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, each), f"{name} {each}")


def of_a_pool(shell):
    api = serve(shell, "--step-ms", 1).wait_for_a_worker()
    batch = api.ended(api.submit([line("a")]))
    yield from keys("batch line", api.lines(batch.output_file_id)[0], depth=2)
    yield from keys("/health", api.http.get("/health").json())
    yield from keys("/tokenize", api.http.post("/tokenize", json={"prompt": "a"}).json())
    for family in text_string_to_metric_families(api.http.get("/metrics").text):
        yield from (f"metric {sample.name} {sorted(sample.labels)}" for sample in family.samples)
    with promptmill.Client(api.broker) as client, client.session() as session:
        job = client.submit("a")
        for thing in (client, session, job, job._async, job.result(0), client.embed("a")[0], promptmill.UsageError("")):
            yield from attributes(thing)
        session.add("a")
        status = wait_until(lambda: (now := client.status())["jobs"][-1]["kind"] == "live" and now)
        yield from keys("status", status | {"jobs": status["jobs"][-1:]})
        yield from keys("Job.status", job.status())
        yield from keys("model_info", client.model_info())
    with promptmill.Pool("echo", engine="sim") as pool:
        yield from attributes(pool)


def attributes(thing):
    return (f"attribute {type(thing).__name__}.{name}" for name in vars(thing) if name[0] != "_")


def of_a_run(shell):
    write_rows(shell.folder / "in.jsonl", ["a", ""])
    done = shell.run("run", "in.jsonl", *SIM, "-n", 2, "--param", "logprobs=1", status=3)
    for row in read_rows(done.stdout):
        yield from keys("output row", row)
    yield from (
        f"key output row.{field.name}"
        for field in dataclasses.fields(data.Layout)
        if field.type is bool and field.name != "openai_batch"
    )
    yield from keys("progress", json.loads(re.search('{"type".*', done.stderr)[0]))


def keys(name, value, depth=9):
    for item in value if isinstance(value, list) else ():
        yield from keys(f"{name}[]", item, depth)
    for key, item in value.items() if isinstance(value, dict) and depth else ():
        yield f"key {name}.{key}"
        yield from keys(f"{name}.{key}", item, depth - 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Shell(Path(folder)) as shell:
        facts = surface(shell) | set(RECORD.read_text().splitlines())
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
