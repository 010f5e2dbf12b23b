"""Does the speed reward make episodes faster? Two tools give the same answer, and one of them takes longer.

The outcome is the same for both, and nothing in the prompt says which is which.
"""

import asyncio
import random
import time

from items import HELD_OUT, TRAINING, asks_for, tool, worked_example
from lab import chat, lab
from study import by_seed, parse_arguments, run_study, table

TOOL_SECONDS = {"shelf": 0.1, "depot": 8.0}
ARMS = {"no-bonus": {"reward.speed_weight": 0.0}, "bonus": {"reward.speed_weight": 1.0}}


async def rollout(task, episode):
    started = time.monotonic()
    # The model copies the last example, so with a fixed order it would hardly ever try the other tool.
    first, second = random.sample(list(TOOL_SECONDS), 2)
    examples = [*worked_example(first, "pens"), *worked_example(second, "hats")]
    messages = [{"role": "system", "content": "Use a tool."}, *examples, {"role": "user", "content": task["prompt"]}]
    tools = [tool(name) for name in TOOL_SECONDS]
    reply = await chat(episode, messages, tools=tools, max_tokens=32)
    calls = [call for call in reply.tool_calls or () if call.function.name in TOOL_SECONDS]
    for call in calls:
        await asyncio.sleep(TOOL_SECONDS[call.function.name])
    metadata = {"seconds": time.monotonic() - started, "slow": any(call.function.name == "depot" for call in calls)}
    return {"reward": float(any(asks_for(call, task["item"]) for call in calls)), "metadata": metadata}


def draw(words, count, rng):
    return [{"prompt": f'Find "{item}".', "item": item} for item in rng.choices(words, k=count)]


def run(settings, seed, options):
    rng = random.Random(seed)
    random.seed(seed)
    with lab(settings, seed) as forge:
        forge.train(draw(TRAINING, options.groups, rng), rollout)
        return {"after": forge.evaluate(draw(HELD_OUT, options.held_out, rng), rollout, concurrency=16)}


def report(results):
    rows = [
        [
            arm,
            by_seed(runs, lambda run: run["after"]["reward"]),
            by_seed(runs, lambda run: run["after"]["slow"]),
            by_seed(runs, lambda run: run["after"]["seconds"], ".1f"),
        ]
        for arm, runs in results.items()
    ]
    return table(["Arm", "Held-out success", "Episodes that use the slow tool", "Seconds per episode"], rows)


if __name__ == "__main__":
    print(report(run_study("speed", ARMS, run, parse_arguments(__doc__, groups=30, seeds=(0, 1, 2)))))
