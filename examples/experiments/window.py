"""What does the window's width change? Half of the tasks are short, and half wait for a slow tool.

The two kinds are those of `domains.py`. A long task hands its answer to a tool, whose time has a long tail. Every arm
gets the same tasks in the same order, with the same waits.
"""

import asyncio
import math
import random
from statistics import fmean

import domains
from items import HELD_OUT, TRAINING
from lab import lab
from study import by_seed, draw, parse_arguments, run_study, table

SHORT, LONG = "last_word", "record"
MEDIAN_WAIT, LONGEST_WAIT = 8, 40
EARLY_STEPS = 5
SETTINGS = {"window.capacity": 20, "train.groups_per_step": 2, "train.lora_rank": 8}
ARMS = {
    "fifo": SETTINGS | {"window.fraction": 0.05},
    "windowed": SETTINGS | {"window.fraction": 0.3},
    "any-order": SETTINGS | {"window.fraction": 1.0},
}
LABELS = {"fifo": "W = 1", "windowed": "W = 0.3 N", "any-order": "W = N"}


def draw_training(count, rng):
    tasks = []
    for _ in range(count // 2):
        wait = min(rng.lognormvariate(math.log(MEDIAN_WAIT), 1), LONGEST_WAIT)
        tasks += [domains.DOMAINS[SHORT](TRAINING, rng), domains.DOMAINS[LONG](TRAINING, rng) | {"wait": wait}]
    return tasks


async def rollout(task, episode):
    scored = await domains.rollout(task, episode)
    await asyncio.sleep(task.get("wait", 0))
    return scored


def run(settings, seed, options):
    rng = random.Random(seed)
    held_out = {kind: [domains.DOMAINS[kind](HELD_OUT, rng) for _ in range(options.held_out)] for kind in (SHORT, LONG)}

    def success(version):
        return {kind: forge.evaluate(tasks, rollout, version=version)["reward"] for kind, tasks in held_out.items()}

    with lab(settings, seed) as forge:
        forge.train(draw_training(options.groups, rng), rollout)
        steps = forge.steps("seconds", "lag_mean")
        figures = {
            "steps": steps,
            "trained": [[group["step"], group["domain"]] for group in forge.groups() if group["step"]],
            "early": success(min(EARLY_STEPS, len(steps))),
            "after": success("live"),
        }
        if settings == ARMS["fifo"]:  # the published weights are the same in every arm
            figures["before"] = success(0)
    return figures


def steps_per_minute(run):
    return 60 * len(run["steps"]) / run["steps"][-1]["at"]


def idle_share(run):
    """The time in which the trainer computed nothing. It includes writing each version to disk."""
    return 1 - sum(step["seconds"] for step in run["steps"]) / run["steps"][-1]["at"]


def long_share(run, last_step=EARLY_STEPS):
    """The share of long tasks among the groups that were trained up to that step."""
    return fmean(kind == LONG for step, kind in run["trained"] if step <= last_step)


PACE = {
    "Steps per minute": (steps_per_minute, ".1f"),
    "Seconds to step 10": (lambda run: run["steps"][:10][-1]["at"], ".0f"),
    "Seconds for the run": (lambda run: run["steps"][-1]["at"], ".0f"),
    "Trainer idle": (idle_share, ".0%"),
    "Seconds per step": (lambda run: fmean(step["seconds"] for step in run["steps"]), ".1f"),
    "Load average": (lambda run: run["machine"]["load"], ".1f"),
    "Mean lag": (lambda run: fmean(step["lag_mean"] for step in run["steps"]), ".1f"),
}
LEARNING = {
    f"Long tasks in steps 1 to {EARLY_STEPS}": (long_share, ".0%"),
    f"Success on short tasks, at step {EARLY_STEPS}": (lambda run: run["early"][SHORT], ".0%"),
    f"Success on long tasks, at step {EARLY_STEPS}": (lambda run: run["early"][LONG], ".0%"),
    "Success on short tasks, at the end": (lambda run: run["after"][SHORT], ".0%"),
    "Success on long tasks, at the end": (lambda run: run["after"][LONG], ".0%"),
}


def report(results):
    rows = [
        [name, *(by_seed(runs, figure, style) for runs in results.values())]
        for name, (figure, style) in (PACE | LEARNING).items()
    ]
    return table(["", *(LABELS[arm] for arm in results)], rows)


def draw_curves(results, path):
    def curves(points):
        return {LABELS[arm]: [points(run) for run in runs.values()] for arm, runs in results.items()}

    fewest_steps = min(len(run["steps"]) for runs in results.values() for run in runs.values())
    steps = curves(lambda run: [(0, 0), *((step["at"], step["step"]) for step in run["steps"])])
    shares = curves(lambda run: [(step, 100 * long_share(run, step)) for step in range(1, fewest_steps + 1)])
    draw(path, [("Steps taken", "seconds", steps), ("Long tasks among those trained so far (%)", "step", shares)])


if __name__ == "__main__":
    options = parse_arguments(__doc__, groups=60)
    results = run_study("window", ARMS, run, options)
    print(report(results))
    draw_curves(results, options.results / "window.png")
