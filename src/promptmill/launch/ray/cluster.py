"""Joining the cluster, and what it has room for."""

import logging
import os
import signal
import socket
import threading
from urllib.parse import urlsplit

import ray

from promptmill.errors import PoolError, UsageError
from promptmill.protocol import addresses
from promptmill.worker.machine import vllm_is_for_cpu
from promptmill.worker.supervision.settings import Settings

_CONNECT_S = 5.0


def join() -> str:
    """Returns this machine's host as the other nodes know it. The caller's own connection is used if it has one."""
    if not ray.is_initialized():
        _check_head(os.environ.get("RAY_ADDRESS") or "auto")
        # Ray has no public way to keep its notices off standard output, where a run's rows go.
        ray._private.worker._worker_logs_enabled = False  # noqa: SLF001
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address="auto", logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise PoolError(f"cannot join a Ray cluster: {error}") from None
        finally:
            # Ray's handler exits at once, where ours drains.
            if on_terminate is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)
    host: str = ray.util.get_node_ip_address()
    return f"[{host}]" if ":" in host else host


def reachable_form(broker: str) -> str:
    """What the nodes dial to reach this broker."""
    host = join()
    if urlsplit(broker).hostname in ("0.0.0.0", "::"):
        return f"tcp://{host}:{urlsplit(broker).port}"
    if broker.startswith("file:"):
        return f"file:{os.path.abspath(broker.removeprefix('file:'))}"  # noqa: PTH100, which leaves links alone
    has_other_hosts = any(node["NodeManagerAddress"] != host.strip("[]") for node in ray.nodes() if node["Alive"])
    if has_other_hosts and addresses.is_private(broker) and not broker.startswith(f"tcp://{host}:"):
        raise UsageError(f"Ray's other nodes cannot reach a broker at {broker}: use an address of {host}")
    return broker


def gpus_for_each(settings: Settings) -> int:
    """vLLM asks for GPUs even while the cluster has none, since that is what makes an autoscaler add them."""
    needs_gpus = not vllm_is_for_cpu() if settings.engine == "vllm" else "GPU" in ray.cluster_resources()
    return settings.gpus_for_each if needs_gpus else 0


def room_for(gpus: int) -> int:
    """How many workers of this many GPUs `auto` stands for. A worker never spans nodes."""
    if not gpus:
        return 1
    on_the_nodes = sum(node["Resources"].get("GPU", 0) // gpus for node in ray.nodes() if node["Alive"])
    return max(1, int(min(on_the_nodes, ray.available_resources().get("GPU", 0) // gpus)))


def _check_head(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        head = urlsplit(f"//{address}")
        if "://" in address or head.port is None:
            raise ValueError
        socket.create_connection((head.hostname, head.port), _CONNECT_S).close()
    except ValueError:
        raise UsageError(f"RAY_ADDRESS is {address!r}: give the head's HOST:PORT, on a node of the cluster") from None
    except OSError as error:
        raise PoolError(f"cannot join the Ray cluster at {address} (RAY_ADDRESS): {error.strerror or error}") from None
