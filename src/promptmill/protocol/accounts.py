"""Asks the kernel which account is at the other end of a connection on this machine.

Without keys, a pool serves only the account that started it. Whatever cannot be shown to be that account's is not.
"""

import os
import socket
import struct
from typing import Any

REFUSAL = (
    "this pool has no keys, so it serves only the account that started it, and this connection is another account's. "
    "To share it, make keys with `promptmill keys DIR` and start it with --key, or else start it with --insecure"
)

Address = tuple[Any, ...]  # an IP address and a port, as `getsockname` gives them

# These are from `man 7 sock_diag` and linux/inet_diag.h. /proc/net/tcp says the same, but only of all sockets at once.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_LISTENING = 10
_HEADER = struct.Struct("=IHH8x")  # length, type and flags
_QUESTION = struct.Struct("=BB6x2s2s16s16s4x8s")  # family, protocol, both ports, both addresses, and a cookie
_ANY_COOKIE = b"\xff" * 8
_ANSWER = struct.Struct("=xB62xII")  # state, user id and inode
_CREDENTIALS = struct.Struct("=4xI4x")  # the user id, between those of the process and the group


def is_own_connection(local: Address, peer: Address) -> bool:
    """Whether the TCP socket at `peer`, which is connected to ours at `local`, belongs to this process's account."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    ports = [end[1].to_bytes(2, "big") for end in (peer, local)]
    try:
        hosts = [socket.inet_pton(family, end[0]) for end in (peer, local)]
        question = _QUESTION.pack(family, socket.IPPROTO_TCP, *ports, *hosts, _ANY_COOKIE)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + question)
            reply = kernel.recv(4096)
    except OSError:
        return False
    _, kind, _ = _HEADER.unpack_from(reply)
    if kind != _SOCK_DIAG_BY_FAMILY:
        return False
    state, user_id, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # A socket that its process has closed has no inode, and may be given as root's. And where there is no such
    # connection, the kernel answers for whatever listens at that port.
    return bool(inode and state != _LISTENING and user_id == os.geteuid())


def is_own_ipc_connection(connection: socket.socket) -> bool:
    [user_id] = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user_id == os.geteuid())
