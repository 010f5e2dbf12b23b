"""The HTTP client of one upstream's provider.

Invariants:
- The key goes to the configured URL and nowhere else: no redirect is followed, and no proxy is used.
- The key is removed from whatever the provider sends, before anything else reads it.
- Whatever the provider or the network does, a request gives JSON objects or raises `Refusal`, and no wait is endless.
"""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from forgeway import jsontext
from forgeway.errors import ForgewayError
from forgeway.settings import Settings, UpstreamSettings

from ..conversation import Refusal
from ..protocols import PROTOCOLS
from ..protocols.errors import OVERFLOW

Json = dict[str, Any]

DONE: Json = {"done": True}
"""Stands for the `[DONE]` that ends a stream of chat completions."""
REPLY_BYTES = 128 * 2**20
"""A stream takes a few hundred bytes for each token."""

_LINE_BYTES = 8 * 2**20
_CONNECT_SECONDS = 30
_MESSAGE_CHARACTERS = 1000
_SHORTEST_SECRET = 12
"""A shorter key, such as "none", is a placeholder, and removing it from replies would damage their text."""
_HIDDEN = "[the upstream's key]"
_CLIENTS_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_STATUSES = {400: 400, 404: 404, 408: 504, 413: 413, 422: 400, 429: 429, 503: 503, 504: 504, 529: 503}
"""What the client gets for a provider's status. Any other becomes 502."""
_OVERFLOW_WORDS = re.compile(r"context[_ ](length|window)|prompt is too long", re.IGNORECASE)


def read_keys(settings: Settings) -> dict[str, str]:
    """The key of each upstream that has one, by the upstream's name."""
    keys = {}
    for name, upstream in settings.upstreams.items():
        if upstream.api_key_env is None:
            continue
        keys[name] = os.environ.get(upstream.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]+", keys[name]):
            problem = "holds a space or a character that no key has" if keys[name] else "is not set"
            raise ForgewayError(
                f"the variable {upstream.api_key_env}, which upstreams.{name}.api_key_env names, {problem}; "
                "set it to the provider's key where the gateway starts"
            )
    return keys


class Provider:
    def __init__(self, name: str, settings: UpstreamSettings, key: str | None, session: aiohttp.ClientSession) -> None:
        self.name = name
        self.settings = settings
        self.model = settings.model or name
        self._key = key
        self._session = session
        self._url = f"{settings.url}/{next(one.path for one in PROTOCOLS if one.name == settings.protocol)}"

    async def post(self, body: Json, clients_headers: Mapping[str, str]) -> Json:
        async with self._errors(), self._deadline(), await self._send(body, clients_headers) as response:
            return self._parse(await self._read(response))

    async def stream(self, body: Json, clients_headers: Mapping[str, str]) -> AsyncGenerator[Json, None]:
        """The stream's events. Keep-alive comments and pings are left out, and do not put off the timeout."""
        async with self._errors():
            async with self._deadline():
                response = await self._send(body, clients_headers)
            async with response:
                while True:
                    async with self._deadline():
                        event = await self._next_event(response)
                    if event is None:
                        return
                    yield event

    def failure(self, problem: str, status: int = 502, code: str = "upstream_failed") -> Refusal:
        """`problem` completes the sentence "the upstream NAME …"."""
        if self._key:
            problem = problem.replace(self._key, _HIDDEN)
        return Refusal(status, code, f"the upstream {self.name!r} {problem[:_MESSAGE_CHARACTERS]}")

    def _deadline(self) -> asyncio.Timeout:
        return asyncio.timeout(self.settings.timeout_seconds)

    @asynccontextmanager
    async def _errors(self) -> AsyncIterator[None]:
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self.failure(f"cannot be reached ({error}); check its url") from None
        except TimeoutError:
            problem = f"sent nothing for {self.settings.timeout_seconds:g} s; try again, or raise its timeout_seconds"
            raise self.failure(problem, 504, "upstream_timeout") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise self.failure(f"broke off its answer ({type(error).__name__}); try again") from None

    async def _send(self, body: Json, clients_headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        """The response, once its status has shown that a reply follows."""
        response = await self._session.post(
            self._url,
            data=jsontext.dumps(body),
            headers=self._headers(clients_headers),
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        if response.status == 200:
            return response
        async with response:
            raise self._refusal(response.status, await self._read(response))

    def _headers(self, clients_headers: Mapping[str, str]) -> dict[str, str]:
        headers = {"content-type": "application/json"}
        if self.settings.protocol == "messages":
            headers["anthropic-version"] = "2023-06-01"
        if self._key and self.settings.protocol == "messages":
            headers["x-api-key"] = self._key
        elif self._key:
            headers["authorization"] = f"Bearer {self._key}"
        return headers | {name: clients_headers[name] for name in _CLIENTS_HEADERS if name in clients_headers}

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        parts = []
        async for part in response.content.iter_any():
            self._check_size(response)
            parts.append(part)
        return b"".join(parts)

    async def _next_event(self, response: aiohttp.ClientResponse) -> Json | None:
        """None at the end of the stream."""
        data: list[bytes] = []
        while True:
            line = await response.content.readline(max_line_length=_LINE_BYTES)
            self._check_size(response)
            if line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:").strip())
            elif not line.strip() and any(data):
                event = DONE if data == [b"[DONE]"] else self._parse(b"\n".join(data))
                if event.get("type") not in ("ping", "keepalive"):
                    return event
                data = []
            elif not line:
                return None

    def _check_size(self, response: aiohttp.ClientResponse) -> None:
        if response.content.total_bytes > REPLY_BYTES:
            raise self.failure(f"sent more than {REPLY_BYTES // 2**20} MiB; ask for fewer tokens")

    def _parse(self, raw: bytes) -> Json:
        """A reply or an event. Providers also report errors in these, under the status 200."""
        value = _json_object(raw)
        if value is None:
            raise self.failure("answered with something other than a JSON object; check its url and its protocol")
        if value.get("type") == "response.failed":
            raise self._reported_error("failed", value.get("response"), 502)
        if value.get("error") or value.get("type") == "error":
            raise self._reported_error("failed", value, 502)
        if self._key and len(self._key) >= _SHORTEST_SECRET:
            # JSON can spell the key in many ways, so it is looked for in our own spelling.
            text, key = jsontext.dumps(value), jsontext.dumps(self._key)[1:-1]
            if key in text:
                return self._parse(text.replace(key, _HIDDEN.encode()))
        return value

    def _refusal(self, status: int, raw: bytes) -> Refusal:
        if status in (401, 403):
            # Its own words are left out, since providers quote a part of the key in them.
            return self.failure(f"answered {status}; check the key in its api_key_env, and that it may use the model")
        if 300 <= status < 400:
            return self.failure(f"answered {status}, and redirects are not followed; set its url to the final address")
        return self._reported_error(f"answered {status}", _json_object(raw), _STATUSES.get(status, 502))

    def _reported_error(self, what: str, report: object, status: int) -> Refusal:
        """Only the message of a JSON error is passed on. A proxy's page may show the request's headers in any form."""
        error = (report.get("error") or report) if isinstance(report, dict) else None
        fields = error if isinstance(error, dict) else {"message": error}
        message = fields.get("message") or fields.get("detail")
        problem = f"{what}: {message}" if isinstance(message, str) else what
        # Agents shorten their history when they get this code.
        if fields.get("code") == OVERFLOW or (status == 400 and _OVERFLOW_WORDS.search(problem)):
            return self.failure(problem, 400, OVERFLOW)
        return self.failure(problem, status)


def _json_object(raw: bytes) -> Json | None:
    try:
        value = jsontext.loads(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
