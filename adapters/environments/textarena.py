"""`textarena:NAME`: one game from one seed, with the messages that TextArena's own agents send.

Invariants:
- A game depends only on its seed and its moves, however many are played at once.
- Only one seat's calls are trained on, and the reward is that seat's.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import nltk
import textarena
from textarena.agents.basic_agents import STANDARD_GAME_PROMPT
from textarena.envs.registration import ENV_REGISTRY

from forgeway import ForgewayError

from ..launcher.rollout import Episode
from ..launcher.tasks.environments import Environment, Split
from .chat import ask
from .options import check_name, take_count
from .private_random import PrivateRandom
from .splits import GENERATED_HELD_OUT, GENERATED_TASKS, is_in_split

_JUDGED_BY_OPENROUTER = ("Debate-", "GuessWho-", "ScenarioPlanning-", "TwentyQuestions-")
_WORD_LISTS = "python -m nltk.downloader words averaged_perceptron_tagger_eng"


def load(name: str, options: dict[str, Any], split: Split) -> Environment:
    check_name(name, ENV_REGISTRY, "TextArena game")
    if name.startswith(_JUDGED_BY_OPENROUTER):
        raise ForgewayError(f"{name} sends its moves to a model on OpenRouter, and has no setting for another")
    games = take_count(options, "games") or GENERATED_TASKS[split]
    first_seed = take_count(options, "seed", least=0) or 0
    players = take_count(options, "players") or 1
    max_tokens = take_count(options, "max_tokens")
    opponent = str(options.pop("opponent", "policy@0"))
    system_prompt = str(options.pop("system_prompt", STANDARD_GAME_PROMPT))
    common = {"game": name, "settings": options, "players": players}
    _check_start({**common, "seed": first_seed})
    seeds = (seed for seed in itertools.count(first_seed) if is_in_split(str(seed), split, GENERATED_HELD_OUT))
    tasks = ({**common, "seed": seed, "seat": seed % players} for seed in itertools.islice(seeds, games))
    return Environment(tasks=tasks, rollout=functools.partial(_rollout, system_prompt, opponent, max_tokens))


class _Game:
    def __init__(self, task: dict[str, Any]) -> None:
        # Games draw from the global `random`, and `reset` seeds it.
        self._random = PrivateRandom(task["seed"])
        with self._random, _without_downloads():
            self._env = textarena.make(task["game"], **task["settings"])
            self._env.reset(num_players=task["players"], seed=task["seed"])

    def observe(self) -> tuple[int, Any]:
        with self._random:
            player, observation = self._env.get_observation()
        return player, observation

    def move(self, action: str) -> bool:
        """Returns whether the game is over."""
        with self._random:
            done, _ = self._env.step(action=action)
        return bool(done)

    def result(self, seat: int) -> dict[str, Any]:
        rewards, details = self._env.close()
        return {"reward": rewards[seat], "metadata": details[seat]}


@contextmanager
def _without_downloads() -> Iterator[None]:
    """Word games ask NLTK's server for their word lists, some of them at the start of every game."""
    download, nltk.download = nltk.download, lambda *_, **__: False
    try:
        yield
    finally:
        nltk.download = download


def _check_start(task: dict[str, Any]) -> None:
    name = task["game"]
    try:
        _, observation = _Game(task).observe()
    except Exception as error:
        if isinstance(error, LookupError) and "NLTK" in str(error):
            raise ForgewayError(f"{name} needs NLTK's word lists; fetch them with: {_WORD_LISTS}") from None
        raise ForgewayError(
            f"TextArena cannot start {name} with players={task['players']} and these options: {error!r}"
        ) from error
    if not isinstance(observation, str):
        raise ForgewayError(f"{name} does not give its observations as text; name the game without -raw")


async def _rollout(
    system_prompt: str, opponent: str, max_tokens: int | None, task: dict[str, Any], episode: Episode
) -> dict[str, Any]:
    game = _Game(task)
    done = False
    while not done:
        player, observation = game.observe()
        model = episode.model if player == task["seat"] else opponent
        done = game.move(await ask(episode, model, system_prompt, observation, max_tokens))
    return game.result(task["seat"])
