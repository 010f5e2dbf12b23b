"""Serving one model call: place it in an episode, build its prompt, sample, grade, store, and reply.

- A call is committed before any tool call or final event is sent, so an agent never acts on a reply that was not stored.
- Each step returns its result, and the call's row is built once from those results.
- A call that delivers no reply gives back what it reserved, so that the client's retry can take its place.
- A failure or refusal that the policy did not cause is noted on the episode before the client hears of it.
"""

import logging
import time
from functools import partial

from forgeway.ids import new_id
from forgeway.logs import log_about
from forgeway.pool import Fault, NewCall, NewOpenReply, NotFound, Pool, Unavailable, with_retries

from .. import offload
from ..conversation import FinishReason, Head, Message, Refusal, Reply, Request
from ..engines import Fleet
from ..metrics import count_call
from ..protocols import flags
from ..protocols.bodies import BodyReader
from ..rewards import Grader, Rewards
from ..routing_replay import RoutingReplay
from ..text import Codec, too_long
from . import echo, sampling
from .errors import as_refusal
from .faults import FaultLog, is_fault
from .generate import Completion, Sampler
from .history import Histories
from .placement import Caller, Placement, place
from .prompts import Prompt, Prompts
from .response import ResponseWriter

log = logging.getLogger(__name__)

DATABASE_SECONDS = 30
"""How long a call waits for Postgres, before and again after sampling, until it gets an error that clients retry."""


class CallServer:
    def __init__(
        self, pool: Pool, codec: Codec, fleet: Fleet, grader: Grader, replay: RoutingReplay, *, from_0_1: bool
    ) -> None:
        """`from_0_1` says that release 0.1 created the experiment."""
        self._pool = pool
        self._from_0_1 = from_0_1
        self._retrying_pool = pool.retrying(DATABASE_SECONDS)
        self._fleet = fleet
        self._sampler = Sampler(pool.settings, codec, fleet, grader, replay, trains_schemas=not from_0_1)
        self._histories = Histories()
        self.grader = grader
        self.bodies = BodyReader(pool.settings.gateway.images)
        self.prompts = Prompts(pool, codec)
        self.caches: list[BodyReader | Histories | Prompts] = [self.bodies, self._histories, self.prompts]
        self.faults = FaultLog(pool)
        self.in_flight: dict[ResponseWriter, str] = {}
        """The episode of each call in flight. These episodes are kept from expiring as idle."""
        self.dropped_tools: set[str] = set()

    async def serve(self, request: Request, caller: Caller, writer: ResponseWriter) -> None:
        start, placement, slot = time.monotonic(), None, None
        try:
            self._check(request, caller)
            # Placing makes several queries. It is retried as a whole, so that they share one limit on the wait.
            placement = await with_retries(
                partial(place, self._pool, self._histories, request, caller), DATABASE_SECONDS
            )
            if caller.episode_id is None and not placement.is_anonymous:  # The route records those that name theirs.
                slot = self.faults.journal.begin(placement.episode_id, authorized=True)
            await self._sample_and_reply(placement, caller, writer, start)
        except Exception as error:
            refusal = as_refusal(error)
            await self.note_refusal(refusal, caller, placement)
            raise refusal from None
        finally:
            self.faults.journal.end(slot)

    async def note_refusal(self, refusal: Refusal, caller: Caller, placement: Placement | None = None) -> None:
        """Record what a refused call means for its episode."""
        if is_fault(refusal):
            await self._note_fault(f"the gateway answered {refusal.status}", refusal.message, caller, placement)
        if placement is None or placement.is_anonymous or (placement.episode and placement.episode.only_policy):
            return
        if self._pool.calls.is_policy(placement.history.request.model):
            await self.faults.note_policy_asked(placement.episode_id)

    async def _sample_and_reply(
        self, placement: Placement, caller: Caller, writer: ResponseWriter, start: float
    ) -> None:
        await self._spend_budget(placement)
        self.in_flight[writer] = placement.episode_id
        try:
            limit = await self._fleet.context_limit()
            prompt = await self.prompts.build(placement, limit)
            head = await self._begin(placement, prompt, limit, writer)
            completion = await self._sampler.sample(head.id, placement, prompt, limit, writer)
            if writer.disconnected and (outage := self._fleet.outage()):
                await self._note_fault("the client gave up while no engine could answer", outage, caller, placement)
            rewards = await self.grader.grade(completion)
            new_messages = placement.history.request.messages[prompt.base_messages :]
            heavy = offload.larger_than(offload.CHARACTERS_TO_READ, new_messages)
            call = await offload.run(partial(_row, placement, prompt, completion, rewards, writer, start), heavy=heavy)
            await self._store(call, placement, prompt, completion.reply, caller)
            count_call(call, completion.cached_tokens)
            await self._reply(call, head, completion, writer)
        finally:
            await self._release(placement, writer)

    async def count_tokens(self, request: Request, caller: Caller) -> int:
        """A prompt a little past the context is still counted. One far past it is refused, as a call's would be."""
        self._check(request, caller)
        placement = await place(self._pool, self._histories, request, caller, reserve=False)
        return len((await self.prompts.build(placement, await self._fleet.context_limit())).ids)

    def clear_caches(self) -> None:
        """Forget every text and token, since some of them have to be erased."""
        for part in self.caches:
            part.clear_cache()

    def _check(self, request: Request, caller: Caller) -> None:
        log_about(episode=caller.episode_id)
        sampling.check_model(request.model, self._pool.settings)
        if not self._from_0_1:  # That release served such fields, and the experiment's agents may rely on it.
            flags.refuse_unsupported(request)
        for name in request.dropped_tools:
            if name not in self.dropped_tools and len(self.dropped_tools) < 16:
                self.dropped_tools.add(name)
                log.warning("an agent offers the hosted tool %r, which is left out of its prompts", name)

    async def _note_fault(self, what: str, why: str, caller: Caller, placement: Placement | None) -> None:
        error = f"{what}, and no later call succeeded: {why}"
        if placement is None:
            if caller.episode_id is not None:
                await self.faults.note(
                    Fault(episode_id=caller.episode_id, model=None, error=error, authorized=caller.has_episode_key)
                )
        elif not placement.is_anonymous:
            model = placement.history.request.model
            fault = Fault(episode_id=placement.episode_id, model=model, error=error, authorized=True)
            await self.faults.note(fault, placement.new_episode)

    async def _spend_budget(self, placement: Placement) -> None:
        episode_id = placement.episode_id
        if placement.has_budget and not await self._pool.calls.spend(episode_id):
            raise Refusal(403, "episode_budget_spent", f"episode {episode_id} has made its max_calls; score it")

    async def _begin(self, placement: Placement, prompt: Prompt, limit: int, writer: ResponseWriter) -> Head:
        """Give the call its id and, if its prompt fits, begin the response."""
        call_id, parent, tokens = new_id("call"), placement.parent, len(prompt.ids)
        log_about(episode=placement.episode_id, call=call_id)
        if tokens >= limit:
            raise too_long(tokens, limit)
        if parent and not parent.call.delivered:  # The client has sent that reply back, so it did arrive.
            await self._pool.calls.set_delivered(parent.call.id, True)
        model = placement.history.request.model
        head = Head(id=call_id, model=model, created=int(time.time()), prompt_tokens=tokens, prompt_ids=prompt.ids)
        writer.begin(head, placement.episode_id, self._fleet.live_version)
        return head

    async def _store(self, call: NewCall, placement: Placement, prompt: Prompt, reply: Message, caller: Caller) -> None:
        tokens = self.prompts.remember(prompt, call.id, call.completion_ids)
        self._histories.remember(placement.history, call.id, placement.episode_id, reply)
        open_reply = None
        if placement.inferred:  # The episode's next call will have to find this one by its content.
            key = placement.history.conversation_key(caller.owner, len(placement.history.request.messages))
            seconds = self._pool.settings.window.feedback_seconds
            open_reply = NewOpenReply(key, echo.message_digest(reply), tokens.digest(), seconds)
        try:
            await self._retrying_pool.calls.store(call, episode=placement.new_episode, open_reply=open_reply)
        except NotFound:  # The episode was erased during this call, which has just put its text back into the caches.
            self.clear_caches()
            raise

    async def _reply(self, call: NewCall, head: Head, completion: Completion, writer: ResponseWriter) -> None:
        if completion.failure is not None:
            raise completion.failure
        if writer.disconnected:
            if call.delivered:  # The client left while the call was being stored.
                await self._pool.calls.set_delivered(call.id, False)
            return
        ending: FinishReason = "tool_calls" if completion.reply.tool_calls else "stop"
        reply = Reply(
            head=head,
            message=completion.reply,
            finish_reason="length" if call.finish_reason == "length" else ending,
            stop_sequence=completion.parser.stop_sequence,
            completion_tokens=len(completion.ids),
            completion_ids=completion.ids,
            cached_tokens=completion.cached_tokens,
            logprobs=completion.token_logprobs,
        )
        await writer.reply(reply)

    async def _release(self, placement: Placement, writer: ResponseWriter) -> None:
        """If the client got no reply, free the parent's reservation and refund the budget, for its retry."""
        try:
            if not writer.replied and placement.reserved and placement.parent:
                await self._pool.open_replies.release(placement.parent.call.id)
            if not writer.replied and placement.has_budget:
                await self._pool.calls.spend(placement.episode_id, -1)
        except Unavailable:
            pass  # The reservation lapses by itself, and the client must still get the call's own error.
        finally:
            del self.in_flight[writer]


