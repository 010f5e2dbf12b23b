"""A simulation: tau-bench's episodes on four modelled engines, routed in three ways.

python -m benchmarks.routing gpt-4o-airline.json

The router is the gateway's own. The engines are a cost model of continuous batching with chunked prefill and an LRU
prefix cache; no model runs, and the router is told none of the model's constants.
"""

import argparse
import heapq
import itertools
import json
import random
import statistics
import zlib
from array import array
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from forgeway.gateway.engines import Generation
from forgeway.gateway.engines.routing import Load, Route, Router
from forgeway.gateway.text import Codec
from forgeway.settings import Settings

STEP_SECONDS = 0.012
SECONDS_PER_SEQUENCE = 0.0004
SECONDS_PER_PREFILLED_TOKEN = 0.0001
FETCH_SHARE = 0.1
CHUNK_TOKENS = 2048
BLOCK = 64
CACHE_BLOCKS = 2400
VERSION_SECONDS = 30.0
"""A new version, and so a cold cache, this often."""
TOOL_SECONDS = 0.5
POLICIES = ("round robin", "sticky by episode", "sticky by group", "cost")


@dataclass(eq=False)
class Episode:
    id: str
    group: str
    ids: "array[int]"
    calls: list[tuple[int, int]]
    """Where each reply starts and ends."""
    blocks: list[int] = field(default_factory=list)

    def __post_init__(self):
        for end in range(BLOCK, len(self.ids) + 1, BLOCK):
            self.blocks.append(hash((*self.blocks[-1:], *self.ids[end - BLOCK : end])))


@dataclass(eq=False)
class Call:
    episode: Episode
    turn: int
    version: int
    sent_at: float
    route: Route | None
    to_decode: int
    to_prefill: float | None = None

    def blocks(self, tokens):
        return [(self.version, block) for block in self.episode.blocks[: tokens // BLOCK]]


class Engine:
    def __init__(self, slowness, store):
        self.slowness = slowness
        self.store = store
        self.cache = OrderedDict()
        self.calls = []
        self.busy = False
        self.prefilled = 0

    def step(self):
        """One forward pass: how long it takes, and the calls that get a token from it."""
        budget, decoding = CHUNK_TOKENS, []
        for call in self.calls:
            if call.to_prefill != 0 and budget:
                prompt_tokens = call.episode.calls[call.turn][0]
                if call.to_prefill is None:
                    call.to_prefill = self._look_up(call.blocks(prompt_tokens - 1), prompt_tokens)
                done = min(budget, call.to_prefill)
                budget, call.to_prefill = budget - done, call.to_prefill - done
                if call.to_prefill == 0:
                    self.keep(call.blocks(prompt_tokens))
            if call.to_prefill == 0:
                decoding.append(call)
        work = SECONDS_PER_SEQUENCE * len(decoding) + SECONDS_PER_PREFILLED_TOKEN * (CHUNK_TOKENS - budget)
        return self.slowness * (STEP_SECONDS + work), decoding

    def _look_up(self, blocks, prompt_tokens):
        here = BLOCK * len(list(itertools.takewhile(self.cache.__contains__, blocks)))
        pooled = max(here, BLOCK * len(list(itertools.takewhile((self.store or ()).__contains__, blocks))))
        self.prefilled += prompt_tokens - pooled
        return prompt_tokens - pooled + int(FETCH_SHARE * (pooled - here))

    def keep(self, blocks):
        for block in reversed(blocks):  # as in vLLM, a prefix outlives its continuations
            self.cache[block] = None
            self.cache.move_to_end(block)
        while len(self.cache) > CACHE_BLOCKS:
            self.cache.popitem(last=False)
        if self.store is not None:
            self.store.update(blocks)


class Simulation:
    def __init__(self, episodes, policy, *, slowness, agents, seed, shared_cache=False, stream=False):
        store = set() if shared_cache else None
        self.engines = {f"engine-{n}": Engine(factor, store) for n, factor in enumerate(slowness)}
        self.loads = {name: Load() for name in self.engines}
        self.router = Router(shared_cache=shared_cache)
        self.policy, self.seed, self.stream = policy, seed, stream
        self.now, self.events, self.latencies = 0.0, [], []
        self.order, self.turns = itertools.count(), itertools.cycle(self.engines)
        groups = defaultdict(list)
        for episode in episodes:
            groups[episode.group].append(episode)
        self.backlog = [
            one for group in random.Random(seed).sample(list(groups.values()), len(groups)) for one in group
        ]
        for _ in range(agents):
            self.next_episode()

    def run(self):
        """Prefilled tokens, and the 95th percentile of the calls' latency."""
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        return sum(engine.prefilled for engine in self.engines.values()), statistics.quantiles(self.latencies, n=20)[-1]

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action, arguments))

    def next_episode(self):
        if self.backlog:
            self.after(0, self.send, self.backlog.pop(), 0)

    def send(self, episode, turn):
        (start, end), version, route = episode.calls[turn], int(self.now / VERSION_SECONDS), None
        if self.policy == "cost":
            generation = Generation(
                prompt_ids=episode.ids[:start],
                sampling={},
                stream=self.stream,
                episode_id=f"{self.seed}-{episode.id}",
                group_id=f"{self.seed}-{episode.group}",
                position=None,
                shared_tokens=episode.calls[turn - 1][1] if turn else 0,
            )
            route = self.router.choose(generation, version, self.loads)
            self.router.begin(route, self.loads[route.url], start)
            name = route.url
        elif self.policy == "round robin":
            name = next(self.turns)
        else:
            key = episode.id if self.policy == "sticky by episode" else episode.group
            name = random.Random(zlib.crc32(f"{self.seed}-{key}".encode())).choice(list(self.engines))
        engine = self.engines[name]
        engine.calls.append(Call(episode, turn, version, self.now, route, end - start))
        if not engine.busy:
            self.step(name, [])

    def step(self, name, decoded):
        engine = self.engines[name]
        for call in decoded:
            call.to_decode -= 1
            if call.route and self.stream:
                self.router.first_token(call.route, self.loads[name])
            if call.to_decode <= 0:
                engine.calls.remove(call)
                self.finish(name, call)
        engine.busy = bool(engine.calls)
        if engine.busy:
            seconds, decoding = engine.step()
            self.after(seconds, self.step, name, decoding)

    def finish(self, name, call):
        episode, (start, end), seconds = call.episode, call.episode.calls[call.turn], self.now - call.sent_at
        self.engines[name].keep(call.blocks(end))
        self.latencies.append(seconds)
        if call.route:
            self.router.learn(call.route, self.loads[name], prompt_tokens=start, tokens=end - start, seconds=seconds)
            self.router.end(call.route, self.loads[name])
        if call.turn + 1 == len(episode.calls):
            self.next_episode()
        else:
            pause = random.Random(f"{self.seed}-{episode.id}-{call.turn}").expovariate(1 / TOOL_SECONDS)
            self.after(pause, self.send, episode, call.turn + 1)


