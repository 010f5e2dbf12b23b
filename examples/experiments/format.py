"""Do malformed tool calls fall faster with the format penalty?

Like most real agents, this one lets the model try again, so the outcome says little about a bad call. Both runs record
the same checks, but the first gives them a weight of 0.
"""

import random

from items import TRAINING, asks_for, tool, worked_example
from lab import chat, lab
from study import parse_arguments, run_study, table

TRIES = 3
PROMPT = [{"role": "system", "content": "Use the tool."}, *worked_example("stock", "pens")]
CHECKS = {"reward.checks.malformed_tool_call": 1.0, "reward.checks.invalid_tool_call": 1.0}
ARMS = {"no-penalty": {"reward.process_weight": 0.0}, "penalty": {"reward.process_weight": 1.0}}
BY_THIRD = """
SELECT avg(malformed::int) AS malformed, avg(invalid::int) AS invalid, avg(reward) AS success
FROM (
    SELECT ntile(3) OVER (ORDER BY g.position) AS third, e.reward,
           EXISTS (SELECT FROM rewards r WHERE r.call_id = c.id AND name = 'malformed_tool_call') AS malformed,
           EXISTS (SELECT FROM rewards r WHERE r.call_id = c.id AND name = 'invalid_tool_call') AS invalid
    FROM calls c JOIN episodes e ON e.id = c.episode_id JOIN groups g ON g.id = e.group_id
) AS calls GROUP BY third ORDER BY third
"""


async def rollout(task, episode):
    messages = [*PROMPT, {"role": "user", "content": task["prompt"]}]
    for _ in range(TRIES):
        reply = await chat(episode, messages, tools=[tool("stock")], max_tokens=32)
        if any(call.function.name == "stock" and asks_for(call, task["item"]) for call in reply.tool_calls or ()):
            return {"reward": 1.0}
    return {"reward": 0.0}


def run(settings, seed, options):
    items = random.Random(seed).choices(TRAINING, k=options.groups)
    with lab(CHECKS | settings, seed) as forge:
        forge.train([{"prompt": f'Find "{item}".', "item": item} for item in items], rollout)
        return {"thirds": forge.sql(BY_THIRD)}


def report(results):
    measures = ("malformed", "invalid", "success")
    rows = [
        [arm, seed, *(", ".join(f"{third[measure]:.0%}" for third in run["thirds"]) for measure in measures)]
        for arm, runs in results.items()
        for seed, run in runs.items()
    ]
    return table(["Arm", "Seed", "Malformed calls, by third of the run", "Invalid calls", "Success"], rows)


if __name__ == "__main__":
    print(report(run_study("format", ARMS, run, parse_arguments(__doc__, groups=18, seeds=(0, 1, 2)))))
