"""Real engine processes for tests (vLLM on the CPU, or the built-in one) and tiny checkpoints that both can serve."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from forgeway.engine.vllm_command import vllm_command
from forgeway.settings import Settings
from forgeway.up.ports import free_port
from tests.support.forked import start_command
from tests.support.tiny_models import tiny_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = Path(__file__).parents[2] / ".venv-vllm" / "bin" / "vllm"
PLUGIN = Path(__file__).with_name("vllm_plugin")
CONTEXT = 1024

CPU_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # or the first request compiles kernels for half a minute
}
CPU_ARGUMENTS = ["--dtype", "float32", "--enforce-eager", "--max-model-len", str(CONTEXT)]


def save_tiny_llama(folder, seed=0, **config):
    """A random llama with SmolLM2's tokenizer. vLLM's CPU attention needs heads at least 32 wide."""
    shape = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": CONTEXT}
    tiny_model("llama", seed, **shape | config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return Path(folder)


def save_random_adapter(model, folder, seed=0, rank=8):
    """Save a LoRA on all linear layers that changes the logprobs a lot. Returns `model`, wrapped in that LoRA."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted.eval()


@dataclass
class EngineProcess:
    url: str
    process: subprocess.Popen
    log: Path

    def wait_until_healthy(self, seconds=600):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", timeout=30).is_success:
                    return self
            time.sleep(0.25)
        raise AssertionError(f"the engine did not start:\n{self.log.read_text()[-6000:]}")


@contextmanager
def running(command, environment, port, *, wait=True):
    """Run a server in a process group of its own, since vLLM has children, and end the whole group afterwards."""
    with tempfile.NamedTemporaryFile(prefix="engine-", suffix=".log") as log:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
        engine = EngineProcess(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            yield engine.wait_until_healthy() if wait else engine
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def running_builtin(model, *, wait=True):
    port = free_port()
    environment = os.environ | {"FORGEWAY_CONFIG": os.devnull, "OMP_NUM_THREADS": "1"}
    with tempfile.NamedTemporaryFile(prefix="engine-", suffix=".log") as log:
        process = start_command(["engine", "--model", model, "--port", port], env=environment, stdout=log, stderr=log)
        engine = EngineProcess(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            yield engine.wait_until_healthy() if wait else engine
        finally:
            process.kill()
            process.wait()


def running_vllm(model, *arguments, settings=None, environment=None, wait=True):
    """vLLM as `--print-vllm-command` prints it for `settings` (nested like the file), with the swap routes on.

    To start several at once, pass `wait=False` and call `wait_until_healthy()` on each.
    """
    if not VLLM.exists():
        pytest.fail("vLLM is not installed; run scripts/install-vllm.sh")
    port = free_port()
    printed = vllm_command(
        Settings.model_validate({"model": str(model)} | (settings or {})), host="127.0.0.1", port=port
    )
    variables = CPU_ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"} | printed.environment | (environment or {})
    return running([VLLM, "serve", *printed.arguments, *CPU_ARGUMENTS, *arguments], variables, port, wait=wait)


def running_vllm_with_experts(model, *arguments, environment=None, **options):
    """`running_vllm` with the plugin without which a mixture has no LoRA, routes or reloads on a CPU."""
    return running_vllm(model, *arguments, environment={"PYTHONPATH": str(PLUGIN)} | (environment or {}), **options)
