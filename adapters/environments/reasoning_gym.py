"""`reasoning-gym:NAME`: one question from a generator, one reply, and the generator's own score.

Invariant: no question is in both splits, or twice in one.
"""

import asyncio
import dataclasses
import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from reasoning_gym.factory import DATASETS, create_dataset
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

from forgeway import ForgewayError
from forgeway.up.threads import in_own_thread

from ..launcher.rollout import Episode
from ..launcher.tasks.environments import Environment, Split
from .chat import ask
from .options import check_name, take_count
from .private_random import PrivateRandom
from .splits import GENERATED_HELD_OUT, GENERATED_TASKS, MAX_MISSES_IN_A_ROW, is_in_split

_SCORERS_THAT_RUN_THE_ANSWER = {
    "binary_matrix", "countdown", "intermediate_integration", "n_queens", "polynomial_multiplication", "puzzle24",
    "simple_integration", "spiral_matrix", "string_insertion",
}  # fmt: skip
"""They pass it to `eval`, directly or through SymPy, in the process that holds the admin key."""


def load(name: str, options: dict[str, Any], split: Split) -> Environment:
    check_name(name, DATASETS, "reasoning-gym dataset")
    if options.pop("run_answers", False) is not True and name in _SCORERS_THAT_RUN_THE_ANSWER:
        raise ForgewayError(
            f"the scorer of {name} runs the model's answer as Python, with no sandbox; "
            f"run the whole command in a container, and name the tasks reasoning-gym:{name},run_answers=true"
        )
    size = take_count(options, "size") or GENERATED_TASKS[split]
    seed = take_count(options, "seed", least=0) or 0
    max_tokens = take_count(options, "max_tokens")
    system_prompt = str(options.pop("system_prompt", "default"))
    _, config_class = DATASETS[name]
    for option in options:
        check_name(option, [field.name for field in dataclasses.fields(config_class)], f"option of {name}")
    try:
        dataset = create_dataset(name, seed=seed, **options)
        tasks = list(_generate(dataset, size, split))
    except Exception as error:
        raise ForgewayError(f"reasoning-gym cannot generate {name} with these options: {error!r}") from error
    rollout = functools.partial(_rollout, dataset, SYSTEM_PROMPTS.get(system_prompt, system_prompt), max_tokens)
    return Environment(tasks=tasks, rollout=rollout)


def _generate(dataset: Any, size: int, split: Split) -> Iterator[dict[str, Any]]:
    questions: set[str] = set()
    index = misses = 0
    while len(questions) < size and misses < MAX_MISSES_IN_A_ROW:
        with PrivateRandom(dataset.seed + index):
            entry = dataset[index]
        index += 1
        question = entry["question"]
        if question in questions or not is_in_split(question, split, GENERATED_HELD_OUT):
            misses += 1
            continue
        misses = 0
        questions.add(question)
        yield {"prompt": question, **entry}


async def _rollout(
    dataset: Any, system_prompt: str, max_tokens: int | None, task: dict[str, Any], episode: Episode
) -> Any:
    reply = await ask(episode, episode.model, system_prompt, task["question"], max_tokens)
    # Some scorers take seconds on an odd answer, which must not hold up the other episodes.
    return await asyncio.wrap_future(in_own_thread(lambda: _score(dataset, reply, task)))


def _score(dataset: Any, reply: str, task: dict[str, Any]) -> Any:
    answer = extract_answer(reply)
    if answer is None:
        # A small model starts without the tags, and would earn nothing to learn from, so its whole reply is tried.
        # The library never gives its scorers prose, so one that cannot read it is not at fault.
        with suppress(ValueError):
            return dataset.score_answer(reply, task)
    return dataset.score_answer(answer, task)
