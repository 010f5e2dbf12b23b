"""Does the speed reward teach a model to call tools in parallel?

The built-in agent must order two items with a slow tool. One reply with both calls waits once, and two replies wait
twice. The outcome is the same either way. Both arms start from one short fine-tune, in which a third of the
demonstrations call in parallel.
"""

import random
import time

from items import HELD_OUT, TRAINING
from lab import lab
from study import block_means, by_seed, draw, parse_arguments, run_study, table
from warm_start import calling, demonstrate, fine_tuned, play

from forgeway.adapters.agent import Agent

TOOL_SECONDS = 30
DEMONSTRATIONS = 75
SETTINGS = {"window.capacity": 4, "train.groups_per_step": 1, "train.lora_rank": 8, "train.learning_rate": 2e-4}
ARMS = {"no-bonus": SETTINGS | {"reward.speed_weight": 0.0}, "bonus": SETTINGS | {"reward.speed_weight": 1.0}}
PARALLEL_BY_GROUP = """
SELECT avg((e.metadata ->> 'parallel')::float) AS parallel
FROM groups g JOIN episodes e ON e.group_id = g.id WHERE g.split = 'train' GROUP BY g.position ORDER BY g.position
"""


def draw_task(words, rng):
    items = rng.sample(words, 2)
    return {"prompt": f'Order "{items[0]}" and "{items[1]}".', "items": items}


def agent_for(ordered, seconds):
    def order(item: str) -> str:
        time.sleep(seconds)
        ordered.append(item)
        return "ok"

    # With a fixed rule for its context, the agent offers the model no tools of its own.
    return Agent(tools=[order], system="Use the tool.", context="drop", max_calls=3, max_tokens=64)


def demonstrations():
    rng = random.Random(0)
    records = []
    for index in range(DEMONSTRATIONS):
        task = draw_task(TRAINING, rng)
        calls = [("order", {"item": item}) for item in task["items"]]
        replies = [calling(*calls)] if index % 3 == 0 else list(map(calling, calls))
        records += demonstrate(agent_for([], 0), task["prompt"], [*replies, {"content": "Done."}])
    return records


async def rollout(task, episode):
    started, ordered = time.monotonic(), []
    result = await play(agent_for(ordered, TOOL_SECONDS), task["prompt"], episode)
    is_right = result.ending == "answer" and sorted(ordered) == sorted(task["items"])
    metadata = {"seconds": time.monotonic() - started, "parallel": float(is_right and len(result.call_ids) == 2)}
    return {"reward": float(is_right), "metadata": metadata}


def run(settings, seed, options):
    rng = random.Random(seed)
    held_out = [draw_task(HELD_OUT, rng) for _ in range(options.held_out)]
    model = fine_tuned("parallel-warm-start", demonstrations, epochs=1, episodes_per_step=3)
    with lab(settings | {"model": model}, seed) as forge:
        forge.train([draw_task(TRAINING, rng) for _ in range(options.groups)], rollout)
        return {
            "parallel": [group["parallel"] for group in forge.sql(PARALLEL_BY_GROUP)],
            "after": forge.evaluate(held_out, rollout, samples=4),
        }


def report(results):
    rows = [
        [
            arm,
            by_seed(runs, lambda run: run["after"]["reward"]),
            by_seed(runs, lambda run: run["after"]["parallel"]),
            by_seed(runs, lambda run: run["after"]["seconds"], ".1f"),
            by_seed(runs, lambda run: run["machine"]["load"], ".1f"),
        ]
        for arm, runs in results.items()
    ]
    return table(["Arm", "Held-out success", "Right, with parallel calls", "Seconds per episode", "Load average"], rows)


def draw_curves(results, path):
    curves = {
        arm: [block_means([100 * share for share in run["parallel"]], 2) for run in runs.values()]
        for arm, runs in results.items()
    }
    draw(path, [("Training episodes that call in parallel (%)", "group", curves)])


if __name__ == "__main__":
    options = parse_arguments(__doc__, groups=12, held_out=8)
    results = run_study("parallel", ARMS, run, options)
    print(report(results))
    draw_curves(results, options.results / "parallel.png")
