"""HTTP to one engine. Whatever goes wrong is an `EngineError`."""

import json
from collections.abc import AsyncGenerator
from functools import cache
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from forgeway import jsontext
from forgeway.settings import EngineSettings

T = TypeVar("T")

COMPLETIONS = "/v1/completions"
SILENCE_SECONDS = 3600.0
"""An unstreamed reply is silent until its end, so this is generous. Health checks find a dead engine much sooner."""


class EngineError(Exception):
    """`status` is None if the engine gave no whole answer. The text completes "engine URL …"."""

    def __init__(self, text: str, status: int | None = None, said: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.said = said

    @property
    def unsent(self) -> bool:
        """Whether the request never reached the engine."""
        return isinstance(self.__cause__, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


def open_session() -> aiohttp.ClientSession:
    """aiohttp, because httpx costs more CPU than the rest of a call, and its pool slows down with many streams."""
    return aiohttp.ClientSession(
        # vLLM closes idle connections after 5 s; closing them first spares a call the race.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class EngineClient:
    def __init__(self, url: str, session: aiohttp.ClientSession, settings: EngineSettings) -> None:
        self.url = url
        self._session = session
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if settings.api_key:
            self._headers["authorization"] = f"Bearer {settings.api_key.get_secret_value()}"

    async def get(self, path: str, kind: type[T], *, seconds: float = 15) -> T:
        return decode(await self.read("GET", path, seconds=seconds), kind)

    async def optional(self, path: str, key: str) -> Any:
        """One value from a route that an engine need not have."""
        try:
            return (await self.get(path, dict)).get(key)
        except EngineError as error:
            if error.status is None:
                raise
            return None

    async def post(self, path: str, body: object = None, *, seconds: float = 600) -> bytes:
        return await self.read("POST", path, body, seconds=seconds)

    async def read(self, method: str, path: str, body: object = None, *, seconds: float = 15) -> bytes:
        return b"".join([part async for part in self.stream(method, path, body, seconds=seconds)])

    async def stream(self, method: str, path: str, body: object, *, seconds: float) -> AsyncGenerator[bytes, None]:
        """Closing it early closes the connection, which is how a generation is aborted."""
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
                    said = _message(await response.read())
                    raise EngineError(f"answers {response.status} to {path} ({said})", response.status, said)
                while part := await response.content.readany():
                    yield part
        except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
            raise EngineError(f"does not answer ({_reason(error)})") from error


@cache
def _timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=10, sock_read=seconds)


def decode(raw: bytes, kind: type[T]) -> T:
    try:
        try:
            return msgspec.json.decode(raw, type=kind)
        except msgspec.DecodeError:
            return msgspec.convert(json.loads(raw), kind)  # Python servers write NaN and -Infinity
    except (ValueError, msgspec.MsgspecError) as error:
        raise EngineError(f"does not answer as vLLM does ({error})", 502) from None


def _message(raw: bytes) -> str:
    said: Any = raw.decode(errors="replace")
    try:
        said = json.loads(said)
        said = said.get("error") or said.get("detail") or said
        said = said["message"]
    except (ValueError, AttributeError, KeyError, TypeError):
        pass
    return " ".join(jsontext.storable(str(said))[:500].split())


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return " ".join(str(error)[:200].split()) or type(error).__name__
