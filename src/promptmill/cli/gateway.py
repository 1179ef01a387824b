"""The `gateway` command, and the options that `serve` shares with it."""

import contextlib
import logging
import time
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import click

from promptmill.errors import Terminated, UsageError
from promptmill.gateway.settings import Settings
from promptmill.protocol import addresses, keys, limits

from .common import Options, broker_address, connect_timeout, insecure_option, key_option, together

if TYPE_CHECKING:
    from promptmill.gateway.server import Server

log = logging.getLogger("promptmill")


def _limit(name: str, meaning: str, most: int | None = None) -> Any:
    default = getattr(Settings, name.replace("-", "_"))
    return click.option(
        f"--{name}", type=click.IntRange(1, most), default=default, show_default=True, metavar="N", help=meaning
    )


gateway_options = together(
    _limit("max-body-bytes", "The largest HTTP request or batch line.", limits.REQUEST_BYTES),
    _limit("max-upload-bytes", "The largest upload."),
    _limit(
        "max-held-bytes",
        "What all HTTP requests may hold in memory together; more get 429. An upload or a download counts as "
        "1 MiB, or from the dashboard as 4 MiB.",
    ),
    _limit("max-live-requests", "Live HTTP requests at once; more get 429."),
    _limit("max-active-batches", "Batches that have yet to end; more get 429."),
    click.option("--allow-media-urls", is_flag=True, help="Let HTTP requests have workers fetch media from the web."),
    click.option(
        "--allow-controls", is_flag=True, help="Without keys, let HTTP requests pause the pool and load weights."
    ),
)


@click.command()
@broker_address
@key_option("admin.key, with which it acts for each token's tenant")
@connect_timeout
@click.option("--http", default=Settings.http, show_default=True, metavar="HOST:PORT", help="Where to listen.")
@insecure_option
@gateway_options
def gateway(**options: Any) -> None:
    """Serve OpenAI's API, metrics and the dashboard for a running pool.

    \b
    Example:
      promptmill gateway --broker tcp://127.0.0.1:5557 --http 127.0.0.1:8000
    """
    broker = addresses.check(options["broker"])
    key = keys.read(options["key"], "admin") if options["key"] else None
    with contextlib.closing(bind_gateway(options, key)) as server, contextlib.suppress(Terminated):
        start_gateway(server, broker)
        while not server.has_stopped:
            time.sleep(0.2)
        raise server.error


def bind_gateway(options: Options, key: keys.Key | None) -> "Server":
    try:
        import python_multipart  # noqa: F401  FastAPI would miss it only once the routes are made

        from promptmill.gateway.server import Server
    except ImportError as error:
        raise UsageError(f"the gateway needs {error.name}: pip install 'promptmill[http]'") from None
    given: Options = {each.name: options[each.name] for each in fields(Settings) if each.name in options}
    return Server(replace(Settings(**given), key=key))


def start_gateway(server: "Server", broker: str) -> None:
    server.start(broker)
    log.info("The API and the dashboard are at %s", server.url)
