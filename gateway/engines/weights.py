"""Putting a version's weights on an engine, and proving that they are there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forgeway.types import Probe, Version

from .client import EngineClient, EngineError
from .probes import Card, judge, score

LABEL = "forgeway:"
"""Starts the label that we give an engine's full weights. Any other label means that they are still the base model's."""
UNPROVEN = f"{LABEL}unproven"
NO_SWAP_ROUTES = "has no routes that swap weights; start it with VLLM_SERVER_DEV_MODE=1"
_SEES_FOLDER = "it must see the trainer's weights folder under the same path"


class Refused(Exception):
    """The engine is there, but cannot serve the version. The text completes "engine URL …"."""


async def load_adapter(client: EngineClient, version: Version) -> None:
    try:
        await client.post("/v1/load_lora_adapter", {"lora_name": version.name, "lora_path": version.path})
    except EngineError as error:
        if error.status is None:
            raise
        if error.status == 400 and "already" in error.said:
            return
        start = "start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
        if error.status in (404, 405) and not any(word in error.said.lower() for word in ("adapter", "lora", "/")):
            raise Refused(f"does not load adapters while it runs; {start}") from None
        fix = f"{start} --max-lora-rank {version.lora_rank} (or more)"
        raise Refused(
            f"cannot load the adapter ({error.said}); {_SEES_FOLDER if error.status == 404 else fix}"
        ) from None


async def unload_adapter(client: EngineClient, name: str) -> None:
    try:
        await client.post("/v1/unload_lora_adapter", {"lora_name": name})
    except EngineError as error:
        if error.status is None:
            raise


async def replace_weights(client: EngineClient, path: str, *, drained: bool, shared_cache: bool) -> None:
    """After a failure the engine stays paused: it has no weights, and its next request would end it."""
    # Salts keep the versions apart anyway, and clearing a shared cache would empty it for the other engines too.
    options = f"mode={'wait' if drained else 'abort'}&clear_cache={'false' if shared_cache else 'true'}"
    with _refusing("cannot be paused", "see its log"):
        await client.post(f"/pause?{options}")
        await set_label(client, UNPROVEN)
    with _refusing("cannot load the weights", f"the checkpoint must be whole, and {_SEES_FOLDER}"):
        await client.post(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}, seconds=3600
        )
    await client.post("/resume")


async def set_label(client: EngineClient, label: str) -> None:
    await client.post("/update_weight_version", {"new_version": label})


async def load_draft(client: EngineClient, folder: Path) -> None:
    """The policy checks every drafted token, so a draft can be swapped under running calls."""
    with _refusing("cannot swap its draft", "start it as `forgeway engine --print-vllm-command` prints"):
        await client.post(
            "/collective_rpc", {"method": "reload_draft_weights", "kwargs": {"weights_path": str(folder)}}
        )


async def prove(
    client: EngineClient, base: Card, version: Version, *, tolerance: float, earlier: Probe | None = None
) -> None:
    if version.probe is None:
        return
    with _refusing("cannot score the probe", "run `forgeway doctor`"):
        logprobs = await score(client, version.name if version.lora_rank else base.id, version.probe.ids)
    if problem := judge(logprobs, version.probe, tolerance=tolerance, earlier=[earlier]):
        raise Refused(problem)


@contextmanager
def _refusing(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        if error.status is None:
            raise
        raise Refused(f"{what} ({error.said or error}); {fix}") from None
