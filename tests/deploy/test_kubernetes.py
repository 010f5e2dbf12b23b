"""The Kubernetes manifests: their schemas, and what they must agree on with each other and with the settings."""

import copy
import re
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml
from torch.distributed.run import get_args_parser

from forgeway.gateway.doctor.plan import Cards, Cluster, plan
from forgeway.settings import load_settings
from tests.support.compose import ROOT
from tests.support.published_configs import save_config

FOLDER = ROOT / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
RESOURCES = {
    (resource["kind"], resource["metadata"]["name"]): resource
    for name in KUSTOMIZATION["resources"]
    for resource in yaml.safe_load_all((FOLDER / name).read_text())
}
WORKLOADS = {name: each["spec"] for (kind, name), each in RESOURCES.items() if kind in ("StatefulSet", "Deployment")}
PODS = {name: workload["template"]["spec"] for name, workload in WORKLOADS.items()}


def containers(name):
    return [*PODS[name].get("initContainers", []), *PODS[name]["containers"]]


def gpus(name):
    return containers(name)[-1]["resources"]["limits"]["nvidia.com/gpu"]


def engine_flag(name):
    arguments = containers("engine")[-1]["args"]
    return int(arguments[arguments.index(name) + 1])


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_resource_passes_the_strict_schema(version):
    assert {*KUSTOMIZATION["resources"], "kustomization.yaml"} == {path.name for path in FOLDER.glob("*.yaml")}
    assert {kubernetes_validate.validate(each, version, strict=True) for each in RESOURCES.values()} == {version}

    misspelled = copy.deepcopy(RESOURCES["Deployment", "gateway"])
    misspelled["spec"]["template"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelled, version, strict=True)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_selected_by_its_service_and_mounts_only_volumes_that_exist(name):
    workload, pod = WORKLOADS[name], PODS[name]
    labels = workload["template"]["metadata"]["labels"]
    assert RESOURCES["Service", name]["spec"]["selector"] == workload["selector"]["matchLabels"] == labels

    own_claims = {claim["metadata"]["name"] for claim in workload.get("volumeClaimTemplates", [])}
    mounted = {mount["name"] for container in containers(name) for mount in container["volumeMounts"]}
    assert mounted == own_claims | {volume["name"] for volume in pod["volumes"]}
    for volume in pod["volumes"]:
        if claim := volume.get("persistentVolumeClaim"):
            assert RESOURCES["PersistentVolumeClaim", claim["claimName"]]["spec"]["accessModes"] == ["ReadWriteMany"]


def test_the_guide_creates_every_key_of_the_secret_and_engines_get_none_of_them():
    def required_keys(name):
        variables = [variable for container in containers(name) for variable in container["env"]]
        references = [variable.get("valueFrom", {}).get("secretKeyRef") for variable in variables]
        return {reference["key"] for reference in references if reference and not reference.get("optional")}

    created = set(re.findall(r"--from-literal ([\w-]+)=", (ROOT / "docs/guides/kubernetes.md").read_text()))
    assert set().union(*map(required_keys, PODS)) == created
    assert not required_keys("engine")


def test_no_pod_runs_as_root_and_all_see_the_weights_where_the_images_keep_them():
    assert all(pod["securityContext"]["runAsNonRoot"] for pod in PODS.values())
    assert "FORGEWAY_HOME=/data " in (ROOT / "Dockerfile").read_text()
    for name in ("engine", "gateway", "trainer"):
        (mount,) = (mount for mount in containers(name)[-1]["volumeMounts"] if mount["name"] == "weights")
        assert (mount["mountPath"], mount.get("readOnly", False)) == ("/data/weights", name == "engine")


def test_a_gateways_home_outlives_its_container():
    (mount,) = (mount for mount in containers("gateway")[0]["volumeMounts"] if mount["mountPath"] == "/data")
    assert {"name": mount["name"], "emptyDir": {}} in PODS["gateway"]["volumes"]


def test_the_settings_name_each_engine_and_the_database():
    settings = load_settings(FOLDER / "forgeway.toml")
    replicas = range(WORKLOADS["engine"]["replicas"])
    assert settings.engine.urls == [f"http://engine-{index}.engine:{engine_flag('--port')}" for index in replicas]
    assert engine_flag("--tensor-parallel-size") == gpus("engine")
    assert ("Service", urlsplit(settings.database_url.get_secret_value()).hostname) in RESOURCES


def test_torchrun_takes_the_trainers_command_and_waits_for_every_replica():
    _, *words = (word.replace("$(NODE_RANK)", "1") for word in containers("trainer")[0]["command"])
    arguments = get_args_parser().parse_args(words)
    assert (int(arguments.nnodes), arguments.node_rank) == (WORKLOADS["trainer"]["replicas"], 1)
    assert arguments.master_addr == f"trainer-0.{WORKLOADS['trainer']['serviceName']}"
    assert (arguments.training_script, arguments.training_script_args) == ("forgeway.trainer", ["--stay"])


def test_the_model_fits_the_cards_and_the_memory_that_the_manifests_ask_for(tmp_path):
    settings = load_settings(FOLDER / "forgeway.toml")
    settings = settings.model_copy(update={"model": save_config(settings.model, tmp_path)})
    node_memory = int(containers("trainer")[0]["resources"]["limits"]["memory"].removesuffix("Gi")) * 2**30
    cluster = Cluster(
        engine=Cards(gpus("engine"), 80 * 2**30),
        trainer=Cards(gpus("trainer") * WORKLOADS["trainer"]["replicas"], 80 * 2**30),
        host_memory=node_memory / gpus("trainer"),
        context=engine_flag("--max-model-len"),
    )
    assert {finding.result for finding in plan(settings, cluster)} == {"ok"}


def test_the_guides_kubectl_commands_name_what_the_manifests_create():
    lines = re.findall(r"^kubectl .*", (ROOT / "docs/guides/kubernetes.md").read_text(), re.MULTILINE)
    commands = "\n".join(lines)
    assert set(re.findall(r"namespace (\S+)", commands)) == {KUSTOMIZATION["namespace"]}
    assert re.findall(r"--kustomize (\S+)", commands) == [FOLDER.name]
    assert set(re.findall(r"app=(\w+)", commands)) <= set(WORKLOADS)
    named = set(re.findall(r"(deployment|statefulset)/(\w+)", commands))
    assert named and named <= {(kind.lower(), name) for kind, name in RESOURCES}
