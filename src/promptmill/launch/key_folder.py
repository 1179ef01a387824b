"""A folder with a pool's keys: making it, and changing who is let in."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from promptmill.errors import UsageError
from promptmill.protocol import keys
from promptmill.protocol.keys import ADMIN, DEFAULT_TENANT, BrokerKey, Grant, Role

_FIRST: dict[Role, str] = {"worker": ADMIN, "admin": ADMIN, "client": DEFAULT_TENANT}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")


class KeyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, name: str) -> Path:
        return self.path / f"{_checked(name)}.key"

    def create(self) -> bool:
        """Returns whether the keys are new. Those that exist are left as they are."""
        with self._locked(make=True):
            if self.file("broker").exists():
                return False
            if stray := next(self.path.glob("*.key"), None):
                raise UsageError(f"{self.path} has {stray.name} and no broker.key: give the pool's folder or a new one")
            broker = BrokerKey.new()
            for role, tenant in _FIRST.items():
                keys.write(self.file(role), broker.issue(role, role, tenant))
            keys.write(self.file("broker"), broker)
            return True

    def add(self, name: str, role: Role, tenant: str | None) -> None:
        if role != "client" and tenant:
            raise UsageError(f"only a client has a tenant, and this key has the role {role}")
        if role == "client" and _checked(tenant or name) == ADMIN:
            raise UsageError(f"the tenant {ADMIN} belongs to the admins: give another --tenant, or --role admin")
        with self._changing() as broker:
            if name == "broker" or any(member.name == name for member in broker.members):
                raise UsageError(f"there is already a key named {name}")
            keys.write(self.file(name), broker.issue(name, role, (tenant or name) if role == "client" else ADMIN))

    def revoke(self, name: str) -> None:
        with self._changing() as broker:
            names = [member.name for member in broker.members]
            if name not in names:
                raise UsageError(f"there is no key named {name} to revoke; there are: {', '.join(names)}")
            del broker.members[names.index(name)]
            tenants = {member.tenant for member in broker.members}
            broker.grants = {tenant: grants for tenant, grants in broker.grants.items() if tenant in tenants}

    def allow(self, tenant: str, grants: list[Grant]) -> None:
        with self._changing() as broker:
            if not any(member.role == "client" and member.tenant == tenant for member in broker.members):
                raise UsageError(f"no client's key has the tenant {tenant}")
            broker.grants[tenant] = grants

    def token(self, name: str) -> str:
        key = keys.read(self.file(name), "client", "admin")
        if key.as_member() not in keys.read_broker(self.file("broker")).members:
            raise UsageError(f"the key {name} was revoked, and so was its token")
        return key.token

    @contextlib.contextmanager
    def _changing(self) -> Iterator[BrokerKey]:
        keys.read_broker(self.file("broker"))  # to say that it is missing, where the lock would blame the folder
        with self._locked():
            broker = keys.read_broker(self.file("broker"))
            yield broker
            keys.write(self.file("broker"), broker)

    @contextlib.contextmanager
    def _locked(self, *, make: bool = False) -> Iterator[None]:
        """Or else an `add` could write back a key that was revoked at the same moment."""
        try:
            if make:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not self.path.is_dir():
                raise UsageError(f"cannot write keys in {self.path}: there is no such folder")
            with FileLock(self.path / ".lock", mode=0o600):
                yield
        except OSError as error:
            raise UsageError(f"cannot write keys in {self.path}: {error.strerror}") from None


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name[:80]!r} cannot name a key or a tenant: use up to 64 letters, digits and _.@-")
    return name
