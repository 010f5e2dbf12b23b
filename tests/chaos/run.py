"""One chaos run. The seed fixes which faults strike, in what order and with which others; timing is the machine's."""

import asyncio
import random
import re
import time
from contextlib import asynccontextmanager, nullcontext

from tests.chaos.agents import Agents
from tests.chaos.checker import Checker
from tests.chaos.clock import LIBFAKETIME, postgres_clock
from tests.chaos.faults import Faults
from tests.chaos.world import PATIENCE_SECONDS, World

TOGETHER = 3


def deal(faults, count, seed):
    """Rounds of faults that strike together. Every kind comes up once before any comes up again."""
    shuffler, deck = random.Random(seed), []
    while len(deck) < count:
        deck += shuffler.sample(faults, len(faults))
    del deck[count:]
    while deck:
        hand = [deck.pop(0)]
        for fault in deck[:24]:
            if len(hand) < TOGETHER and not any(fault.parts & other.parts for other in hand):
                hand.append(fault)
                deck.remove(fault)
        yield hand


async def strike(world, *, count, seed, long=True, only=""):
    """What the agents saw. It ends with every group settled and the processes gone, or raises if the run got stuck."""
    agents = Agents(world.front.url, seed)
    kinds = Faults(world, agents, random.Random(seed))
    faults = [one for one in kinds.all() if (long or not one.long) and re.search(only, one.name)]
    assert faults, f"no kind of fault matches {only!r}"
    struck = 0
    async with agents.working():
        async with _in_time(world, "the start"):
            await world.goes_on()
        first = [kinds.until_an_agent_gives_up()], [kinds.until_an_agent_is_killed_in_a_call()]
        for hand in (*first, *deal(faults, count, seed)):
            names = " + ".join(fault.name for fault in hand)
            began = time.monotonic()
            async with _in_time(world, names):
                await asyncio.gather(*(fault.strike() for fault in hand))
                over = time.monotonic()
                await world.goes_on()
            struck += len(hand)
            lasted, recovery = over - began, time.monotonic() - over
            print(f"{struck:4}  {names}: lasted {lasted:.1f} s, training again after {recovery:.1f} s", flush=True)
    async with _in_time(world, "the last groups"):
        await world.until(
            """SELECT WHERE NOT EXISTS (SELECT FROM groups WHERE state NOT IN ('trained', 'dropped'))
               AND NOT EXISTS (SELECT FROM _episodes WHERE gather_key IS NOT NULL)"""
        )
    await world.stop()
    return agents.seen


async def run(home, *, count, seed, only, settings):
    if not LIBFAKETIME:
        print("The database's clock will not jump: that needs the package libfaketime.", flush=True)
    with postgres_clock() if LIBFAKETIME else nullcontext() as clock:
        async with World(home, clock, settings).running() as world:
            return await Checker(world, await strike(world, count=count, seed=seed, only=only)).run()


@asynccontextmanager
async def _in_time(world, what):
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield
    except TimeoutError:
        waiting_for = (await world.pool.retrying(30).status())["waiting_for"]
        raise AssertionError(f"stuck at {what}: waiting for {waiting_for}; the logs are in {world.home}") from None