def _row(
    placement: Placement, prompt: Prompt, completion: Completion, rewards: Rewards, writer: ResponseWriter, start: float
) -> NewCall:
    request = placement.history.request
    variables = {"chat_template_kwargs": own} if (own := prompt.codec.request_variables) else {}
    return NewCall(
        id=completion.call_id,
        episode_id=placement.episode_id,
        protocol=writer.protocol.name,
        model=request.model,
        subject=request.subject,
        history=placement.history.digests[-1],
        tools_digest=placement.history.tools_digest,
        instructed=request.instructions is not None,
        tools=None if placement.parent else request.tools,
        parent_id=prompt.parent_id,
        base_id=prompt.base_id,
        base_tokens=prompt.base_tokens,
        base_messages=prompt.base_messages,
        fork_reason=prompt.fork and prompt.fork.reason,
        fork_detail=prompt.fork and prompt.fork.detail,
        new_messages=[message.to_chat() for message in request.messages[prompt.base_messages :]],
        new_ids=prompt.ids[prompt.base_tokens :],
        opener_tokens=len(prompt.opener),
        version=completion.version,
        version_spans=completion.version_spans,
        sampling=completion.sampling | variables,
        completion_ids=completion.ids,
        logprobs=completion.logprobs,
        reply=completion.reply.to_chat(),
        overhang=completion.parser.overhang,
        finish_reason=completion.finish_reason,
        excluded=completion.excluded,
        rewards=rewards,
        json_schema=completion.json_schema,
        routes=completion.routes,
        delivered=completion.failure is None and not writer.disconnected,
        seconds=time.monotonic() - start,
        queued_seconds=completion.sent_at - start,
    )
