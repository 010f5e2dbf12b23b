"""The weight swap: the requests that load a version into an engine, and the check that it took effect.

A LoRA adapter is loaded beside the others while calls run. Full weights replace the old ones while the engine is paused,
and are labelled as unverified until their logprobs have matched the trainer's.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from forgeway.types import CANARY_FOLDER, Probe, Version

from ..client import LOAD_SECONDS, BadResponse, EngineClient
from ..probes import ModelCard, compare_canary, compare_with_trainer, score

LABEL_PREFIX = "forgeway:"
"""Starts the label that we give an engine's full weights. Any other label means that they are still the base model's."""
UNVERIFIED_LABEL = f"{LABEL_PREFIX}unproven"
"""Starts the label of full weights that have not been verified."""
NO_SWAP_ROUTES = "has no routes that swap weights; start it with VLLM_SERVER_DEV_MODE=1"
NO_GENERATE_ROUTE = "makes new calls wait for its longest reply at each swap; start it with --enable-scale-out"
_SEES_FOLDER = "it must see the trainer's weights folder under the same path"

PauseMode = Literal["keep", "wait", "abort"]


class LoadFailed(Exception):
    """The engine answers, but cannot serve the version. The text completes "engine URL …"."""


async def load_adapter(client: EngineClient, version: Version) -> None:
    try:
        request = {"lora_name": version.name, "lora_path": version.path}
        await client.post("/v1/load_lora_adapter", request, seconds=LOAD_SECONDS)
    except BadResponse as error:
        if error.status == 400 and "already" in error.detail:
            return
        start = "start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
        # vLLM answers 404 both for a missing route and for a missing folder. Only its message tells them apart.
        about_adapter = any(word in error.detail.lower() for word in ("adapter", "lora", "/"))
        if error.status in (404, 405) and not about_adapter:
            raise LoadFailed(f"does not load adapters while it runs; {start}") from None
        fix = _SEES_FOLDER if error.status == 404 else f"{start} --max-lora-rank {version.lora_rank} (or more)"
        raise LoadFailed(f"cannot load the adapter ({error.detail}); {fix}") from None


async def unload_adapter(client: EngineClient, name: str) -> None:
    with suppress(BadResponse):
        await client.post("/v1/unload_lora_adapter", {"lora_name": name})


def new_trial_label() -> str:
    return f"{UNVERIFIED_LABEL}-{secrets.token_hex(8)}"


async def pause(client: EngineClient, mode: PauseMode, *, clear_cache: bool, seconds: float) -> None:
    """Clearing the cache makes the replies that are kept recompute their KV, under the weights that they go on with."""
    with _as_load_failure("cannot be paused", "see its log"):
        await client.post(f"/pause?mode={mode}&clear_cache={str(clear_cache).lower()}", seconds=seconds)


async def replace_weights(client: EngineClient, path: str, label: str) -> None:
    """Reload a paused engine and resume it. After a failure it stays paused: a step without weights would crash it."""
    with _as_load_failure("cannot label its weights", "see its log"):
        await set_label(client, label)
    with _as_load_failure("cannot load the weights", f"the checkpoint must be whole, and {_SEES_FOLDER}"):
        request = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        await client.post("/collective_rpc", request, seconds=LOAD_SECONDS)
    await client.post("/resume")


async def set_label(client: EngineClient, label: str) -> None:
    await client.post("/update_weight_version", {"new_version": label})


async def load_draft(client: EngineClient, folder: Path) -> None:
    """The policy checks every drafted token, so a draft can be swapped under running calls."""
    with _as_load_failure("cannot swap its draft", "start it as `forgeway engine --print-vllm-command` prints"):
        request = {"method": "reload_draft_weights", "kwargs": {"weights_path": str(folder)}}
        await client.post("/collective_rpc", request, seconds=LOAD_SECONDS)


async def verify(
    client: EngineClient, base: ModelCard, version: Version, *, tolerance: float, earlier: Probe | None = None
) -> None:
    """Raise `LoadFailed` unless the engine scores the version's probe as the trainer did."""
    if version.probe is None:
        return
    with _as_load_failure("cannot score the probe", "run `forgeway doctor`"):
        logprobs = await score(client, version.name if version.lora_rank else base.id, version.probe.ids)
    if problem := compare_with_trainer(logprobs, version.probe, tolerance=tolerance, earlier=earlier):
        raise LoadFailed(problem)


async def verify_canary(client: EngineClient, base: ModelCard, version: Version) -> None:
    """Raise `LoadFailed` unless the engine applies the strong adapter that the trainer saved with this version.

    Only the engine reads the folder, so the gateway needs neither torch nor the weights.
    """
    assert version.probe is not None
    canary = replace(version, name=f"{version.name}-canary", path=f"{version.path}/{CANARY_FOLDER}")
    with _as_load_failure("cannot score the probe", "run `forgeway doctor`"):
        plain = await score(client, base.id, version.probe.ids)
        await load_adapter(client, canary)
        try:
            adapted = await score(client, canary.name, version.probe.ids)
        finally:
            await unload_adapter(client, canary.name)
    if problem := compare_canary(plain, adapted, version.probe):
        raise LoadFailed(problem)


@contextmanager
def _as_load_failure(what: str, fix: str) -> Iterator[None]:
    """An error response means that the load failed. No response at all means that the engine is down."""
    try:
        yield
    except BadResponse as error:
        raise LoadFailed(f"{what} ({error.detail or error}); {fix}") from None
