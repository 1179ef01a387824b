import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from promptmill import AccessError, Client, Pool, UsageError
from promptmill.broker.peers.access import KeyFileWatch
from promptmill.launch.key_folder import KeyFolder
from promptmill.protocol import keys
from tests.support import SIM, texts


@pytest.fixture
def folder(tmp_path):
    folder = KeyFolder(tmp_path / "keys")
    folder.create()
    return folder


def test_the_command_writes_private_files_once_and_prints_no_secret(shell):
    first = shell.run("keys", "k", umask=0)
    files = {path.name: path.read_bytes() for path in (shell.folder / "k").glob("*.key")}
    assert sorted(files) == ["admin.key", "broker.key", "client.key", "worker.key"]
    assert not any(path.stat().st_mode & 0o077 for path in [shell.folder / "k", *(shell.folder / "k").iterdir()])
    shell.call("keys", "k")
    assert files == {name: (shell.folder / "k" / name).read_bytes() for name in files}
    client = json.loads(files["client.key"])
    assert client["secret"] not in first.stdout + first.stderr + files["broker.key"].decode()
    assert client["token"] not in first.stdout + first.stderr + files["broker.key"].decode()
    assert shell.call("keys", "k", "--token", "client").stdout == client["token"] + "\n"


def test_the_command_adds_allows_and_revokes(shell):
    listed = shell.call("keys", "k", "--add", "ann", "--tenant", "lab", "--allow", "media-urls").stdout
    assert ["ann", "client", "lab", "media-urls"] in map(str.split, listed.splitlines())
    assert "media-urls" not in shell.call("keys", "k", "--tenant", "lab", "--allow", "nothing").stdout
    assert "ann" not in shell.call("keys", "k", "--revoke", "ann").stdout
    assert "was revoked" in shell.call("keys", "k", "--token", "ann", status=2).stderr
    assert "no key named ann" in shell.call("keys", "k", "--revoke", "ann", status=2).stderr


@pytest.mark.parametrize(
    ("name", "tenant", "reason"),
    [
        ("../outside", None, "cannot name a key"),
        ("", None, "cannot name a key"),
        ("ann", "a/b", "cannot name a key or a tenant"),
        ("broker", "lab", "already a key"),
        ("client", "lab", "already a key"),
        ("ann", "admin", "belongs to the admins"),
    ],
)
def test_a_bad_name_changes_nothing(folder, name, tenant, reason):
    before = {path: path.read_bytes() for path in folder.path.parent.rglob("*.key")}
    with pytest.raises(UsageError, match=reason):
        folder.add(name, "client", tenant)
    assert before == {path: path.read_bytes() for path in folder.path.parent.rglob("*.key")}


def test_what_a_tenant_was_allowed_goes_with_its_last_key(folder):
    folder.allow("default", ["media-urls"])
    folder.revoke("client")
    assert keys.read_broker(folder.file("broker")).grants == {}


def test_a_change_keeps_a_groups_right_to_read(folder):
    folder.file("broker").chmod(0o640)
    folder.revoke("client")
    assert folder.file("broker").stat().st_mode & 0o777 == 0o640


def test_a_folder_that_has_lost_its_brokers_key_is_not_overwritten(folder):
    folder.file("broker").unlink()
    with pytest.raises(UsageError, match=r"no broker\.key"):
        folder.create()


def test_changes_at_the_same_moment_are_all_kept(folder):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: folder.add(f"k{n}", "client", None), range(16)))
    assert len(keys.read_broker(folder.file("broker")).members) == 3 + 16


def test_a_key_as_an_editor_saves_it_is_the_same_key(folder):
    path = folder.file("client")
    clean = keys.read(path, "client")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert keys.read(path, "client") == clean


def test_a_file_that_is_no_private_key_is_refused_without_showing_its_content(folder):
    path = folder.file("client")
    key = keys.read(path, "client")
    assert key.secret not in repr(key) and key.token not in repr(key)
    for mode in (0o644, 0o660):
        path.chmod(mode)
        with pytest.raises(UsageError, match="chmod 600"):
            Client(key=path)
    path.chmod(0o640)
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    for wrong, reason in [(path, "not a key file"), (folder.path, "directory"), (key.token, "No such"), (5, "path")]:
        with pytest.raises(UsageError, match=reason) as refusal:
            Client(key=wrong)
        assert key.secret not in str(refusal.value) and key.token not in str(refusal.value)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        (["broker"], "client"),
        (["serve", *SIM], "admin"),
        (["worker", *SIM], "client"),
        (["gateway"], "client"),
        (["status"], "worker"),
        (["status"], "broker"),
    ],
)
def test_a_command_names_the_role_that_it_needs(shell, folder, command, key):
    assert f"has the role {key}, and this needs" in shell.run(*command, "--key", folder.file(key), status=1).stderr


def test_an_open_address_needs_keys_or_insecure(shell):
    assert "promptmill keys" in shell.run("broker", "--bind", "tcp://0.0.0.0:*", status=2).stderr


def test_the_variable_gives_a_client_its_key_and_leaves_a_private_pool_alone(folder, monkeypatch):
    monkeypatch.setenv("PROMPTMILL_KEY", str(folder.file("worker")))
    with pytest.raises(AccessError, match="role worker"):
        Client()
    with Pool("echo", engine="sim") as pool, Client(pool.address) as client:
        assert texts(client.generate("a b")) == ["a b"]


def test_a_broker_keeps_its_members_while_its_file_is_broken_or_another_pools(folder, tmp_path):
    path, other = folder.file("broker"), KeyFolder(tmp_path / "other")
    watch, whole = KeyFileWatch(path), path.read_bytes()
    members = watch.access.members.keys()
    other.create()
    for content in (whole[:50], other.file("broker").read_bytes()):
        path.write_bytes(content)
        assert watch.refresh().members.keys() == members
    path.write_bytes(whole)
    folder.revoke("client")
    path.chmod(0o644)  # as a careless copy leaves it
    assert len(watch.refresh().members) == len(members) - 1
