"""The commands that look at a pool: `status` and `jobs`."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from promptmill import durations
from promptmill.client.sync_client import Client
from promptmill.errors import PoolError
from promptmill.launch.warm import keepers
from promptmill.launch.warm.keepers import WarmEngines
from promptmill.protocol.keys import ADMIN
from promptmill.protocol.loading import in_words
from promptmill.protocol.messages import Loading
from promptmill.terminal_text import escape_controls, table

from .common import client_options, was_typed, with_client

_GLANCE_S = 1.0  # Whoever keeps engines warm seldom has a pool too, and should not wait long to hear that.

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@json_option
@click.option("--watch", is_flag=True, help="Print it again each second.")
@client_options
def status(broker: str, key: Path | None, connect_timeout: float, as_json: bool, watch: bool) -> None:
    """Show a pool's workers and jobs, and what limits each job. Without --broker, also the engines that are kept warm.

    \b
    Example:
      promptmill status --watch
    """
    list_warm = list if was_typed("broker") else keepers.list_engines
    if list_warm() and not was_typed("connect_timeout"):
        connect_timeout = _GLANCE_S
    with Client(broker, None, key, connect_timeout=connect_timeout) as client:
        while True:
            text = _status(client, list_warm(), as_json=as_json)
            if watch and not as_json:
                click.clear()
            print(text, flush=True)
            if not watch:
                return
            time.sleep(1)


@click.command()
@json_option
@with_client
def jobs(client: Client, as_json: bool) -> None:
    """List a pool's stored jobs, and the runs that are using it.

    \b
    Example:
      promptmill jobs --json
    """
    named = [job for job in client.status()["jobs"] if job["name"]]
    print(json.dumps(named) if as_json else _jobs(named))


def _status(client: Client, warm: list[WarmEngines], *, as_json: bool) -> str:
    try:
        pool = client.status()
        text = _describe(pool)
    except PoolError as error:
        if error.code != "no_broker" or not warm:
            raise
        pool, text = {}, escape_controls(f"No pool answers at {client.address}.")
    if as_json:
        return json.dumps(pool | {"warm": [asdict(engines) for engines in warm]})
    return f"{_warm_engines(warm)}\n\n{text}" if warm else text


def _warm_engines(warm: list[WarmEngines]) -> str:
    rows = [
        (
            engines.model,
            ",".join(engines.gpus) or None,
            engines.pid,
            "in use" if engines.stops_in_s is None else f"idle, stops in {durations.in_words(engines.stops_in_s)}",
            engines.logs,
        )
        for engines in warm
    ]
    return table(("KEPT WARM", "GPUS", "PID", "STATE", "LOGS"), rows)


def _describe(pool: dict[str, Any]) -> str:
    workers = pool["workers"] + pool["lost_workers"]
    notes = "\n".join(escape_controls(note) for worker in workers for note in _notes(worker))
    models = [
        (
            m["name"],
            "asleep" if m["sleeping"] else "paused" if m["paused"] else "running",
            m["weight_version"],
            ", ".join(m["loras"]) or None,
        )
        for m in pool["models"]
    ]
    parts = [table(("MODEL", "STATE", "WEIGHTS", "ADAPTERS"), models)] if models else []
    return "\n\n".join([*parts, _workers(workers), *filter(None, [notes]), _jobs(pool["jobs"])])


def _notes(worker: dict[str, Any]) -> Iterator[str]:
    name, trouble, loss = worker["id"], worker["trouble"], worker["last_loss"]
    if worker["error"]:
        yield f"{name} failed: {worker['error']}"
    if trouble and trouble["kind"] == "stuck":
        yield f"{name} has been stuck since {_clock(trouble['since'])}: {trouble['cause']}"
    if loss:
        times = f"{worker['losses']:,} times, last " if worker["losses"] > 1 else ""
        yield f"{name} was lost {times}at {_clock(loss['at'])}: {loss['cause']}"


def _clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def _state(worker: dict[str, Any]) -> str:
    state: str = worker["trouble"]["kind"] if worker["trouble"] else worker["state"]
    return f"{state} ({in_words(Loading(**worker['loading']))})" if worker["loading"] else state


def _workers(workers: list[dict[str, Any]]) -> str:
    rows = [
        (
            *(worker[key] for key in ("id", "host", "pid", "model")),
            _state(worker),
            (",".join(worker["gpus"]) or "-") + (" (side)" if worker["side"] else ""),
            worker["requests"],
            f"{worker['cache_usage']:.0%}",
        )
        for worker in workers
    ]
    return (
        table(("WORKER", "HOST", "PID", "MODEL", "STATE", "GPUS", "REQUESTS", "CACHE"), rows) if rows else "No workers."
    )


def _jobs(jobs: list[dict[str, Any]]) -> str:
    tenant = ["tenant"] if any(job["tenant"] != ADMIN for job in jobs) else []
    rows = [
        (
            job["name"] or "(live call)",
            job["model"],
            f"waiting for {job['waiting_for']}" if job["waiting_for"] else job["ended_as"] or job["state"],
            *(job[key] for key in ("total", "completed", "failed", "running")),
            str(timedelta(seconds=math.ceil(job["seconds_left"]))) if job["seconds_left"] else None,
            *(job[key] for key in ("limited_by", *tenant)),
        )
        for job in jobs
    ]
    header = ("JOB", "MODEL", "STATE", "TOTAL", "COMPLETED", "FAILED", "RUNNING", "TIME LEFT", "LIMITED BY")
    return table((*header, *map(str.upper, tenant)), rows) if rows else "No jobs."
