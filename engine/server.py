"""The subset of vLLM's HTTP API that the gateway uses."""

import asyncio
import logging
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import Body, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from transformers.utils.logging import disable_progress_bar

from forgeway import __version__
from forgeway.errors import ForgewayError

from .completions import complete, error_response
from .core import MAX_RUNNING, Engine, NotFound, PauseMode
from .request import Completion, Generate

log = logging.getLogger(__name__)

Text = Annotated[str, Body(embed=True, min_length=1)]


def serve(model: str, listener: socket.socket) -> None:
    disable_progress_bar()
    engine = Engine(model)
    host, port = listener.getsockname()[:2]
    log.info("serving %s on %s:%d, with a context of %d tokens", model, host, port, engine.max_model_len)
    # The gateway keeps idle connections open; closing them first would race with its next call.
    config = uvicorn.Config(
        create_app(engine), log_config=None, access_log=False, timeout_keep_alive=600, timeout_graceful_shutdown=2
    )
    _Server(config, engine).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine) -> None:
        super().__init__(config)
        self._engine = engine

    async def main_loop(self) -> None:
        stepping = asyncio.create_task(self._engine.run())
        await super().main_loop()
        self._engine.abort_all()
        stepping.cancel()


def create_app(engine: Engine) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.exception_handler(ForgewayError)
    async def refused(_: Request, error: ForgewayError) -> Response:
        return error_response(404 if isinstance(error, NotFound) else 400, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:2])) or "body"
        return error_response(400, f"{field}: {first['msg'].removeprefix('Value error, ')}")

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": f"forgeway-{__version__}"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(_Metrics(engine)), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        cards = [{"id": engine.name, "root": engine.name, "parent": None, "max_model_len": engine.max_model_len}]
        for name, adapter in engine.adapters.items():
            cards.append({"id": name, "root": str(adapter.path), "parent": engine.name, "max_model_len": None})
        return {"object": "list", "data": [card | {"object": "model", "owned_by": "forgeway"} for card in cards]}

    @app.post("/v1/completions")
    async def completions(params: Completion, http: Request) -> Response:
        return await complete(engine, params, http)

    @app.post("/inference/v1/generate")
    async def generate(params: Generate, http: Request) -> Response:
        return await complete(engine, params, http)

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(lora_name: Text, lora_path: Text) -> Response:
        await engine.load_adapter(lora_name, Path(lora_path))
        return PlainTextResponse(f"Success: LoRA adapter '{lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(lora_name: Text) -> Response:
        engine.unload_adapter(lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{lora_name}' removed successfully.")

    @app.post("/pause")
    async def pause(mode: PauseMode = "abort", clear_cache: bool = True) -> dict[str, str]:
        await engine.pause(mode)
        if clear_cache:
            await engine.clear_cache()
        return {"status": "paused"}

    @app.post("/resume")
    async def resume() -> dict[str, str]:
        engine.resume()
        return {"status": "resumed"}

    @app.get("/is_paused")
    async def is_paused() -> dict[str, bool]:
        return {"is_paused": engine.paused}

    @app.post("/collective_rpc")
    async def collective_rpc(
        method: Annotated[Literal["reload_weights"], Body()], kwargs: Annotated[dict[str, str], Body()]
    ) -> Any:
        try:
            await engine.reload_weights(Path(kwargs.get("weights_path", engine.name)))
        except ForgewayError as error:
            return error_response(500, str(error))
        return {"results": [None]}

    @app.post("/update_weight_version")
    async def update_weight_version(new_version: Text) -> dict[str, Any]:
        engine.weight_label = new_version
        return {"success": True, "new_version": new_version}

    @app.get("/weight_info")
    async def weight_info() -> dict[str, str]:
        return {"weight_version": engine.weight_label}

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> dict[str, bool]:
        if idle := not engine.requests:
            await engine.clear_cache()
        return {"success": idle}

    return app


class _Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> list[Metric]:
        engine = self._engine
        gauges: dict[str, float] = {
            "num_requests_running": min(len(engine.requests), MAX_RUNNING),
            "num_requests_waiting": max(len(engine.requests) - MAX_RUNNING, 0),
            "kv_cache_usage_perc": engine.runner.usage if engine.requests else 0,
        }
        counters = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
        families: list[Metric] = []
        for name, value in (gauges | {name: engine.counts[name] for name in counters}).items():
            kind = GaugeMetricFamily if name in gauges else CounterMetricFamily
            family = kind(f"vllm:{name}", "As in vLLM.", labels=["engine", "model_name"])
            family.add_metric(["0", engine.name], value)
            families.append(family)
        return families
