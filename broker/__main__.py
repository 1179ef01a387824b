"""A broker as the child of a pool or a run."""

import logging
import signal
import threading
from pathlib import Path

from promptmill.processes.child import as_child

from .server import serve


class _ToParent(logging.Handler):
    """Nobody reads the broker's log, and a key that was not revoked must be seen."""

    def emit(self, record: logging.LogRecord) -> None:
        send_to_parent(notice=record.getMessage())


with as_child() as (spec, send_to_parent):
    logging.getLogger("promptmill").addHandler(_ToParent(logging.WARNING))
    stop = threading.Event()
    # A cluster manager sends SIGTERM to every process, and the workers need the broker while they drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    address_file, key = (Path(spec[name]) if spec[name] else None for name in ("address_file", "key"))
    serve(
        spec["bind"],
        Path(spec["state"]),
        stop,
        lambda address: send_to_parent(ready=address),
        address_file,
        key,
        insecure=spec["insecure"],
        outlasts_full_disk=spec["outlasts_full_disk"],
    )
