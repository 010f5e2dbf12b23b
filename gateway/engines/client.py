"""The HTTP client of one engine. Every failure, of the connection or of the response, is raised as `EngineError`."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from forgeway import jsontext
from forgeway.settings import EngineSettings

from .joining import Joiner

T = TypeVar("T")

COMPLETIONS = "/v1/completions"
GENERATE = "/inference/v1/generate"
READ_TIMEOUT_SECONDS = 3600.0
"""An unstreamed reply is silent until its end, so this is generous. Health checks find a dead engine much sooner."""
ANSWER_SECONDS = 15.0
"""For a route that does no work."""
LOAD_SECONDS = 3600.0
"""For a load of weights, and for whatever queues behind one: vLLM's core does one thing at a time."""


class EngineError(Exception):
    """The text completes the sentence "engine URL …".

    `status` is None if the engine gave no complete response. `detail` is the engine's own error message.
    """

    def __init__(self, text: str, status: int | None = None, detail: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.detail = detail

    @property
    def unsent(self) -> bool:
        """Whether the request never reached the engine."""
        return isinstance(self.__cause__, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


class BadResponse(EngineError):
    """The engine is up, but answered with an error or with something unusable. It always has a `status`."""


class CoreSilent(EngineError):
    """The engine's HTTP server answers, but the process that runs the model does not. The text includes the fix."""


def open_session() -> aiohttp.ClientSession:
    """Engines are called through aiohttp: httpx costs more CPU than the rest of a call, and slows with many streams."""
    return aiohttp.ClientSession(
        # vLLM closes idle connections after 5 s; closing them sooner keeps a call from racing with that.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class EngineClient:
    def __init__(self, url: str, session: aiohttp.ClientSession, settings: EngineSettings) -> None:
        self.url = url
        self._session = session
        self._joiner = Joiner()
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if settings.api_key:
            self._headers["authorization"] = f"Bearer {settings.api_key.get_secret_value()}"

    async def get(self, path: str, kind: type[T], *, seconds: float | None = None) -> T:
        return decode(await self.read("GET", path, seconds=seconds), kind)

    async def weight_label(self, *, seconds: float | None = None) -> Any:
        """The label of the engine's full weights; None if it lacks the routes that swap them.

        vLLM asks its core for it, so the answer comes only after the step or the load that is in progress.
        """
        try:
            return await self.optional("/weight_info", "weight_version", seconds=seconds)
        except EngineError as error:
            if isinstance(error.__cause__, aiohttp.SocketTimeoutError):
                text = "does not answer /weight_info: it is loading weights, or it hangs; restart it if this lasts"
                raise CoreSilent(text) from error
            raise

    async def optional(self, path: str, key: str, *, seconds: float | None = None) -> Any:
        """Read one value from a route that an engine need not have. Without the route it is None."""
        try:
            return (await self.get(path, dict, seconds=seconds)).get(key)
        except BadResponse:
            return None

    async def post(self, path: str, body: object = None, *, seconds: float = 600) -> bytes:
        return await self.read("POST", path, body, seconds=seconds)

    async def read(self, method: str, path: str, body: object = None, *, seconds: float | None = None) -> bytes:
        return b"".join([part async for part in self.stream(method, path, body, seconds=seconds or ANSWER_SECONDS)])

    async def stream(
        self, method: str, path: str, body: object, *, seconds: float, joins: Callable[[], bool] = lambda: False
    ) -> AsyncGenerator[bytes, None]:
        """Yield the response's bytes. Closing this early closes the connection, which is how a generation is aborted.

        `joins` is asked after each part whether the next may wait a moment, to be read with what follows it.
        """
        try:
            async with self._session.request(
                method,
                self.url + path,
                headers=self._headers,
                data=None if body is None else jsontext.dumps(body),
                allow_redirects=False,
                timeout=_timeout(seconds),
            ) as response:
                if response.status != 200:
                    detail = _error_message(await response.read())
                    raise BadResponse(f"answers {response.status} to {path} ({detail})", response.status, detail)
                while part := await response.content.readany():
                    yield part
                    if joins() and response.connection and response.connection.transport:
                        self._joiner.pause_until_tick(response.connection.transport)
        except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
            raise EngineError(f"does not answer ({_reason(error)})") from error


@cache
def _timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=10, sock_read=seconds)


_decoder: Callable[..., Any] = cache(msgspec.json.Decoder)


def decode(raw: bytes, kind: type[T]) -> T:
    decoder: msgspec.json.Decoder[T] = _decoder(kind)
    try:
        try:
            return decoder.decode(raw)
        except msgspec.DecodeError:
            return msgspec.convert(json.loads(raw), kind)  # Python servers write NaN and -Infinity
    except (ValueError, msgspec.MsgspecError) as error:
        raise BadResponse(f"does not answer as vLLM does ({error})", 502) from None


def _error_message(raw: bytes) -> str:
    """The message in an error's body, on one line. Servers nest it under `error` or `detail`, or send plain text."""
    message: Any = raw.decode(errors="replace")
    with suppress(ValueError, AttributeError, KeyError, TypeError):
        message = json.loads(message)
        message = message.get("error") or message.get("detail") or message
        message = message["message"]
    return " ".join(jsontext.storable(str(message))[:500].split())


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return " ".join(str(error)[:200].split()) or type(error).__name__
