"""reasoning-gym's `needle_haystack`: a few statements such as "Ann likes tea.", and a question about one of them.

Invariant: no question is both trained on and held out, on the same seed or on two. Each has its own generator index.
"""

import re

import reasoning_gym
from lab import chat

STATEMENTS = 3
SYSTEM = {"role": "system", "content": "Answer with one name."}
TASKS_PER_SEED = 10_000
GROUPS, HELD_OUT, SAMPLES = 40, 96, 2
# One group to a step gives the most steps, and a run needs many more than 8 of them to have a lag of 8.
SETTINGS = {"window.group_size": 16, "train.groups_per_step": 1, "train.lora_rank": 8, "window.fraction": 0.3}

_dataset = reasoning_gym.create_dataset(
    "needle_haystack", seed=0, min_num_statements=STATEMENTS, max_num_statements=STATEMENTS
)


def draw_tasks(seed, training, held_out):
    """Returns the tasks to train on and those to hold out."""
    first = seed * TASKS_PER_SEED
    entries = [_dataset[index] for index in range(first, first + held_out + training)]
    tasks = [{"question": entry["question"], "answer": entry["answer"]} for entry in entries]
    return tasks[held_out:], tasks[:held_out]


def names_in(task):
    """Each statement starts with a name."""
    statements = task["question"].splitlines()[0].split(". ")
    return [statement.split()[0] for statement in statements if statement]


def score(task, reply):
    """The reward is the library's score of the first word. The metadata tells a wrong name from a wrong format."""
    names = {name.lower() for name in names_in(task)}
    words = re.findall(r"[\w'-]+", reply.lower())
    mentioned = [word for word in words if word in names]
    first_word = reply.split(" ")[0].strip(".,:").lower()
    metadata = {
        "starts_with_a_name": first_word in names,
        "has_a_name": bool(mentioned),
        "first_name_is_right": mentioned[:1] == [task["answer"].lower()],
    }
    return {"reward": _dataset.score_answer(first_word, task), "metadata": metadata}


async def rollout(task, episode):
    """Only the first word is scored, so the reply stops there."""
    reply = await chat(episode, [SYSTEM, {"role": "user", "content": task["question"]}], max_tokens=5, stop=[" "])
    return score(task, reply.content or "")


async def rollout_at_length(task, episode):
    """Earns the same reward, but lets the model finish a sentence that may have the name further on."""
    reply = await chat(episode, [SYSTEM, {"role": "user", "content": task["question"]}], max_tokens=16)
    return score(task, reply.content or "")


def train_and_evaluate(forge, seed, options):
    """One run's figures."""
    training, held_out = draw_tasks(seed, options.groups, options.held_out)
    forge.train(training, rollout)
    return {
        "after": forge.evaluate(held_out, rollout, samples=SAMPLES),
        "rewards": [group["reward"] for group in forge.groups()],
        "steps": forge.steps("lag_mean", "clip_fraction", "entropy"),
    }
