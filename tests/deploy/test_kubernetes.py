"""deploy/kubernetes, against Kubernetes' schemas and against itself. No cluster is needed."""

import base64
import shutil
import socket

import httpx
import kubernetes_validate
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from promptmill import Client
from promptmill.protocol.addresses import DEFAULT_BROKER
from promptmill.worker.process import HAND_OVER_S
from tests.deploy.containers import Container, Host, docker_targets, stop_in_mid_job
from tests.manual.pages import runs
from tests.support import ROOT, sentences, wait_until, write_rows

FOLDER = ROOT / "deploy" / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = [each for name in KUSTOMIZATION["resources"] for each in yaml.safe_load_all((FOLDER / name).read_text())]


def of_kind(*kinds):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] in kinds}


WORKLOADS = of_kind("Deployment", "StatefulSet")
PODS = {name: workload["template"]["spec"] for name, workload in WORKLOADS.items()}
CONTAINERS = {name: pod["containers"][0] for name, pod in PODS.items()}
(TRIGGER,) = of_kind("ScaledObject")["worker"]["triggers"]
(TOKEN,) = of_kind("TriggerAuthentication")[TRIGGER["authenticationRef"]["name"]]["secretTargetRef"]

# These programs need a daemon and a cluster. So each checks its words with --help, or prints what it would have sent.
WITHOUT_A_CLUSTER = """
docker() { command docker "$@" --help > /dev/null && echo "$@" >> docker.txt; }
kubectl() {
    case " $* " in
    *" create "*) command kubectl "$@" --dry-run=client --output=yaml ;;
    " apply -k "*) command kubectl kustomize "${@:3}" ;;
    *) command kubectl "$@" --help > /dev/null ;;
    esac
    echo ---
}
"""


@pytest.fixture
def offline(shell):
    """A checkout in which docker and kubectl know only of addresses that are this test's, where nothing listens."""
    if not (shutil.which("docker") and shutil.which("kubectl")):
        pytest.skip("needs the programs docker and kubectl")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = {
            "clusters": [{"name": "none", "cluster": {"server": f"http://127.0.0.1:{closed.getsockname()[1]}"}}],
            "contexts": [{"name": "none", "context": {"cluster": "none"}}],
            "current-context": "none",
        }
        (shell.folder / "kubeconfig").write_text(yaml.safe_dump(config))
        shutil.copytree(FOLDER, shell.folder / "deploy/kubernetes")
        shell.env |= {"KUBECONFIG": str(shell.folder / "kubeconfig"), "DOCKER_HOST": f"unix://{shell.folder}/none"}
        shell.env |= {"HOME": str(shell.folder), "REGISTRY": "registry.example.com"}
        yield shell


def objects_made(shell, block):
    printed = block.run(shell, before=WITHOUT_A_CLUSTER)
    return [each for each in yaml.safe_load_all(printed[printed.index("apiVersion") :]) if each]


def secrets_in(objects):
    return {
        each["metadata"]["name"]: {name: base64.b64decode(value) for name, value in each["data"].items()}
        for each in objects
        if each["kind"] == "Secret"
    }


def port_named(name, container):
    return {port["name"]: port["containerPort"] for port in container["ports"]}[name]


def container(name, folder, secrets):
    """A secret's volume has only the listed items, with the mode that the pod asks for."""
    volumes = {volume["name"]: volume for volume in PODS[name]["volumes"]}
    volumes |= {claim["metadata"]["name"]: {} for claim in WORKLOADS[name].get("volumeClaimTemplates", [])}
    mounts = {"/tmp": folder / name}
    mounts["/tmp"].mkdir()
    for mount in CONTAINERS[name]["volumeMounts"]:
        mounted = mounts[mount["mountPath"]] = folder / name / mount["name"]
        mounted.mkdir()
        secret = volumes[mount["name"]].get("secret", {"items": []})
        for item in secret["items"]:
            (mounted / item["path"]).write_bytes(secrets[secret["secretName"]][item["key"]])
            (mounted / item["path"]).chmod(secret["defaultMode"])
    probe = CONTAINERS[name].get("readinessProbe", {}).get("exec", {}).get("command")
    return Container(CONTAINERS[name]["args"], mounts, probe)


@pytest.mark.parametrize("version", ["1.28", kubernetes_validate.utils.latest_version()])
def test_every_built_in_object_fits_its_schema(version):
    assert {path.name for path in FOLDER.iterdir()} == {"kustomization.yaml", *KUSTOMIZATION["resources"]}
    for each in OBJECTS:
        if each["apiVersion"] != "keda.sh/v1alpha1":
            kubernetes_validate.validate(each, version, strict=True)


def test_each_selector_picks_its_own_pods_and_no_others():
    selectors = [(name, workload["selector"]["matchLabels"]) for name, workload in WORKLOADS.items()]
    selectors += [(name, service["selector"]) for name, service in of_kind("Service").items()]
    labels = {name: workload["template"]["metadata"]["labels"] for name, workload in WORKLOADS.items()}
    for name, selector in selectors:
        assert [pod for pod, its in labels.items() if selector.items() <= its.items()] == [name]
    assert WORKLOADS["broker"]["serviceName"] in of_kind("Service")
    assert of_kind("ScaledObject")["worker"]["scaleTargetRef"]["name"] in of_kind("Deployment")


