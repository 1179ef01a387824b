"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from promptmill.errors import UsageError
from promptmill.protocol import addresses, keys

F = TypeVar("F", bound=Callable[..., Any])
Options = dict[str, Any]

PATH = click.Path(path_type=Path)
SOME_ROWS_FAILED = 3  # This is an exit status.


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def was_typed(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) is click.core.ParameterSource.COMMANDLINE


def check_bind(address: str, key: Path | None, *, insecure: bool) -> None:
    if addresses.check(address).startswith("file:"):
        raise UsageError(f"cannot listen on {address}: give tcp://HOST:PORT or ipc://PATH")
    if key:
        keys.read_broker(key)
    elif not insecure and not addresses.is_private(address):
        raise UsageError(
            f"anyone who can reach {address} could run and read jobs. Make keys with `promptmill keys DIR` and give "
            "--key DIR/broker.key; or, on a network that you trust, add --insecure"
        )


broker_address = click.option(
    "--broker",
    metavar="ADDRESS",
    default=addresses.default_broker,
    help=f"The pool's broker. [default: $PROMPTMILL_BROKER, or {addresses.DEFAULT_BROKER}]",
)


def key_option(which: str) -> Callable[[F], F]:
    meaning = f"For a pool with keys: {which}. [default: $PROMPTMILL_KEY]"
    return click.option("--key", type=PATH, envvar="PROMPTMILL_KEY", metavar="FILE", help=meaning)


connect_timeout = click.option(
    "--connect-timeout", type=float, default=10.0, metavar="S", help="Seconds to wait for the broker. [default: 10]"
)
client_options = together(
    broker_address,
    key_option("a client's or an admin's"),
    connect_timeout,
)
insecure_option = click.option(
    "--insecure",
    is_flag=True,
    help="Without keys, let in other accounts, and allow an address that other machines can reach.",
)
listen_options = together(
    click.option("--address-file", type=PATH, help="Write the broker's address here, for --broker file:PATH."),
    insecure_option,
)


def with_client(command: Callable[..., Any], *, only_core: bool = False) -> Callable[..., Any]:
    """Takes the options that say how to reach the pool, and gives the command a client in their place."""

    @functools.wraps(command)
    def run(broker: str, key: Path | None, connect_timeout: float, model: str | None = None, **rest: Any) -> Any:
        from promptmill.client import blocking_core, sync_client  # a broker has no use for them

        kind = blocking_core.BlockingCore if only_core else sync_client.Client
        with kind(broker, model, key, connect_timeout=connect_timeout) as client:
            return command(client, **rest)

    return client_options(run)


with_core = functools.partial(with_client, only_core=True)  # for commands that deal in encoded rows
