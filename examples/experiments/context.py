"""Does a model learn a context action? The built-in agent must find a number in a book that its context cannot hold.

The number is on the third page, and two pages nearly fill the context. The agent only says so: the model must call
`drop_results` by itself before it reads on. The reward is 1 for the right number, and nothing for the action.

RL starts from a short fine-tune, and is compared with it. There, one in four of the long books is read with the action.
"""

import random

from items import HELD_OUT, TRAINING
from lab import lab
from study import block_means, by_seed, draw, parse_arguments, run_study, table
from warm_start import calling, demonstrate, fine_tuned, play

from forgeway.adapters.agent import Agent

PAGES = 3
CONTEXT_LIMIT = 400
FILLER = "It rained all day on the hills, and nobody came to the shop. " * 4
DEMONSTRATIONS = 60
ARMS = {"rl": {"window.capacity": 2, "train.groups_per_step": 1, "train.lora_rank": 8, "train.learning_rate": 1e-4}}
BY_GROUP = """
SELECT avg(e.reward) AS success, avg((e.metadata ->> 'acted')::float) AS acted
FROM groups g JOIN episodes e ON e.group_id = g.id WHERE g.split = 'train' GROUP BY g.position ORDER BY g.position
"""


def draw_task(words, rng, pages=PAGES):
    item, count = rng.choice(words), rng.randrange(10, 100)
    last_page = f"{FILLER}There are {count} {item}."
    prompt = f"Book {rng.randrange(100)}: how many {item}?"  # or demonstrations would repeat, and be imported once
    return {"prompt": prompt, "pages": [FILLER] * (pages - 1) + [last_page], "answer": str(count)}


def agent_for(task):
    pages = iter(task["pages"])

    def read() -> str:
        """Read the next page."""
        return next(pages, "The end.")

    return Agent(tools=[read], system="Read the book.", context_limit=CONTEXT_LIMIT, max_calls=PAGES + 2, max_tokens=24)


def demonstrations():
    """A fifth of the books have one page, so that the model learns to answer."""
    rng = random.Random(0)
    records = []
    for index in range(DEMONSTRATIONS):
        task = draw_task(TRAINING, rng, pages=1 if index % 5 == 1 else PAGES)
        tools = ["read"] * len(task["pages"])
        if index % 5 == 0:
            tools.insert(2, "drop_results")
        replies = [*(calling((name, {})) for name in tools), {"content": task["answer"]}]
        records += demonstrate(agent_for(task), task["prompt"], replies)
    return records


async def rollout(task, episode):
    result = await play(agent_for(task), task["prompt"], episode)
    metadata = {"acted": float(bool(result.context_actions)), "overflowed": float(result.ending == "context")}
    return {"reward": float(result.answer.strip() == task["answer"]), "metadata": metadata}


def run(settings, seed, options):
    rng = random.Random(seed)
    held_out = [draw_task(HELD_OUT, rng) for _ in range(options.held_out)]
    model = fine_tuned("context-warm-start", demonstrations, epochs=2, episodes_per_step=8)
    with lab(settings | {"model": model}, seed) as forge:
        before = forge.evaluate(held_out, rollout, samples=4)
        forge.train([draw_task(TRAINING, rng) for _ in range(options.groups)], rollout)
        return {"before": before, "groups": forge.sql(BY_GROUP), "after": forge.evaluate(held_out, rollout, samples=4)}


def report(results):
    rows = [
        [label, *(by_seed(results["rl"], figure(moment, name)) for name in ("acted", "reward", "overflowed"))]
        for moment, label in (("before", "the fine-tune"), ("after", "the fine-tune, then RL"))
    ]
    return table(["Held-out episodes of", "Take a context action", "Success", "Overflow the context"], rows)


def figure(moment, name):
    return lambda run: run[moment][name]


def draw_curves(results, path):
    curves = {
        label: [block_means([100 * group[name] for group in run["groups"]], 2) for run in results["rl"].values()]
        for name, label in (("acted", "take a context action"), ("success", "succeed"))
    }
    draw(path, [("Training episodes (%)", "group", curves)])


if __name__ == "__main__":
    options = parse_arguments(__doc__, groups=24, held_out=16, seeds=(2, 3, 4))
    results = run_study("context", ARMS, run, options)
    print(report(results))
    draw_curves(results, options.results / "context.png")
