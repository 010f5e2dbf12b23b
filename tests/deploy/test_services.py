"""Each compose file's own commands, run as local processes through one training step."""

import json
import shlex
import subprocess

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from forgeway import Client
from tests.support.compose import resolve, running_locally
from tests.support.stack import eventually
from tests.support.vllm import CPU_ARGUMENTS, VLLM, save_tiny_llama

SETTINGS = """
engine.prefill_min_tokens = 128
window.group_size = 2
train = {groups_per_step = 1, max_steps = 1, learning_rate = 1e-2}
"""
MESSAGES = [{"role": "user", "content": "Count: " + " ".join(map(str, range(100)))}]


def start(folder, *overrides, **variables):
    (folder / "forgeway.toml").write_text(SETTINGS)
    variables |= {
        "SETTINGS_FILE": "./forgeway.toml",
        "FORGEWAY_MODEL": save_tiny_llama(folder / "model"),
        "VLLM_ARGS": shlex.join(CPU_ARGUMENTS),
        "PREFILL_ARGS": shlex.join(CPU_ARGUMENTS),
    }
    project = resolve(folder, *overrides, variables=variables)
    if "compose.cpu.yaml" not in overrides:  # there is no GPU here, and a trainer that is given one would exit
        project["services"]["trainer"]["environment"]["CUDA_VISIBLE_DEVICES"] = ""
    return running_locally(project, folder / "containers")


def ask(base_url, api_key):
    with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        reply = client.chat.completions.with_raw_response.create(model="policy", messages=MESSAGES, max_tokens=4)
        return reply.headers["x-forgeway-version"]


def train_one_step(local):
    url = local.url("gateway", 8400)
    admin_key, agent_key = (
        local.exec("gateway", "cat", f"/data/{who}_key").stdout.strip() for who in ("admin", "agent")
    )
    with pytest.raises(openai.AuthenticationError):
        ask(f"{url}/v1", "a guess")
    with Client(url, admin_key) as forge:
        for reward, episode in enumerate(forge.open_group("count").episodes):
            assert ask(episode.base_url, episode.api_key) == "0"
            episode.finish(reward=reward)
    trainer = local.processes["trainer"]
    eventually(lambda: "idle until stopped" in trainer.log.read_text() or trainer.process.poll() is not None, 300)
    eventually(
        lambda: httpx.get(f"{url}/api/status", headers={"authorization": f"Bearer {admin_key}"}).json()["version"]
    )
    assert ask(f"{url}/v1", agent_key) == "1"
    status = json.loads(local.exec("gateway", "forgeway", "status", "--json").stdout)
    assert (status["step"], status["version"]) == (1, 1)
    assert trainer.process.poll() is None, local.logs()


@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["0", "0,1"], ids=["one rank", "two ranks"])
def test_the_cpu_override_trains_a_step_and_keeps_its_keys_on_the_next_start(tmp_path, gpus):
    with start(tmp_path, "compose.cpu.yaml", TRAINER_GPUS=gpus) as local:
        train_one_step(local)
        secrets = ("cat", "/data/agent_key", "/data/pgpass")
        before = local.exec("gateway", *secrets).stdout
        assert local.exec("setup", *local.services["setup"]["command"]).returncode == 0
        assert local.exec("gateway", *secrets).stdout == before


@pytest.mark.vllm
def test_the_default_file_trains_a_step_on_vllm(tmp_path):
    with start(tmp_path) as local:
        train_one_step(local)
        doctor = local.exec("gateway", "forgeway", "doctor")
        assert doctor.returncode == 0, doctor.stdout + doctor.stderr


@pytest.mark.vllm
def test_the_split_override_trains_a_step_and_its_pool_shares_prefixes_within_a_version_only(tmp_path):
    if subprocess.run([VLLM.with_name("python"), "-c", "import mooncake.store"], capture_output=True).returncode:
        pytest.skip("Mooncake needs system libraries: apt-get install libibverbs1 libnuma1 libcurl4")
    with start(tmp_path, "compose.split.yaml", KV_POOL_SIZE="64MB") as local:
        train_one_step(local)
        engine, prefill = local.url("engine", 8000), local.url("prefill", 8000)
        families = text_string_to_metric_families(httpx.get(f"{engine}/metrics").text)
        handovers = {sample.name: sample.value for family in families for sample in family.samples}
        assert handovers["vllm:nixl_xfer_time_seconds_count"] > 0

        def complete(url, **fields):
            body = {"prompt": list(range(1000, 1400)), "max_tokens": 4, "seed": 1, "logprobs": 0} | fields
            reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60).raise_for_status().json()
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return cached, reply["choices"][0]["logprobs"]["token_logprobs"]

        adapter = [card["id"] for card in httpx.get(f"{engine}/v1/models").json()["data"] if card["parent"]][-1]
        _, logprobs = complete(prefill, model=adapter, cache_salt="a")
        assert complete(engine, cache_salt="a")[0] == 0
        assert complete(engine, model=adapter, cache_salt="b")[0] == 0
        assert complete(engine, model=adapter, cache_salt="a") == (384, pytest.approx(logprobs, abs=1e-3))
