"""Who is let in, and what each role may say. In a pool without keys, whoever is let in may say everything."""

import logging
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

from promptmill.errors import AccessError, PromptmillError
from promptmill.protocol import messages as m
from promptmill.protocol.addresses import is_private
from promptmill.protocol.keys import PUBLIC_CHARS, BrokerKey, Member, read_broker

log = logging.getLogger("promptmill")

_CLIENTS_MAY_SEND = (
    *(m.ClientHello, m.Ping, m.Bye, m.Open, m.Feed, m.Abort, m.Close),
    *(m.GetStatus, m.GetOverview, m.GetState, m.OpenJob, m.FindJob, m.ListJobs, m.JobCall),
)


class Access:
    def __init__(self, key: BrokerKey | None = None) -> None:
        self.has_keys = key is not None
        members = [*key.members, key.own("worker").as_member(), key.own("admin").as_member()] if key else []
        self.members = {member.public: member for member in members}
        self._tokens = {member.token_digest: member for member in members}
        self._grants = key.grants if key else {}

    @property
    def worker_keys(self) -> list[str]:
        return [member.public for member in self.members.values() if member.role == "worker"]

    def prepare(self, assign: m.Assign, worker_host: str) -> None:
        """Tell a worker what the tenant may do, and never send it to its own loopback for another machine's client."""
        assign.grants = self._grants.get(assign.tenant, [])
        if assign.route and worker_host and is_private(assign.route.address) and not is_private(_url(worker_host, 1)):
            assign.route = None

    def member(self, peer: bytes) -> Member | None:
        return self.members.get(peer[:PUBLIC_CHARS].decode(errors="replace"))

    def may_name_adapters(self, peer: bytes) -> bool:
        """Whether this client may have workers open an adapter's folder that the pool has not loaded."""
        member = self.member(peer)
        return member is None or member.role == "admin" or "lora-paths" in self._grants.get(member.tenant, [])

    def admits(self, peer: bytes) -> bool:
        return not self.has_keys or self.member(peer) is not None

    def check(self, peer: bytes, message: m.Message, host: str) -> None:
        """Raises an AccessError, or else confines a client's message to its tenant and its own machine."""
        member = self.member(peer)
        if member is None:
            return
        if isinstance(message, m.WorkerHello | m.ClientHello):
            if (member.role == "worker") != isinstance(message, m.WorkerHello):
                raise _forbidden(member, "run a worker" if member.role != "worker" else "act as a client")
        elif member.role == "client":
            if not _clients_may_send(message):
                raise _forbidden(member, "control the pool, which takes an admin's key")
            if isinstance(message, m.ForTenant):
                if message.tenant not in (None, member.tenant):
                    raise _forbidden(member, "act for another tenant")
                message.tenant = member.tenant
            if isinstance(message, m.Open):
                message.route = _at_host(message.route, host)

    def check_token(self, call: m.CheckToken) -> m.Reply:
        if (member := self._tokens.get(call.digest)) is None:
            return m.Reply(call.call, error=("unauthorized", "the token is not one of this pool's, or was revoked"))
        if member.role == "worker":
            return m.Reply(call.call, error=("forbidden", _forbidden(member, "act as a client").message))
        return m.Reply(call.call, (member.name, member.tenant if member.role == "client" else None))


def _clients_may_send(message: m.Message) -> bool:
    if isinstance(message, m.AskWorkers):
        return message.method in get_args(m.LookUp)
    return isinstance(message, _CLIENTS_MAY_SEND)


def _at_host(route: m.Route | None, host: str) -> m.Route | None:
    """Or else a client could have the workers dial any address. Without a route, the broker relays."""
    try:
        port = urlsplit(route.address).port if route and route.address.startswith("tcp://") else None
    except ValueError:
        return None
    if not (route and host and port):
        return None
    return m.Route(_url(host, port), route.token, route.public)


def _url(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _forbidden(member: Member, deed: str) -> AccessError:
    return AccessError(f"the key {member.name!r} has the role {member.role}, and may not {deed}", "forbidden")


class KeyFileWatch:
    """Follows the broker's key file, so that a key is added or revoked without a restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._read_stamp()
        key = read_broker(path)
        self.secret, self.access = key.secret, Access(key)

    def refresh(self) -> Access:
        """A file that cannot be used changes nothing, since it may only be half copied."""
        stamp, self._stamp = self._stamp, self._read_stamp()
        if stamp == self._stamp:
            return self.access
        try:
            # A copy that has come with the wrong mode must still revoke.
            key = read_broker(self._path, must_be_private=False)
        except PromptmillError as error:
            log.warning("Keeping the keys as they were: %s", error.message)
            return self.access
        if key.secret != self.secret:
            log.warning("%s is now another pool's key, which takes a restart of the broker", self._path)
        else:
            self.access = Access(key)
        return self.access

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            stat = self._path.stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
