"""Key files. Each member of a pool has one, and the broker's lists the members that it lets in."""

import contextlib
import hashlib
import hmac
import os
import secrets
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

import zmq
from pydantic import Field, TypeAdapter, ValidationError
from zmq.utils import z85

from promptmill.durable import replace_file
from promptmill.errors import AccessError, UsageError

from . import addresses

Role = Literal["client", "worker", "admin"]
Grant = Literal["lora-paths", "media-urls", "extensions"]
Z85 = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]

ADMIN = "admin"  # the tenant of the admins, and of everyone in a pool without keys
DEFAULT_TENANT = "default"
PUBLIC_CHARS = 40
_FILE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Member:
    """What the broker knows of a key."""

    name: str
    role: Role
    tenant: str
    public: Z85
    token_digest: str


@dataclass(frozen=True)
class Key:
    name: str
    role: Role
    tenant: str
    broker: Z85  # the broker's public key
    secret: Z85 = field(repr=False)
    token: str = field(repr=False)  # stands for it over HTTP
    format: Literal[1] = 1

    def as_member(self) -> Member:
        return Member(self.name, self.role, self.tenant, public_of(self.secret), digest_of(self.token))


@dataclass
class BrokerKey:
    role: Literal["broker"]
    secret: Z85 = field(repr=False)
    members: list[Member] = field(default_factory=list)
    grants: dict[str, list[Grant]] = field(default_factory=dict)  # by tenant
    format: Literal[1] = 1

    @classmethod
    def new(cls) -> Self:
        return cls("broker", new_secret())

    def issue(self, name: str, role: Role, tenant: str) -> Key:
        key = Key(name, role, tenant, public_of(self.secret), new_secret(), f"pm-{secrets.token_urlsafe(32)}")
        self.members.append(key.as_member())
        return key

    def own(self, role: Literal["worker", "admin"]) -> Key:
        """For the workers and the client that start beside the broker, so that one file is enough there."""
        secret = z85.encode(hmac.digest(self.secret.encode(), role.encode(), "sha256")).decode()
        return Key(f"the broker's own {role}", role, ADMIN, public_of(self.secret), secret, secrets.token_urlsafe(32))


AnyKey = Annotated[Key | BrokerKey, Field(discriminator="role")]
KeyLike = str | os.PathLike[str] | Key
_FILE = TypeAdapter[AnyKey](AnyKey, config={"defer_build": True})


def new_secret() -> str:
    return zmq.curve_keypair()[1].decode()


def public_of(secret: str) -> str:
    return zmq.curve_public(secret.encode()).decode()


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def default_key(address: str) -> str | None:
    """The variable is for a shared pool, and must not shut a program out of one that it has started for itself."""
    return None if addresses.is_in_private_folder(address) else os.environ.get("PROMPTMILL_KEY") or None


def read(source: KeyLike, *roles: Role) -> Key:
    key = source if isinstance(source, Key) else _load(source)
    if isinstance(key, BrokerKey) or key.role not in roles:
        raise _wrong_role(source, key.role, " or ".join(roles))
    return key


def read_broker(path: str | os.PathLike[str], *, must_be_private: bool = True) -> BrokerKey:
    key = _load(path, must_be_private=must_be_private)
    if isinstance(key, Key):
        raise _wrong_role(path, key.role, "broker")
    return key


def own(broker_key: str | os.PathLike[str] | None, role: Literal["worker", "admin"]) -> Key | None:
    """None for a pool without keys."""
    return read_broker(broker_key).own(role) if broker_key else None


def write(path: Path, key: Key | BrokerKey) -> None:
    """A broker that reads the file by its group must still be able to, or it would miss a revocation."""
    before = path.stat() if path.exists() else None
    replace_file(path, _FILE.dump_json(key, indent=2) + b"\n", 0o600)
    if before:
        with contextlib.suppress(PermissionError):
            os.chown(path, before.st_uid if os.geteuid() == 0 else -1, before.st_gid)
            path.chmod(before.st_mode & 0o640)


def _load(source: str | os.PathLike[str], *, must_be_private: bool = True) -> Key | BrokerKey:
    if not isinstance(source, str | os.PathLike):
        raise UsageError("key: give the path of a key file")
    # The path is not repeated until it is known to be one, since someone may have given a secret in its place.
    try:
        with Path(source).open("rb") as file:
            mode, data = os.fstat(file.fileno()).st_mode, file.read(_FILE_BYTES)
    except (OSError, ValueError) as error:
        named = source if os.fspath(source).endswith(".key") else "that was given"
        reason = error.strerror if isinstance(error, OSError) else "it is not a path"
        raise UsageError(f"cannot read the key file {named}: {reason}") from None
    try:
        key = _FILE.validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        public_of(key.secret)
    except (ValidationError, zmq.ZMQError):
        raise UsageError(f"{source} is not a key file from `promptmill keys`, or is from a later release") from None
    # A group may read it, since that is how Kubernetes hands a secret to a user other than root.
    if must_be_private and mode & (stat.S_IRWXO | stat.S_IWGRP):
        raise UsageError(f"other users can open the key file {source}: run `chmod 600` on it")
    return key


def _wrong_role(source: KeyLike, has: str, needs: str) -> AccessError:
    return AccessError(f"{source} has the role {has}, and this needs a key with the role {needs}", "forbidden")
