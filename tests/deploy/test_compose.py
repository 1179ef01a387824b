"""docker-compose.yml, as Compose itself reads it. No Docker engine is needed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from promptmill import Client, PromptmillError
from promptmill.worker.process import HAND_OVER_S
from tests.deploy.containers import Container, Host, docker_targets, stop_in_mid_job
from tests.manual.pages import runs
from tests.support import ROOT, read_rows, texts, wait_until, write_rows


def compose_program():
    program = shutil.which("docker-compose", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    command = [program] if program else ["docker", "compose"]
    if not shutil.which(command[0]) or subprocess.run([*command, "version"], capture_output=True).returncode:
        pytest.skip("needs Docker Compose, which scripts/install gets where there is micromamba")
    return [shutil.which(command[0]), *command[1:]]


def read_compose(folder, *options, **variables):
    """What `docker compose OPTIONS up` would start. Compose checks the options of `up`, but starts nothing."""
    before, after = options[: options.index("up")], options[options.index("up") + 1 :]
    command = [*compose_program(), "--file", ROOT / "docker-compose.yml", "--project-directory", folder]
    command += ["--project-name", "test", *before]
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), "DOCKER_HOST": f"unix://{folder}/none", **variables}
    subprocess.run([*command, "up", *after, "--help"], env=env, check=True, stdout=subprocess.DEVNULL)
    services = [word for word in after if not word.startswith("-")]
    done = subprocess.run([*command, "config", "--format", "json", *services], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def read_as_typed(folder, words, **variables):
    """As `read_compose`, for a whole line with the variables in front of it."""
    start = words.index("docker")
    assert words[start + 1] == "compose"
    return read_compose(folder, *words[start + 2 :], **dict(word.split("=", 1) for word in words[:start]), **variables)


def container(compose, name, folder):
    service = compose["services"][name]
    mounts = {"/tmp": folder / name}
    mounts["/tmp"].mkdir()
    for volume in service.get("volumes", []):
        mounts[volume["target"]] = folder / volume["source"]
    for secret in service.get("secrets", []):
        mounts[secret["target"]] = Path(compose["secrets"][secret["source"]]["file"])
    return Container(service["command"], mounts, service["healthcheck"]["test"][1:])


def seconds(duration):
    return sum(int(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in re.findall(r"(\d+)(\w)", duration))


def test_the_services_agree_with_their_commands_and_the_dockerfile(tmp_path):
    compose = read_compose(tmp_path, "--profile", "*", "up")
    services = compose["services"]
    assert {service["build"]["target"] for service in services.values()} == set(docker_targets())
    for name, option in (("broker", "bind"), ("gateway", "http")):
        (port,) = services[name]["ports"]
        assert container(compose, name, tmp_path).option(option).endswith(f"0.0.0.0:{port['target']}")
        assert port["host_ip"] == "127.0.0.1"
    for name, profile in (("worker", "gpu"), ("cpu-worker", "cpu")):
        worker = container(compose, name, tmp_path)
        assert services[name]["profiles"] == [profile] and services[name]["build"]["target"] == profile
        assert float(worker.option("drain-timeout")) + HAND_OVER_S < seconds(services[name]["stop_grace_period"])
        assert [path.name for path in worker.mounts.values() if "keys" in path.parts] == ["worker.key"]
    assert services["worker"]["command"] == services["cpu-worker"]["command"]


@runs("deploy.md#compose", None, None, "join")
def test_another_machines_worker_joins_the_port_that_the_first_has_opened(tmp_path, join):
    first = read_compose(tmp_path, "up", PUBLISH_ON="0.0.0.0")
    (port,) = first["services"]["broker"]["ports"]
    worker = container(read_as_typed(tmp_path, *join.commands), "worker", tmp_path)
    assert (port["host_ip"], worker.option("broker")) == ("0.0.0.0", f"tcp://first:{port['published']}")
    assert worker.option("model") == "Qwen/Qwen3-8B"


@runs("deploy.md#compose", "start", "use", None)
def test_the_commands_make_a_pool_that_needs_keys_drains_and_keeps_its_jobs(shell, start, use):
    folder, keys = shell.folder, shell.folder / "keys"
    [_promptmill, *make_keys], up = start.commands
    compose = read_as_typed(folder, up, ENGINE_OPTIONS="--engine sim --step-ms 5")
    assert compose["services"].keys() == {"broker", "gateway", "worker"}
    broker, gateway, worker = (container(compose, name, folder) for name in ("broker", "gateway", "worker"))
    host = Host(shell, {"broker:5557": 5557, "gateway:8000": 8000})
    address = f"tcp://{host.address('broker:5557')}"
    shell.call(*make_keys)
    assert not host.passes_probe(gateway) and not host.passes_probe(worker)
    running_broker, _, running_worker = map(host.start, (broker, gateway, worker))
    for each in (worker, gateway, broker):
        wait_until(lambda each=each: host.passes_probe(each))

    (port,) = compose["services"]["broker"]["ports"]
    write_rows(folder / "prompts.jsonl", ["a b"])
    use.replace(f"tcp://{port['host_ip']}:{port['published']}", address).run(shell)
    assert [row["text"] for row in read_rows(folder / "answers.jsonl")] == ["a b"]

    token = shell.call("keys", "keys", "--token", "client").stdout.strip()
    assert host.get("http://127.0.0.1:8000/v1/models").status_code == 401
    assert host.get("http://127.0.0.1:8000/v1/models", token).json()["data"][0]["id"] == "Qwen/Qwen3-8B"
    with pytest.raises(PromptmillError, match="key"), Client(address) as stranger:
        stranger.status()
    with Client(address, key=keys / "client.key") as client:
        client.submit("kept on the volume", name="kept").wait()
    stop_in_mid_job(host, running_worker, keys)
    assert not host.passes_probe(worker)

    running_broker.close()
    host.start(broker)
    with Client(address, key=keys / "client.key") as client:
        assert texts(client.job("kept").results()) == ["kept on the volume"]
    assert list((folder / "state").iterdir())
