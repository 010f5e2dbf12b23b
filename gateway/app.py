"""The gateway as an ASGI app: its routes, its error responses, and the tasks that run for as long as it does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from forgeway import __version__, jsontext
from forgeway.home import admin_key, viewer_key
from forgeway.pool import Conflict, NotFound, Pool, Unavailable

from .api.agents import AgentRoutes, agent_path_params, protocol_of
from .api.auth import AuthMiddleware
from .api.control import control_routes
from .api.keys import Keys
from .api.launcher import launcher_routes
from .background import BackgroundTasks
from .call.serve import DATABASE_SECONDS, CallServer
from .conversation import Refusal
from .dashboard import data_routes, page_routes
from .engines import Fleet
from .metrics import metrics_routes
from .rewards import Grader
from .routing_replay import RoutingReplay
from .text import Codec
from .upstreams import UpstreamServer

_ROUTES = "agents POST to chat/completions, responses or messages, under /v1 or /e/{episode}/v1"


class _App(FastAPI):
    """Agents' calls skip the router and FastAPI's middleware, which they do not need and each chunk would pass through."""

    agents: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (params := agent_path_params(scope.get("path", ""))) is None:
            return await super().__call__(scope, receive, send)
        return await self.agents({**scope, "path_params": params}, receive, send)


@asynccontextmanager
async def running_app(pool: Pool, codec: Codec, keys: Keys, grader: Grader) -> AsyncIterator[FastAPI]:
    await pool.rescoring.record_rules()
    if from_0_1 := await pool.experiment.is_from_0_1():
        codec = codec.with_formats_of_0_1()
    replay = RoutingReplay(pool.retrying(DATABASE_SECONDS), from_0_1=from_0_1)
    fleet = Fleet(pool, codec, replay.need)
    server = CallServer(pool, codec, fleet, grader, replay, from_0_1=from_0_1)
    upstreams = UpstreamServer(pool, codec, fleet, server)
    background = BackgroundTasks(pool, fleet, server)

    app = _App(title="Forgeway", version=__version__, openapi_url="/api/openapi.json", docs_url=None, redoc_url=None)
    app.state.stopping = lambda: False
    viewer, agents = viewer_key(admin_key(pool.settings)), AgentRoutes(pool, keys, server, upstreams)
    app.agents = AuthMiddleware(agents, keys, viewer)
    app.router.routes += agents.routes()  # to be listed, and for the redirect of a trailing slash
    # An episode must not be scored while the note that its call failed is still on its way to Postgres.
    after_faults = [Depends(server.faults.all_written)]
    app.include_router(control_routes(pool, keys, fleet, server.clear_caches), dependencies=after_faults)
    for router in (launcher_routes(pool), data_routes(pool, codec, viewer), page_routes(), metrics_routes(pool)):
        app.include_router(router)
    app.add_middleware(AuthMiddleware, keys=keys, viewer_key=viewer)
    for kind in (Refusal, NotFound, Conflict, Unavailable, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)

    @app.get("/health", include_in_schema=False)
    async def health() -> dict[str, str]:
        if pool.full_disk():
            raise Refusal(503, "not_ready", "the disk of the gateway's database is full; see `forgeway status`")
        if not (fleet.ready and background.database_answers):
            # This route needs no key, so it names no address.
            missing = "its database" if fleet.ready else "an engine"
            raise Refusal(503, "not_ready", f"the gateway is waiting for {missing}; see `forgeway status`")
        return {"status": "ok"}

    async with aclosing(upstreams), fleet.running(), pool.reporting("gateway", background.report):
        task = asyncio.create_task(background.run())
        try:
            yield app
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            await server.faults.close()


async def _error_response(request: Request, error: Exception) -> Response:
    refusal = _refusal(request, error)
    body = protocol_of(request.scope["path"], request.headers).error_body(refusal)
    headers = {"retry-after": "1"} if refusal.status in (429, 503) else getattr(error, "headers", None)
    return Response(jsontext.dumps(body), refusal.status, headers, "application/json")


def _refusal(request: Request, error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = str(first["loc"][1]) if len(first["loc"]) > 1 else None
        reason = "no such field" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        return Refusal(422, "invalid_request", f"{field or 'the body'}: {reason}", param=field)
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}; {_ROUTES}"
        return Refusal(error.status_code, "unknown_route", message)
    if isinstance(error, Unavailable):
        return Refusal(503, "database_unavailable", str(error))
    if isinstance(error, NotFound):
        return Refusal(404, "not_found", str(error))
    return Refusal(409, "conflict", str(error))
