"""Options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from promptmill.protocol import addresses

F = TypeVar("F", bound=Callable[..., Any])
Options = dict[str, Any]

PATH = click.Path(path_type=Path)
_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def duration(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw]?)", text)
    if not found:
        raise ValueError(f"{text!r} is not a time, such as 90s, 30m, 12h or 7d")
    return float(found[1]) * _UNIT_S[found[2]]


broker_address = click.option(
    "--broker",
    metavar="ADDRESS",
    default=addresses.default_broker,
    help=f"The pool's broker. [default: $PROMPTMILL_BROKER, or {addresses.DEFAULT_BROKER}]",
)
client_options = together(
    broker_address,
    click.option("--connect-timeout", type=float, default=10.0, metavar="S", help="How long to wait for the broker."),
)
listen_options = together(
    click.option("--address-file", type=PATH, help="Write the broker's address here, for --broker file:PATH."),
    click.option("--insecure", is_flag=True, help="Allow an address that other machines can reach."),
)
