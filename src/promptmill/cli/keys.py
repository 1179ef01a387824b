"""`promptmill keys`."""

import logging
from pathlib import Path
from typing import Any, get_args

import click

from promptmill.errors import UsageError
from promptmill.launch.key_folder import KeyFolder
from promptmill.protocol.keys import Grant, Role, read_broker
from promptmill.terminal_text import table

from .common import PATH
from .terminal import say

log = logging.getLogger("promptmill")


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--add", metavar="NAME", help="Write NAME.key, and let it in.")
@click.option("--tenant", metavar="NAME", help="Whose jobs the key sees. [default: the key's name]")
@click.option("--role", type=click.Choice(get_args(Role)), help="The role of the new key. [default: client]")
@click.option(
    "--allow",
    type=click.Choice([*get_args(Grant), "nothing"]),
    multiple=True,
    help="What the tenant's requests may make a worker open. Repeat it for several.",
)
@click.option(
    "--revoke",
    metavar="NAME",
    help="Shut this key out, with its token, within a second. Its live calls end, a worker's rows run "
    "elsewhere, and stored jobs stay.",
)
@click.option("--token", metavar="NAME", help="Print this key's bearer token, for the gateway.")
def keys(folder: Path, add: str, tenant: str, role: Any, allow: tuple[Any, ...], revoke: str, token: str) -> None:
    """Make a pool's keys, change them, and list them.

    A new folder gets broker.key, worker.key, admin.key and client.key, whose tenant is `default`.

    \b
    Example:
      promptmill keys keys/ --add alice --tenant research
    """
    if (role and add is None) or (tenant and add is None and not allow):
        raise UsageError("--role and --tenant describe a new key: give --add NAME")
    if allow and not (tenant or add):
        raise UsageError("--allow is for a tenant: give --tenant NAME")
    if allow and role not in (None, "client"):
        raise UsageError("--allow is for a client's tenant; an admin's requests may do everything")
    home = KeyFolder(folder)
    needs_a_pool = revoke is not None or token is not None or (allow and add is None)
    if not needs_a_pool and home.create():
        log.info("Wrote broker.key, worker.key, admin.key and client.key in %s", folder)
    if revoke is not None:
        home.revoke(revoke)
    if add is not None:
        home.add(add, role or "client", tenant)
        log.info("Wrote %s", home.file(add))
    if allow:
        home.allow(tenant or add, sorted(set(allow) - {"nothing"}))
    say(home.token(token) if token is not None else _listing(home))


def _listing(home: KeyFolder) -> str:
    broker = read_broker(home.file("broker"))
    rows = [
        (key.name, key.role, key.tenant, ", ".join(broker.grants.get(key.tenant, ())) or None)
        if key.role == "client"
        else (key.name, key.role, None, None)
        for key in broker.members
    ]
    return table(("KEY", "ROLE", "TENANT", "ALLOWED"), rows)
