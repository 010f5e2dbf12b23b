"""Finding the gateway or starting one, and the client for the routes that only the launcher uses.

Invariant: a stack that the launcher starts is stopped with it, and one that it finds is left running.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from forgeway import AsyncClient, ForgewayError
from forgeway.client.requests import SCORER_HEADER, Request, finish, open_group
from forgeway.home import ADMIN_KEY_FILE, gateway_url, lacks_own_gateway
from forgeway.settings import Settings

from ..verdict import Verdict

Status = Mapping[str, Any]

EPISODE_REQUESTS = 4
"""How many requests about episodes are sent at once. httpx's work for a request grows with its pool's connections."""


@dataclass(frozen=True, kw_only=True)
class Gateway:
    url: str
    admin_key: str
    supervise: Callable[[], None] | None = None
    """Set if the launcher started the stack. Restarts crashed processes, and raises if a restart cannot help."""


class LauncherClient(AsyncClient):
    def __init__(self, url: str, admin_key: str) -> None:
        super().__init__(url, admin_key)
        # The groups that we open accept rewards only with this token. Unlike the admin key, it is in no file and no
        # environment, where an agent could read it.
        self._http.headers[SCORER_HEADER] = secrets.token_hex(16)
        self._episode_requests = asyncio.Semaphore(EPISODE_REQUESTS)

    async def post(self, episode_id: str, verdict: Verdict) -> Verdict:
        """Returns the verdict that was stored: the gateway fails an episode that met a fault of its own."""
        request = finish(episode_id, verdict.reward, verdict.error, metadata=dict(verdict.metadata))
        async with self._episode_requests:
            answer = await self._send(request)
        self._open_episodes.answered(answer)
        return Verdict(error=answer["error"], metadata=verdict.metadata) if answer["error"] else verdict

    async def lock(self, name: str, body: Mapping[str, Any]) -> dict[str, Any]:
        return await self._send(Request("PUT", f"/api/launcher/locks/{name}", dict(body)))

    async def unlock(self, name: str, holder: str) -> None:
        await self._send(Request("DELETE", f"/api/launcher/locks/{name}/{holder}"))

    async def settings(self) -> dict[str, Any]:
        """The gateway's own, as `Settings.report` gives them."""
        return await self._send(Request("GET", "/api/launcher/settings"))

    async def excluded(self, scope: Literal["run", "group"], name: str) -> dict[str, Any]:
        """The calls of a run or a group that are left out of training, by reason."""
        return await self._send(Request("GET", f"/api/launcher/excluded?{scope}={name}"))

    async def open(self, body: dict[str, Any], idempotency_key: str | None = None) -> dict[str, Any]:
        return await self._open_group(open_group(body, None, idempotency_key))

    async def group(self, group_id: str) -> dict[str, Any]:
        async with self._episode_requests:
            return await self._send(Request("GET", f"/api/groups/{group_id}"))

    async def episode(self, group_id: str, episode_id: str) -> Mapping[str, Any]:
        episodes: list[Mapping[str, Any]] = (await self.group(group_id))["episodes"]
        return next(episode for episode in episodes if episode["id"] == episode_id)

    async def groups_of(self, run: str) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = []
        while True:
            after = groups[-1]["position"] if groups else -1
            page = await self._send(Request("GET", f"/api/launcher/runs/{run}/after/{after}"))
            if not page["groups"]:
                return groups
            groups += page["groups"]

    async def transcript(self, episode_id: str) -> str:
        return str((await self._send(Request("GET", f"/api/launcher/transcripts/{episode_id}")))["transcript"])

    async def release(self) -> dict[str, Any]:
        """Which version is live, which is ready to be promoted, and whether a change is under way."""
        return await self._send(Request("GET", "/api/launcher/release"))

    async def promote(self, version: int) -> None:
        await self._send(Request("POST", f"/api/launcher/versions/{version}/promote"))

    async def rollback(self, version: int) -> int:
        """Returns the number of the new version that holds the restored weights."""
        return int((await self._send(Request("POST", f"/api/launcher/versions/{version}/rollback")))["version"])

    async def is_healthy(self) -> bool:
        try:
            return (await self._http.get("/health")).is_success
        except httpx.TransportError:
            return False


@contextmanager
def find_or_start(settings: Settings, *, trainer: bool, on_problem: Callable[[str], None]) -> Iterator[Gateway]:
    url = gateway_url(settings)
    # A copy of a home has the same port and admin key, so its original's gateway would let it in.
    if os.environ.get("FORGEWAY_URL") or (_is_listening(url) and not lacks_own_gateway(settings)):
        yield Gateway(url=url, admin_key=_admin_key(settings, url))
        return
    with ExitStack() as cleanup:
        try:
            # Imported only here: it needs every install group, and the launcher alone needs none.
            from forgeway.up.stack import running

            stack = cleanup.enter_context(running(settings, trainer=trainer, on_problem=on_problem))
        except ModuleNotFoundError as error:
            raise ForgewayError(
                f"no gateway is running at {url}, and starting one needs the all install group ({error.name} is "
                'missing); set FORGEWAY_URL, or in Forgeway\'s folder, run: pip install ".[all]"'
            ) from None
        yield Gateway(url=stack.url, admin_key=stack.admin_key, supervise=stack.check)


def _is_listening(url: str) -> bool:
    with suppress(OSError, httpx.InvalidURL):
        address = httpx.URL(url)
        socket.create_connection((address.host, address.port or 80), timeout=5).close()
        return True
    return False


def _admin_key(settings: Settings, url: str) -> str:
    if settings.admin_key:
        return settings.admin_key.get_secret_value()
    try:
        return (settings.home / ADMIN_KEY_FILE).read_text().strip()
    except OSError:
        raise ForgewayError(
            f"{settings.home} has no admin key for the gateway at {url}; set FORGEWAY_ADMIN_KEY or --home, "
            "or choose another --port to have a gateway started"
        ) from None