@pytest.mark.parametrize(("name", "option"), [("broker", "bind"), ("gateway", "http")])
def test_services_and_probes_use_the_port_that_the_command_listens_on(name, option):
    its = CONTAINERS[name]
    probes = [its[key].get("tcpSocket") or its[key]["httpGet"] for key in its if key.endswith("Probe")]
    ports = [port["targetPort"] for port in of_kind("Service")[name]["ports"]] + [probe["port"] for probe in probes]
    (port,) = {port_named(each, its) for each in ports}
    assert Container(its["args"], {}).option(option).endswith(f"0.0.0.0:{port}")


def test_a_worker_has_its_gpus_and_the_time_to_drain():
    worker = Container(CONTAINERS["worker"]["args"], {})
    assert int(worker.option("tp")) == CONTAINERS["worker"]["resources"]["limits"]["nvidia.com/gpu"]
    assert float(worker.option("drain-timeout")) + HAND_OVER_S < PODS["worker"]["terminationGracePeriodSeconds"]


def test_the_images_are_the_dockerfiles():
    images = {image["name"] for image in KUSTOMIZATION["images"]}
    assert {each["image"] for each in CONTAINERS.values()} == images
    assert {image.removeprefix("promptmill-") for image in images} <= set(docker_targets())


@runs("deploy.md#kubernetes", "install", None)
def test_the_manual_makes_the_namespace_the_images_and_the_secrets_that_the_pods_name(offline, install):
    namespace, *made = objects_made(offline, install)
    assert {each["metadata"]["namespace"] for each in made} == {namespace["metadata"]["name"]}
    pods = [each["spec"]["template"]["spec"] for each in made if "template" in each.get("spec", ())]
    assert len(pods) == len(PODS)

    images = {pod["containers"][0]["image"] for pod in pods}
    targets = {image: image.rpartition("promptmill-")[2].partition(":")[0] for image in images}
    builds = {f"build --target {target} --tag {image} ." for image, target in targets.items()}
    assert {*(offline.folder / "docker.txt").read_text().splitlines()} == builds | {f"push {each}" for each in images}

    secrets = secrets_in(made)
    assert secrets[TOKEN["name"]][TOKEN["key"]].decode().isprintable()  # A newline would spoil KEDA's header.
    for secret in [volume["secret"] for pod in pods for volume in pod["volumes"] if "secret" in volume]:
        assert {item["key"] for item in secret["items"]} <= secrets[secret["secretName"]].keys()


def test_each_pod_gets_only_its_own_key():
    for name, role in (("broker", "broker"), ("gateway", "admin"), ("worker", "worker")):
        (secret,) = [volume["secret"] for volume in PODS[name]["volumes"] if "secret" in volume]
        assert [item["key"] for item in secret["items"]] == [f"{role}.key"]
        assert "fsGroup" in PODS[name]["securityContext"]  # or else only root could read it
        assert not any("subPath" in mount for mount in CONTAINERS[name]["volumeMounts"])


@pytest.mark.slow
@runs("deploy.md#kubernetes", "install", "use")
def test_the_commands_make_a_pool_whose_backlog_calls_for_the_first_worker(offline, install, use):
    shell, secrets = offline, secrets_in(objects_made(offline, install))
    keys, token = shell.folder / "keys", secrets[TOKEN["name"]][TOKEN["key"]].decode()
    broker, gateway, worker = (container(name, shell.folder, secrets) for name in ("broker", "gateway", "worker"))
    services = {
        f"{name}:{port['port']}": port_named(port["targetPort"], CONTAINERS[name])
        for name, service in of_kind("Service").items()
        for port in service["ports"]
    }
    host = Host(shell, services)
    # KEDA runs in a namespace of its own, so it needs the service's long name.
    url = TRIGGER["metadata"]["url"].replace(f".{KUSTOMIZATION['namespace']}.svc:", ":", 1)
    assert url != TRIGGER["metadata"]["url"]

    def backlog():
        families = {family.name: family for family in text_string_to_metric_families(host.get(url, token).text)}
        return families[TRIGGER["metadata"]["valueLocation"]].samples[0].value

    for each in (broker, gateway):
        host.start(each)
    health = str(httpx.URL(url).join(CONTAINERS["gateway"]["readinessProbe"]["httpGet"]["path"]))
    wait_until(lambda: (response := host.get(health)) is not None and response.is_success)
    assert backlog() == 0
    # The forwarded port is where `submit` looks by default. Here a variable leads it to the service instead.
    [_kubectl, _n, namespace, _forward, service, port, _background], _submit = use.commands
    assert (namespace, f"tcp://127.0.0.1:{port}") == (KUSTOMIZATION["namespace"], DEFAULT_BROKER)
    address = "tcp://" + host.address(f"{service.removeprefix('service/')}:{port}")
    write_rows(shell.folder / "prompts.jsonl", sentences(30))
    name = use.replace(" &\n", " > /dev/null\n").run(shell, before=WITHOUT_A_CLUSTER, PROMPTMILL_BROKER=address)
    with Client(address, key=keys / "client.key") as client:
        job = client.job(name.strip())
        wait_until(lambda: backlog() == 30)
        assert not host.passes_probe(worker)
        running = host.start(worker, "--engine=sim", "--step-ms=5")
        wait_until(lambda: host.passes_probe(worker))
        job.wait()
        wait_until(lambda: backlog() == 0)
        stop_in_mid_job(host, running, keys)
        client.submit(sentences(7))
        wait_until(lambda: backlog() == 7)
        # KEDA reads the first series, which must not be that of a model with nothing to do.
        client.submit(sentences(5), model="second")
        wait_until(lambda: backlog() == 12)
