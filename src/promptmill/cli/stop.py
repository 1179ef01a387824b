"""`promptmill stop`."""

import click

from promptmill.launch.warm import keepers

from .terminal import say


@click.command()
def stop() -> None:
    """Stop the engines that --keep-warm has left running on this machine. Those in use stop with their command.

    \b
    Example:
      promptmill stop
    """
    stopped = keepers.stop_engines()
    for engines in stopped:
        is_in_use = engines.stops_in_s is None
        say(f"{engines.model} is in use, and stops with its command." if is_in_use else f"Stopped {engines.model}.")
    if not stopped:
        say("No engines are kept warm.")
