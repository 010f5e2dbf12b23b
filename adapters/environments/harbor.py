"""`harbor:FOLDER`: each episode is one Harbor trial, with its agent, its sandbox and the task's own tests.

Invariant: a trial that met an exception keeps its reward only if the agent caused it, as by running out of time.
"""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

# Both are read on import. The second keeps LiteLLM from fetching its price list.
os.environ["HARBOR_TELEMETRY"] = "0"
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

from harbor.agents.factory import AgentFactory
from harbor.environments.factory import EnvironmentFactory
from harbor.models.task.task import Task
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

from forgeway import ForgewayError
from forgeway.settings.tables import merged, nested

from ..launcher.rollout import Episode
from ..launcher.tasks.environments import Environment, Split
from .options import take_share
from .splits import is_in_split

_TERMINUS = "terminus-2"
_KEY_VARIABLE = "FORGE_API_KEY"
_STAND_IN = Episode(id="", group_id="", base_url="http://127.0.0.1/v1", api_key="none", model="policy", context_limit=1)
"""For checking the options before there is an episode. Nothing is sent to it."""


def load(name: str, options: dict[str, Any], split: Split) -> Environment:
    held_out = take_share(options, "held_out")
    reward_name = str(options.pop("reward", "reward"))
    folders = _task_folders(Path(name).expanduser().resolve())
    trial_options = nested(options)
    _check_options(trial_options, folders[0])
    tasks = [_read_task(folder) for folder in folders if is_in_split(folder.name, split, held_out)]
    return Environment(tasks=tasks, rollout=functools.partial(_rollout, folders[0].parent, trial_options, reward_name))


def _task_folders(folder: Path) -> list[Path]:
    files = list(folder.glob("task.toml")) or sorted(folder.glob("*/task.toml"))
    if not files:
        raise ForgewayError(f"{folder} holds no Harbor task; name a folder with a task.toml, or a folder of those")
    return [file.parent for file in files]


def _read_task(folder: Path) -> dict[str, Any]:
    try:
        return {"id": folder.name, "prompt": Task(folder).instruction}
    except Exception as error:
        raise ForgewayError(f"Harbor cannot read the task in {folder}: {error}") from error


def _check_options(options: dict[str, Any], folder: Path) -> None:
    try:
        config = _trial_config(options, folder, _STAND_IN, trials_dir=".")
        AgentFactory.run_preflight(config.agent)
    except Exception as error:
        raise ForgewayError(f"Harbor refuses these options: {error}") from error
    sandbox = config.environment
    try:
        EnvironmentFactory.run_preflight(sandbox.type, sandbox.import_path, sandbox.kwargs)
    except (Exception, SystemExit) as error:
        raise ForgewayError(
            f"Harbor's sandbox cannot be used: {error} Choose another with the option environment.type=NAME"
        ) from error


def _trial_config(options: dict[str, Any], folder: Path, episode: Episode, *, trials_dir: str) -> Any:
    chosen = options.get("agent", {})
    agent: dict[str, Any] = {"model_name": f"openai/{episode.model}"}
    if chosen.get("name", _TERMINUS) == _TERMINUS and "import_path" not in chosen:
        agent["name"] = _TERMINUS
        agent["kwargs"] = {
            # It would summarise whenever fewer than 8,000 tokens are free, which in a short context is every turn.
            "enable_summarize": False,
            # Recording installs asciinema in every sandbox.
            "record_terminal_session": False,
            "model_info": {"max_input_tokens": episode.context_limit, "max_output_tokens": episode.context_limit},
        }
    connection = {
        "base_url": episode.base_url,
        "model_api_key_name": _KEY_VARIABLE,
        "env": {_KEY_VARIABLE: episode.api_key},
    }
    wanted = merged({"agent": agent, "trials_dir": trials_dir}, options)
    return TrialConfig.model_validate(merged(wanted, {"agent": connection, "task": {"path": folder}}), extra="forbid")


async def _rollout(
    parent: Path, options: dict[str, Any], reward_name: str, task: dict[str, Any], episode: Episode
) -> dict[str, Any]:
    # A container may leave files there that belong to root.
    with tempfile.TemporaryDirectory(prefix="forgeway-harbor-", ignore_cleanup_errors=True) as trials_dir:
        trial = await Trial.create(_trial_config(options, parent / task["id"], episode, trials_dir=trials_dir))
        return _verdict(await trial.run(), reward_name)


def _verdict(result: Any, reward_name: str) -> dict[str, Any]:
    metadata = {"trial": result.trial_name}
    exceptions = [part.exception_info for part in (result, *(result.step_results or [])) if part.exception_info]
    for exception in exceptions:
        metadata["exception"] = exception.exception_type
        # Harbor also grades a trial after an exception that it does not know. It marks those as worth a retry.
        if exception.policy.should_retry or not exception.policy.has_valid_reward:
            reason = f"Harbor's trial failed with {exception.exception_type}: {exception.exception_message}"
            return {"error": reason, "metadata": metadata}
    rewards = dict((result.verifier_result and result.verifier_result.rewards) or {})
    if not rewards:
        return {"error": "Harbor's verifier gave no reward", "metadata": metadata}
    if reward_name not in rewards:
        reason = f"the task's rewards are {', '.join(rewards)}; choose one with the option reward=NAME"
        return {"error": reason, "metadata": metadata}
    return {"reward": rewards.pop(reward_name), "metadata": rewards | metadata}
