"""Serving a call that names an upstream: place it in an episode, forward it, store it, and reply.

Invariants:
- It needs no engine, and spends none of the episode's `max_calls`.
- Its history has digests of its own, so no call of the policy's ever continues it or branches from it.
- It is committed before any tool call or final event is sent.
- A failure is noted on the episode before the client hears of it, so the episode is not scored for it.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial

from msgspec.structs import replace
from starlette.types import Receive, Send

from forgeway.ids import new_id
from forgeway.logs import log_about
from forgeway.pool import Fault, NewOpenReply, NotFound, Pool, Unavailable, with_retries

from ..call import echo
from ..call.errors import as_refusal
from ..call.faults import is_fault
from ..call.history import Histories
from ..call.placement import Caller, Placement, place
from ..call.response import ResponseWriter, send_json
from ..call.serve import DATABASE_SECONDS, CallServer
from ..conversation import Head, Refusal, Reply
from ..engines import Fleet
from ..engines.client import open_session
from ..importing.replies import ImportCodec
from ..metrics import count_refusal, count_upstream_call
from ..protocols.errors import OVERFLOW
from ..text import Codec
from .forwarding import Forwarding, Incoming
from .provider import Provider, read_keys
from .recording import TOKENS, Recorded, as_row
from .replies import Answer


class UpstreamServer:
    def __init__(self, pool: Pool, codec: Codec, fleet: Fleet, server: CallServer) -> None:
        keys = read_keys(pool.settings)
        self._pool = pool
        self._retrying_pool = pool.retrying(DATABASE_SECONDS)
        self._codec = ImportCodec.sharing(codec)
        self._fleet = fleet
        self._server = server
        self._histories = Histories(namespace=b"upstream")
        server.caches.append(self._histories)
        self._session = open_session()
        self.providers = {
            name: Provider(name, settings, keys.get(name), self._session)
            for name, settings in pool.settings.upstreams.items()
        }

    async def aclose(self) -> None:
        await self._session.close()

    async def serve(self, incoming: Incoming, receive: Receive, send: Send) -> None:
        if incoming.path.endswith("/count_tokens"):
            await send_json(send, 200, {"input_tokens": await self._count_tokens(incoming)})
        else:
            await self._serve_call(incoming, receive, send)

    async def _count_tokens(self, incoming: Incoming) -> int:
        """An estimate, by the tokenizer of the model being trained."""
        request = incoming.exchange.request
        await place(self._pool, self._histories, request, incoming.caller, reserve=False, branches=False)
        return len(await asyncio.to_thread(self._codec.encode, request.messages, request.tools, limit=TOKENS))

    async def _serve_call(self, incoming: Incoming, receive: Receive, send: Send) -> None:
        """Answer the client, with the reply or with an error."""
        request, caller, placement = incoming.exchange.request, incoming.caller, None
        forwarding = Forwarding(incoming, self.providers[request.model])
        writer = ResponseWriter(receive, send, incoming.protocol, forwarding.exchange)
        try:
            find_place = partial(place, self._pool, self._histories, request, caller, branches=False)
            placement = await with_retries(find_place, DATABASE_SECONDS)
            await self._forward_and_reply(forwarding, placement, writer)
        except Exception as error:
            refusal = as_refusal(error)
            count_refusal(refusal)
            await self._note_refusal(refusal, request.model, caller, placement)
            await writer.refuse(refusal)
        finally:
            writer.close()

    async def _forward_and_reply(self, forwarding: Forwarding, placement: Placement, writer: ResponseWriter) -> None:
        request, start = placement.history.request, time.monotonic()
        head = Head(id=new_id("call"), model=request.model, created=int(time.time()), prompt_tokens=0)
        log_about(episode=placement.episode_id, call=head.id)
        self._server.in_flight[writer] = placement.episode_id
        try:
            writer.begin(head, placement.episode_id, self._fleet.live_version)
            answer = await self._ask(forwarding, placement, head, writer)
            recorded = Recorded(
                head=head,
                protocol=writer.protocol.name,
                version=writer.version,
                providers_model=forwarding.provider.model,
                answer=answer,
                unsent_fields=forwarding.unsent_fields(),
                seconds=time.monotonic() - start,
            )
            await self._store(recorded, placement, forwarding.incoming.caller)
            count_upstream_call(request.model)
            if writer.disconnected:
                await self._pool.calls.set_delivered(head.id, False)
                raise _client_left(forwarding.provider)
            await writer.reply(_as_reply(head, answer))
        finally:
            del self._server.in_flight[writer]
            if not writer.replied and placement.reserved and placement.parent:
                with suppress(Unavailable):  # The reservation lapses by itself.
                    await self._pool.open_replies.release(placement.parent.call.id)

    async def _ask(self, forwarding: Forwarding, placement: Placement, head: Head, writer: ResponseWriter) -> Answer:
        body = await forwarding.providers_request(placement.history.request, self._retrying_pool)
        try:
            # The timeout has no deadline. It is made to expire, which closes the connection, if the client leaves.
            async with asyncio.timeout(0 if writer.disconnected else None) as abort:
                writer.on_disconnect = lambda: None if abort.expired() else abort.reschedule(0)
                return await forwarding.ask(body, head, writer)
        except TimeoutError:
            raise _client_left(forwarding.provider) from None
        finally:
            writer.on_disconnect = None

    async def _store(self, recorded: Recorded, placement: Placement, caller: Caller) -> None:
        calls, parent = self._retrying_pool.calls, placement.parent
        try:
            base_ids = await calls.tokens(parent.call.id) if parent else []
            call = await asyncio.to_thread(as_row, recorded, placement, base_ids, self._codec)
            if parent and not parent.call.delivered:  # The client has sent that reply back, so it did arrive.
                await calls.set_delivered(parent.call.id, True)
            open_reply = self._open_reply(recorded.answer, placement, caller)
            await calls.store(call, episode=placement.new_episode, open_reply=open_reply)
        except NotFound:  # The episode was erased during this call, which has just put its text back into the caches.
            self._server.clear_caches()
            raise

    def _open_reply(self, answer: Answer, placement: Placement, caller: Caller) -> NewOpenReply | None:
        """How the next call on the bare `/v1` finds this one. It must not take the place of the policy's own."""
        if not placement.inferred or (placement.episode and placement.episode.last_call_id):
            return None
        key = placement.history.conversation_key(caller.owner, len(placement.history.request.messages))
        digest = echo.message_digest(answer.message)
        return NewOpenReply(key, digest, digest, self._pool.settings.window.feedback_seconds)

    async def _note_refusal(self, refusal: Refusal, name: str, caller: Caller, placement: Placement | None) -> None:
        episode_id = placement.episode_id if placement else caller.episode_id
        if episode_id is None or (placement and placement.is_anonymous):
            return
        if not is_fault(refusal) and refusal.code != OVERFLOW:  # A provider's context is no limit of the policy's.
            return
        fault = Fault(
            episode_id=episode_id,
            model=name,
            upstream=True,
            error=f"a call of an upstream failed, and no later one succeeded: {refusal.message}",
            authorized=placement is not None or caller.has_episode_key,
        )
        await self._server.faults.note(fault, placement.new_episode if placement else None)


def _client_left(provider: Provider) -> Refusal:
    return provider.failure("had not finished its reply when the client gave up", 504, "upstream_timeout")


def _as_reply(head: Head, answer: Answer) -> Reply:
    return Reply(
        head=replace(head, prompt_tokens=answer.prompt_tokens),
        message=answer.message,
        finish_reason=answer.finish_reason,
        completion_tokens=answer.completion_tokens,
        cached_tokens=answer.cached_tokens,
    )
