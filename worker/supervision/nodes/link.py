"""What the supervisors of one engine's nodes tell each other, and where they meet.

A follower sends its whole state a few times a second, and the leader answers each time with an order, so any message
may be lost. A *ticket* names one start of a follower's ranks, and is never used for a second.
"""

import hashlib
import ipaddress
import json
import os
import socket
from typing import Annotated, Literal

import psutil
from pydantic import BaseModel, Field

from promptmill.protocol import limits
from promptmill.protocol.messages import Name, Text

from ... import machine
from ..settings import Settings

BEAT_S = 0.2
MESSAGE_BYTES = limits.MIB


class FollowerState(BaseModel):
    """From a follower to the leader."""

    rank: int
    ticket: Name
    setup: dict[Name, Name]
    leader_ip: Name  # where it has found the leader
    is_running: bool = False
    is_leaving: bool = False
    idle_s: Annotated[float, Field(ge=0)] = 0.0  # for how long its load has made no progress
    failure: Text | None = None  # how its last ticket ended
    was_signalled: bool = False  # that failure came from outside, so another try may succeed


class Start(BaseModel):
    """What the leader has decided for one start. All ranks must go by it, or else they wait for each other for ever."""

    seed: int = 0
    has_speedups: bool = True
    cache_blocks: int | None = None  # after the engine has run out of memory


class Order(BaseModel):
    """From the leader. `reset` ends the ticket, and the last three end the follower's command."""

    kind: Literal["wait", "run", "reset", "finish", "fail", "refuse"]
    ticket: Name
    start: Start = Start()
    is_ready: bool = False
    reason: Text = ""


def setup_of(settings: Settings) -> dict[str, str]:
    """What all nodes must agree on, or else they hang or compute nonsense. As digests, since one may be a token."""
    values = {f"--{name}": value for name, value in settings.engine_options.by_name().items()}
    values |= {f"--{name.replace('_', '-')}": size for name, size in settings.engine_spec().parallel_sizes.items()}
    values |= {"--model": settings.model, "--engine": settings.engine, "--nnodes": settings.nnodes}
    values |= {"--shared-attention": settings.shared_attention, "--speculate": settings.speculate}
    values |= {"the version of vLLM": machine.vllm_builds()}
    return {name[: limits.NAME_CHARS]: _digest(value) for name, value in values.items()}


def endpoint(settings: Settings, ip: str) -> str:
    """The leader's supervisor has the port after vLLM's."""
    return f"tcp://{f'[{ip}]' if ':' in ip else ip}:{settings.master_port + 1}"


def resolve(host: str) -> str:
    """Its IPv4 address, if it has one. Raises OSError or UnicodeError for a name that is not known."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_local_alias(host: str, ip: str) -> bool:
    """Debian maps a machine's own name to loopback, while other machines know it by a real address."""
    return ipaddress.ip_address(ip).is_loopback and host not in (ip, "localhost")


def environment_for(own_ip: str) -> dict[str, str]:
    """Where the other nodes reach this one's ranks. Gloo would go by the host's name, which may lead to loopback."""
    own_ip = os.environ.get("VLLM_HOST_IP") or own_ip
    names = [name for name, its in psutil.net_if_addrs().items() if any(each.address == own_ip for each in its)]
    interface = {"GLOO_SOCKET_IFNAME": names[0]} if names and "GLOO_SOCKET_IFNAME" not in os.environ else {}
    return {"VLLM_HOST_IP": own_ip, **interface}


def _digest(value: object) -> str:
    # A number is text on a command line, and a number in Python.
    text = json.dumps(value, sort_keys=True, default=str) if isinstance(value, dict) else str(value)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
