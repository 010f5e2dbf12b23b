"""What the compose files and the Dockerfile promise, read from the configuration that Compose resolves."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from forgeway.settings import load_settings
from tests.support.compose import ROOT, resolve

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module", params=[None, "compose.cpu.yaml", "compose.split.yaml", "docs"])
def services(request, tmp_path_factory):
    folder, override = tmp_path_factory.mktemp("compose"), request.param
    if override == "docs":
        override = "compose.override.yaml"
        (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/deploy.md").read_text(), re.DOTALL)
        (folder / override).write_text(example)
    return resolve(folder, *filter(None, [override]))["services"]


def engines(services):
    return [service for service in services.values() if "8000" in service.get("expose", [])]


def test_only_the_gateway_is_published_and_by_default_only_on_loopback(services):
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert list(published) == ["gateway"]
    assert [port["host_ip"] for port in published["gateway"]] == ["127.0.0.1"]


def test_no_service_runs_as_root(services):
    for service in services.values():
        assert service["cap_drop"] == ["ALL"]
        if "build" in service:
            stage = DOCKERFILE.split(f" AS {service['build']['target']}\n")[1].split("\nFROM")[0]
            assert "\nUSER 2000:0\n" in stage
        else:
            assert service["user"] in ("2000:0", "postgres")


def test_every_server_has_a_health_check(services):
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"setup", "trainer"}


def test_every_server_comes_back_after_a_reboot(services):
    policies = {name: service.get("restart") for name, service in services.items() if name != "setup"}
    assert set(policies.values()) == {"unless-stopped"}


def test_the_trainer_is_given_a_gpu_only_if_it_reserves_one(services):
    assert bool(services["trainer"]["environment"]["CUDA_VISIBLE_DEVICES"]) == ("deploy" in services["trainer"])


def test_engines_see_the_weights_where_the_trainer_writes_them_and_no_key(services):
    written = {volume["source"]: volume["target"] for volume in services["trainer"]["volumes"]}["weights"]
    assert written == services["trainer"]["environment"]["FORGEWAY_HOME"] + "/weights"
    assert engines(services)
    for engine in engines(services):
        volumes = {volume["source"]: volume for volume in engine["volumes"]}
        assert (volumes["weights"]["target"], volumes["weights"]["read_only"]) == (written, True)
        assert not volumes.keys() & {"home", "database-key"}


def test_the_gateways_settings_are_valid_and_name_every_engine(services, monkeypatch):
    for name, value in services["gateway"]["environment"].items():
        if value and name != "FORGEWAY_CONFIG":
            monkeypatch.setenv(name, value)
    engine = load_settings().engine
    named = [services[url.removeprefix("http://").removesuffix(":8000")] for url in engine.urls + engine.prefill_urls]
    assert len(named) == len(engines(services))
    assert all(service in named for service in engines(services))


def test_vllm_and_the_trainer_reserve_gpus_unless_the_cpu_override_is_given(services):
    on_vllm = "image" in services["engine"]
    assert {"deploy" in service for service in (services["trainer"], *engines(services))} == {on_vllm}


def test_vllms_image_is_the_version_that_the_tests_run(services):
    (tested,) = re.findall(r"^version=(.+)$", (ROOT / "scripts/install-vllm.sh").read_text(), re.MULTILINE)
    images = {service.get("image") for service in services.values()} - {None, services["postgres"]["image"]}
    assert images <= {f"vllm/vllm-openai:v{tested}"}


def test_vllm_finds_its_extension_where_forgeways_image_has_it(tmp_path):
    (workdir,) = re.findall(r"^WORKDIR (.+)$", DOCKERFILE, re.MULTILINE)
    (bind,) = [volume for volume in resolve(tmp_path)["services"]["engine"]["volumes"] if volume["type"] == "bind"]
    assert bind["source"] == f"{tmp_path}/engine/vllm_extension"
    assert bind["target"] == f"{workdir}/engine/vllm_extension"


def test_the_image_gets_all_that_the_package_is_built_from_and_installs_groups_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    kept = set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert kept >= {
        "pyproject.toml",
        project["project"]["readme"],
        *project["tool"]["setuptools"]["package-dir"].values(),
    }
    groups = ",".join(re.findall(r'"\.\[(.+?)\]"', DOCKERFILE)).split(",")
    assert set(groups) <= project["project"]["optional-dependencies"].keys()


def test_the_variables_choose_the_builds_and_reach_every_vllm_without_the_keys(tmp_path):
    variables = {"VLLM_TAG": "v1-cu129", "TORCH_BACKEND": "cu129", "NCCL_DEBUG": "INFO", "FORGEWAY_ADMIN_KEY": "secret"}
    services = resolve(tmp_path, "compose.split.yaml", variables=variables)["services"]
    assert services["trainer"]["build"]["args"] == {"TORCH_BACKEND": "cu129"}
    assert {services[name]["image"] for name in ("engine", "prefill", "kv-pool")} == {"vllm/vllm-openai:v1-cu129"}
    for engine in engines(services):
        assert engine["environment"]["NCCL_DEBUG"] == "INFO"
        assert "secret" not in engine["environment"].values()


def echoing(folder, *programs, printing):
    """A PATH on which each of these programs only prints something."""
    for program in programs:
        (folder / program).write_text(f"#!/bin/sh\n{printing}\n")
        (folder / program).chmod(0o755)
    return f"{folder}{os.pathsep}{os.defpath}"


@pytest.mark.parametrize(
    ("variables", "settings", "share"),
    [
        ({}, "# gpu_memory_fraction = 0.3", "0.55"),
        ({"TRAINER_GPUS": "1,2", "ENGINE_GPUS": "0,1"}, "", "0.55"),
        ({"TRAINER_GPUS": "1", "ENGINE_GPUS": "10"}, "", ""),
        ({}, "train.gpu_memory_fraction = 0.3", ""),
        ({"FORGEWAY_TRAIN__GPU_MEMORY_FRACTION": "0.3"}, "", "0.3"),
    ],
)
def test_a_trainer_beside_vllm_is_held_to_a_share_unless_the_user_gives_one(tmp_path, variables, settings, share):
    trainer = resolve(tmp_path, variables=variables)["services"]["trainer"]
    (tmp_path / "settings").write_text(settings)
    echoing(tmp_path, "python3", printing="")
    path = echoing(tmp_path, "forgeway", "torchrun", printing='echo "$FORGEWAY_TRAIN__GPU_MEMORY_FRACTION|$*"')
    environment = {name: value for name, value in trainer["environment"].items() if value}
    environment |= {"PATH": path, "FORGEWAY_CONFIG": str(tmp_path / "settings")}
    printed = subprocess.check_output(trainer["command"], env=environment, text=True)
    assert printed.startswith(f"{share}|")
    assert printed.endswith("trainer --stay\n")


def test_vllm_starts_with_the_users_overrides_merged_into_ours(tmp_path):
    engine = resolve(tmp_path, variables={"VLLM_ARGS": "--hf-overrides.rope_theta 5"})["services"]["engine"]
    script = ROOT / engine["entrypoint"][1].removeprefix("/opt/forgeway/")
    (tmp_path / "line").write_text("""NAME='a b' vllm serve --hf-overrides '{"head_dtype": "float32"}'\n""")
    path = echoing(tmp_path, "vllm", printing='printf "%s\\n" "$NAME" "$@"')
    command = [sys.executable, "-I", "-S", script, tmp_path / "line", *engine["command"]]
    *words, overrides = subprocess.check_output(command, env={"PATH": path}, text=True).splitlines()
    assert words == ["a b", "serve", "--host", "0.0.0.0", "--port", "8000", "--hf-overrides"]
    assert json.loads(overrides) == {"head_dtype": "float32", "rope_theta": 5}
