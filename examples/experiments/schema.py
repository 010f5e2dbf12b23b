"""Does an agent that only uses `response_format` learn? It reads three counts, and names the item with the one asked for.

The schema allows exactly the three items, so every reply is valid, and guessing succeeds a third of the time.
"""

import json
import random

from items import HELD_OUT, TRAINING
from lab import chat, lab
from study import by_seed, parse_arguments, run_study, table

ARMS = {"schema": {"train.groups_per_step": 1, "train.lora_rank": 8, "window.capacity": 2}}


def draw(words, count, rng):
    tasks = []
    for _ in range(count):
        counts = dict(zip(rng.sample(words, 3), rng.sample(range(1, 10), 3), strict=True))
        answer = rng.choice(list(counts))
        listed = ", ".join(f"{number} {item}" for item, number in counts.items())
        tasks.append(
            {"prompt": f"I have {listed}. I have {counts[answer]} what?", "items": [*counts], "answer": answer}
        )
    return tasks


async def rollout(task, episode):
    schema = {"properties": {"item": {"enum": task["items"]}}, "required": ["item"], "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object", **schema}}}
    messages = [{"role": "system", "content": "Answer in JSON."}, {"role": "user", "content": task["prompt"]}]
    reply = await chat(episode, messages, response_format=response_format)
    return {"reward": float(json.loads(reply.content)["item"] == task["answer"])}


def run(settings, seed, options):
    rng = random.Random(seed)
    held_out = draw(HELD_OUT, options.held_out, rng)
    with lab(settings, seed) as forge:
        before = forge.evaluate(held_out, rollout)["reward"]
        forge.train(draw(TRAINING, options.groups, rng), rollout)
        after = forge.evaluate(held_out, rollout)["reward"]
        return {"before": before, "after": after, "steps": forge.steps("reward_mean", "logprob_diff")}


def report(results):
    runs = results["schema"]
    successes = [by_seed(runs, lambda run, when=when: run[when]) for when in ("before", "after")]
    steps = by_seed(runs, lambda run: len(run["steps"]), "d")
    return table(["Held-out success before", "After", "Steps"], [[*successes, steps]])


if __name__ == "__main__":
    print(report(run_study("schema", ARMS, run, parse_arguments(__doc__, groups=24))))
