"""Do two domains that are trained together both improve? Every batch mixes them."""

import random

from items import HELD_OUT, TRAINING
from lab import chat, lab
from study import parse_arguments, run_study, table


def record(words, rng):
    """Find a number by its name."""
    values = dict(zip(rng.sample(words, 3), rng.sample(range(10, 100), 3), strict=True))
    wanted = rng.choice(list(values))
    text = ", ".join(f"{name} {value}" for name, value in values.items())
    return {"domain": "record", "prompt": f"{text}. How many {wanted}?", "answer": str(values[wanted])}


def last_word(words, rng):
    """Pick a word by its place."""
    chosen = rng.sample(words, rng.randint(3, 5))
    return {"domain": "last_word", "prompt": f"{', '.join(chosen)}. Last word?", "answer": chosen[-1]}


DOMAINS = {"record": record, "last_word": last_word}
WORKED_EXAMPLES = {
    "record": ("pens 41, hats 17, keys 30. How many hats?", "17"),
    "last_word": ("pens, hats, keys. Last word?", "keys"),
}


async def rollout(task, episode):
    question, answer = WORKED_EXAMPLES[task["domain"]]
    turns = [("system", "Answer briefly."), ("user", question), ("assistant", answer), ("user", task["prompt"])]
    reply = await chat(episode, [{"role": role, "content": content} for role, content in turns], max_tokens=5)
    return {"reward": float((reply.content or "").strip(" .") == task["answer"])}


def run(settings, seed, options):
    rng = random.Random(seed)
    held_out = {name: [draw(HELD_OUT, rng) for _ in range(options.held_out)] for name, draw in DOMAINS.items()}
    training = [draw(TRAINING, rng) for _ in range(options.groups // len(DOMAINS)) for draw in DOMAINS.values()]
    with lab(settings, seed) as forge:
        before = {name: forge.evaluate(tasks, rollout)["reward"] for name, tasks in held_out.items()}
        forge.train(training, rollout)
        after = {name: forge.evaluate(tasks, rollout)["reward"] for name, tasks in held_out.items()}
    return {"before": before, "after": after}


def report(results):
    rows = [
        [seed, *(f"{run['before'][name]:.0%} → {run['after'][name]:.0%}" for name in DOMAINS)]
        for seed, run in results["mixed"].items()
    ]
    return table(["Seed", "Find a number by its name", "Pick the last word"], rows)


if __name__ == "__main__":
    print(report(run_study("domains", {"mixed": {}}, run, parse_arguments(__doc__, groups=48, seeds=(0, 1, 2)))))