def read_episodes(path):
    codec, episodes = Codec.load(Settings().model, template_kwargs={}), []
    for number, row in enumerate(json.loads(Path(path).read_bytes())):
        ids, calls = array("i"), []
        for message in row["traj"]:
            called = "".join(json.dumps(call["function"]) for call in message.get("tool_calls") or ())
            start = len(ids)
            ids.extend(codec.encode_text(f"{message['role']}\n{message.get('content') or ''}{called}\n"))
            if message["role"] == "assistant":
                calls.append((start, len(ids)))
        episodes.append(Episode(str(number), str(row["task_id"]), ids, calls))
    return episodes


def measure(episodes, policy, seeds, **scene):
    runs = [Simulation(episodes, policy, seed=seed, **scene).run() for seed in range(seeds)]
    return tuple(map(statistics.fmean, zip(*runs, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("episodes", help="tau-bench's gpt-4o-airline.json")
    parser.add_argument("--agents", type=int, default=64, help="episodes that run at once")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--stream", action="store_true", help="the router then sees when each prefill ends")
    arguments = parser.parse_args()
    episodes = read_episodes(arguments.episodes)
    scenes = {
        "four equal engines": {"slowness": (1, 1, 1, 1)},
        "one at half speed": {"slowness": (2, 1, 1, 1)},
        "a shared KV pool": {"slowness": (1, 1, 1, 1), "shared_cache": True},
    }
    print(f"{'':<20}{'routing':<20}{'prefilled tokens':>18}{'p95 seconds':>13}{'product, against cost':>23}")
    for name, scene in scenes.items():
        scene |= {"agents": arguments.agents, "stream": arguments.stream}
        results = {policy: measure(episodes, policy, arguments.seeds, **scene) for policy in POLICIES}
        for policy, (tokens, p95) in results.items():
            ratio = tokens * p95 / (results["cost"][0] * results["cost"][1])
            print(f"{name:<20}{policy:<20}{tokens:>18,.0f}{p95:>13.2f}{ratio:>23.2f}", flush=True)


if __name__ == "__main__":
    main()
