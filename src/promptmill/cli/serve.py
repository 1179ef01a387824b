"""The commands that keep running: `serve`, `broker` and `worker`."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from promptmill.broker import server
from promptmill.errors import Terminated, UsageError
from promptmill.launch.launcher import Launch
from promptmill.protocol import addresses, keys
from promptmill.worker.supervision.settings import Settings

from .common import PATH, Options, broker_address, check_bind, key_option, listen_options, was_typed
from .engine_options import EPILOG, PASS_ON, engine_options, settings_from, split_words
from .gateway import bind_gateway, gateway_options, start_gateway
from .signals import on_termination

log = logging.getLogger("promptmill")

bind_option = click.option(
    "--bind",
    default=addresses.DEFAULT_BROKER,
    show_default=True,
    metavar="ADDRESS",
    help="Where the broker listens: tcp://HOST:PORT or ipc://PATH.",
)
broker_key = key_option("broker.key")
_EVERY_INTERFACE = addresses.DEFAULT_BROKER.replace("127.0.0.1", "0.0.0.0")
state_option = click.option(
    "--state", type=PATH, default="promptmill.state", show_default=True, help="The folder that keeps stored jobs."
)


@click.command(context_settings=PASS_ON, epilog=EPILOG)
@click.argument("words", nargs=-1, metavar="")
@engine_options
@bind_option
@state_option
@listen_options
@broker_key
@click.option("--http", metavar="HOST:PORT", help="Also serve OpenAI's API and the dashboard here.")
@gateway_options
def serve(words: tuple[str, ...], **options: Any) -> None:
    """Keep a pool running on this machine: a broker, its workers and, with --http, the gateway.

    \b
    Example:
      promptmill serve --model Qwen/Qwen3-8B --state jobs.state --http 127.0.0.1:8000
    """
    settings = _settings(options, words)
    if settings.node_rank:
        _follow(settings)
        return
    bind, key, on_ray = options["bind"], options["key"], settings.launcher == "ray"
    check_bind(bind, key, insecure=options["insecure"] or on_ray)
    closing = contextlib.ExitStack()
    with _launched(options["state"], closing.close) as launch:
        if on_ray:
            bind = bind if was_typed("bind") else _EVERY_INTERFACE
            bind, key = launch.open_to_ray(bind, key, insecure=options["insecure"])
            if key and not options["key"]:
                log.info("Until this pool stops, its keys are in %s", key.parent)
        gateway = bind_gateway(options, keys.own(key, "admin")) if options["http"] else None
        if gateway:
            closing.callback(gateway.close)
        address = launch.start_broker(bind, options["address_file"], key, insecure=options["insecure"])
        if gateway:
            start_gateway(gateway, addresses.local_form(address))
        supervisor = launch.start_workers(settings, address, keys.own(key, "worker"))
        launch.wait_until(lambda: supervisor.mains_are_ready)
        log.info("Serving %s at %s", settings.served_model, address)
        launch.wait_until(lambda: bool(gateway and gateway.has_stopped))
        assert gateway
        raise gateway.error


@click.command()
@bind_option
@state_option
@listen_options
@broker_key
def broker(bind: str, state: Path, address_file: Path | None, key: Path | None, insecure: bool) -> None:
    """Run the broker alone. Workers and clients may start before or after it.

    \b
    Example:
      promptmill broker --bind tcp://0.0.0.0:5557 --state jobs.state --key keys/broker.key
    """
    check_bind(bind, key, insecure=insecure)
    stop = threading.Event()
    on_termination(stop.set)
    say_where = functools.partial(log.info, "The broker is at %s")
    server.serve(bind, state, stop, say_where, address_file, key, insecure=insecure)


@click.command(context_settings=PASS_ON, epilog=EPILOG)
@click.argument("words", nargs=-1, metavar="")
@broker_address
@key_option("worker.key")
@engine_options
@click.option("--exit-when-done", is_flag=True, help="Stop once the pool has had jobs, and has none left.")
@click.option("--ready-file", type=PATH, help="For probes: it exists once the workers have loaded and connected.")
@click.option("--log-dir", type=PATH, help="The workers' logs go to logs/ in this folder. [default: a temporary one]")
def worker(words: tuple[str, ...], **options: Any) -> None:
    """Run this machine's workers for a broker, and restart any that die.

    \b
    Example:
      promptmill worker --broker tcp://10.0.0.1:5557 --model Qwen/Qwen3-8B --tp 2
    """
    settings = _settings(options, words)
    if settings.node_rank:
        _follow(settings, options["log_dir"], options["ready_file"])
        return
    address = addresses.check(options["broker"])
    key = keys.read(options["key"], "worker") if options["key"] else None
    with _launched(options["log_dir"]) as launch, _ready_file(options["ready_file"]) as mark_ready:
        supervisor = launch.start_workers(settings, address, key)

        def is_done() -> bool:
            return supervisor.is_retired or (options["exit_when_done"] and supervisor.is_done)

        launch.wait_until(lambda: supervisor.mains_are_ready or is_done())
        if not supervisor.connected:
            log.info("Waiting for the broker at %s", address)
        launch.wait_until(lambda: supervisor.connected or is_done())
        log.info("Working for the broker at %s", address)
        mark_ready()
        launch.wait_until(is_done)
        launch.drain()


def _follow(settings: Settings, log_dir: Path | None = None, ready_file: Path | None = None) -> None:
    """Be a node other than the first of an engine, for as long as the first one's command runs."""
    with _launched(log_dir) as launch, _ready_file(ready_file) as mark_ready:
        follower = launch.start_follower(settings)
        launch.wait_until(lambda: follower.is_ready or follower.has_stopped)
        if follower.is_ready:
            log.info("Working as node %d of the engine at %s", settings.node_rank, settings.master_addr)
            mark_ready()
        launch.wait_until(lambda: follower.has_stopped)


def _settings(options: Options, words: tuple[str, ...]) -> Settings:
    # With --model given, no word after an option is meant for us, so vLLM need not be asked.
    stray, engine_words = split_words(words, for_vllm=options["engine"] != "sim" and options["model"] is None)
    if stray and options["model"] is None:  # as in `vllm serve MODEL`
        options["model"] = stray.pop(0)
    if stray:
        raise UsageError(f"unexpected argument {stray[0]!r}")
    return settings_from(options, engine_words)


@contextlib.contextmanager
def _ready_file(path: Path | None) -> Iterator[Callable[[], None]]:
    if path is None:
        yield lambda: None
        return
    try:
        path.touch()  # to find out before the model loads
        if path.stat().st_size or not path.is_file():
            raise UsageError(f"--ready-file: {path} is not an empty file, and it would be deleted")
        path.unlink()  # a container that was killed leaves its own
    except OSError as error:
        raise UsageError(f"--ready-file: cannot write {path}: {error.strerror}") from None
    try:
        yield path.touch
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _launched(state: Path | None, before_stop: Callable[[], None] | None = None) -> Iterator[Launch]:
    """SIGTERM is the usual way to stop a service, so it drains and is no failure."""
    launch = Launch(state)
    try:
        yield launch
    except Terminated:
        launch.drain()
    finally:
        try:
            if before_stop:
                before_stop()
        finally:
            launch.stop()
