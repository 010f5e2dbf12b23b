"""Does an agent that only uses `response_format` learn? It plays reasoning-gym's `needle_haystack`, and answers in JSON.

The schema allows exactly the question's three names. So every reply is valid, guessing succeeds a third of the time,
and none of the gain can come from the answer's format.
"""

import json

import needle
from lab import chat, lab
from study import by_seed, parse_arguments, run_study, table

ARMS = {"schema": {"window.capacity": 4, "train.groups_per_step": 2, "train.lora_rank": 8}}


async def rollout(task, episode):
    properties = {"name": {"enum": needle.names_in(task)}}
    schema = {"type": "object", "properties": properties, "required": ["name"], "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    messages = [needle.SYSTEM, {"role": "user", "content": task["question"]}]
    reply = await chat(episode, messages, response_format=response_format)
    return {"reward": float(json.loads(reply.content)["name"] == task["answer"])}


def run(settings, seed, options):
    training, held_out = needle.draw_tasks(seed, options.groups, options.held_out)
    with lab(settings, seed) as forge:
        before = forge.evaluate(held_out, rollout, samples=needle.SAMPLES)["reward"]
        forge.train(training, rollout)
        after = forge.evaluate(held_out, rollout, samples=needle.SAMPLES)["reward"]
        return {"before": before, "after": after, "steps": forge.steps("reward_mean", "logprob_diff")}


def report(results):
    runs = results["schema"]
    successes = [by_seed(runs, lambda run, when=when: run[when]) for when in ("before", "after")]
    steps = by_seed(runs, lambda run: len(run["steps"]), "d")
    return table(["Held-out success before", "After", "Steps"], [[*successes, steps]])


if __name__ == "__main__":
    options = parse_arguments(__doc__, groups=120, held_out=needle.HELD_OUT)
    print(report(run_study("schema", ARMS, run, options)))
