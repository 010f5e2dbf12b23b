"""The routes that agents call. They are plain ASGI, because they are the hot path: a body is read and parsed once.

Every error is answered in the shape of the protocol that the client speaks.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from forgeway.pool import Pool
from forgeway.types import PINNED_PREFIX

from .. import limits, offload
from ..call.errors import as_refusal
from ..call.placement import Caller, check_access
from ..call.response import ResponseWriter, send_json, send_refusal
from ..call.serve import CallServer
from ..conversation import Refusal
from ..metrics import count_refusal
from ..protocols import PROTOCOLS, Exchange, WireProtocol
from ..upstreams import Incoming, UpstreamServer
from .keys import Keys, presented_key

_EPISODE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_BASES = ("/e/{episode}/v1", "/v1", "/e/{episode}", "", "/e/{episode}/v1/v1")
"""Anthropic's clients add `/v1` themselves, so an episode's unchanged base_url leads them to the last of these."""
_BY_PATH = {protocol.path: protocol for protocol in PROTOCOLS}
_PATHS = (*_BY_PATH, "messages/count_tokens", "models")
_ANY_ROUTE = re.compile(f"(?:/e/(?P<episode>[^/]+)(?:/v1){{0,2}}|/v1)?/(?:{'|'.join(_PATHS)})")


def protocol_of(path: str, headers: Mapping[str, str]) -> WireProtocol:
    """The protocol in whose shape an error on this path is given."""
    anthropic = path.endswith(("/messages", "/count_tokens")) or "anthropic-version" in headers
    return _BY_PATH["messages" if anthropic else "chat/completions"]


def agent_path_params(path: str) -> dict[str, str | None] | None:
    """None unless the path is one of the agents' routes."""
    route = _ANY_ROUTE.fullmatch(path)
    return route and route.groupdict()


def read_headers(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


async def read_body(receive: Receive, headers: Mapping[str, str], max_bytes: int) -> bytes:
    too_large = Refusal(413, "request_too_large", f"the body is larger than {max_bytes // 2**20} MiB; send less")
    if int(headers.get("content-length") or 0) > max_bytes:
        raise too_large
    parts, size = [], 0
    while True:
        message = await receive()
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size > max_bytes:
            raise too_large
        if not message.get("more_body"):
            return b"".join(parts)


class AgentRoutes:
    def __init__(self, pool: Pool, keys: Keys, server: CallServer, upstreams: UpstreamServer) -> None:
        self._pool = pool
        self._keys = keys
        self._server = server
        self._upstreams = upstreams
        self._requests = 0

    def routes(self) -> list[Route]:
        return [Route(f"{base}/{path}", self, include_in_schema=False) for path in _PATHS for base in _BASES]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], read_headers(scope)
        protocol = next((one for one in PROTOCOLS if path.endswith(one.path)), None) or protocol_of(path, headers)
        caller, writer, slot = None, None, None
        self._requests += 1
        try:
            caller = self._identify(scope, headers)
            if path.endswith("/models"):
                return await send_json(send, 200, await self._models(caller))
            self._check_method_and_load(scope, headers)
            slot = self._server.faults.journal.begin(caller.episode_id, authorized=caller.has_episode_key)
            raw = await read_body(receive, headers, limits.BODY_BYTES)
            exchange = await self._read(protocol, raw, headers, caller)
            if exchange.request.model in self._upstreams.providers:
                return await self._upstreams.serve(
                    Incoming(path, protocol, exchange, raw, headers, caller), receive, send
                )
            del raw  # A call can take minutes, and thousands are in flight.
            if path.endswith("/count_tokens"):
                tokens = await self._server.count_tokens(exchange.request, caller)
                return await send_json(send, 200, {"input_tokens": tokens})
            writer = ResponseWriter(receive, send, protocol, exchange)
            await self._server.serve(exchange.request, caller, writer)
        except Exception as error:
            refusal = as_refusal(error)
            if caller:
                count_refusal(refusal)
            if caller and not writer:  # `serve` notes its own, since it knows the episode of a call on the bare `/v1`.
                await self._server.note_refusal(refusal, caller)
            await (writer.refuse(refusal) if writer else send_refusal(send, protocol, refusal))
        finally:
            self._requests -= 1
            self._server.faults.journal.end(slot)
            if writer:
                writer.close()

    async def _read(self, protocol: WireProtocol, raw: bytes, headers: Mapping[str, str], caller: Caller) -> Exchange:
        if headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "unsupported_encoding", "compressed bodies are not read; send plain JSON")
        read = partial(self._server.bodies.read, protocol, raw, scope=caller)
        return await offload.run(read, heavy=len(raw) > offload.CHARACTERS_TO_READ)

    def _identify(self, scope: Scope, headers: Mapping[str, str]) -> Caller:
        episode_id = scope["path_params"].get("episode")
        if episode_id is not None and not _EPISODE_ID.fullmatch(episode_id):
            rule = "has at most 128 letters, digits, '.', '_' and '-', and starts with a letter or digit"
            raise Refusal(400, "invalid_episode_id", f"an episode's id {rule}")
        key = presented_key(headers)
        return Caller(episode_id, self._keys.check_agent(key, episode_id), self._keys.owner_digest(key))

    def _check_method_and_load(self, scope: Scope, headers: Mapping[str, str]) -> None:
        if scope["method"] != "POST":
            # On 426 Codex gives up its WebSocket at once; on any other status it tries seven times.
            status = 426 if headers.get("upgrade", "").lower() == "websocket" else 405
            raise Refusal(status, "method_not_allowed", "this route takes POST over plain HTTP")
        if self._requests > limits.CALLS_IN_FLIGHT:
            message = f"this gateway has {limits.CALLS_IN_FLIGHT} calls in flight; try again, or add workers"
            raise Refusal(503, "overloaded", message)

    async def _models(self, caller: Caller) -> dict[str, Any]:
        """The list of models, in a shape that both OpenAI's and Anthropic's clients read."""
        if caller.episode_id is not None:
            check_access(caller.episode_id, (await self._pool.calls.begin(caller.episode_id, None))[0], caller)
        patterns = self._pool.settings.gateway.trained_models
        names = [*("policy" if name == "*" else name for name in patterns), f"{PINNED_PREFIX}live", f"{PINNED_PREFIX}0"]
        names += self._upstreams.providers
        common = {"object": "model", "type": "model", "owned_by": "forgeway", "created": 0}
        models = [{"id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z", **common} for name in names]
        return {"object": "list", "data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}
