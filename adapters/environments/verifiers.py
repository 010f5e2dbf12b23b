"""`verifiers:NAME`: each episode is one of an installed taskset, with its harness and its rewards.

Invariants:
- Agents and tools run on this machine, and judges call no endpoint, unless an option names the place.
- The calls that are trained on are those of one agent, and the reward is that agent's.
"""

import copy
import functools
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uv
from pydantic import BaseModel
from verifiers.v1.clients import BaseClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.configs.env import default_agent_harness
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils.loaders import harness_class, load_environment, resolve_env_config

from forgeway import ForgewayError
from forgeway.settings.tables import merged, nested

from ..launcher.rollout import Episode
from ..launcher.tasks.environments import Environment, Split
from .options import take_count, take_share
from .splits import GENERATED_HELD_OUT, GENERATED_TASKS, MAX_MISSES_IN_A_ROW, is_in_split

# A judge that a task builds in its own code would otherwise call Prime's inference service.
os.environ.setdefault("PRIME_INFERENCE_URL", "unset://name-the-judges-base_url")
# A harness that finds no uv on the PATH downloads an installer and runs it.
if not shutil.which("uv"):
    os.environ["PATH"] += os.pathsep + str(Path(uv.find_uv_bin()).parent)


def load(name: str, options: dict[str, Any], split: Split) -> Environment:
    size = take_count(options, "size")
    held_out = take_share(options, "held_out")
    try:
        env = load_environment(_config(merged(nested(options), {"taskset": {"id": name}})))
        if not env.taskset.bounded:
            size, held_out = size or GENERATED_TASKS[split], held_out or GENERATED_HELD_OUT
        tasks = list(itertools.islice(_rows(env.taskset, split, held_out), size))
    except ForgewayError:
        raise
    except Exception as error:
        raise ForgewayError(f"verifiers cannot load {name}: {error}") from error
    return Environment(tasks=tasks, rollout=functools.partial(_rollout, env))


def _rows(taskset: Any, split: Split, held_out: float | None) -> Iterator[dict[str, Any]]:
    """A task is rebuilt from its row, as the library's own server does. That server has the same check."""
    fields = taskset.task_type().data_type().model_fields
    if excluded := [name for name, field in fields.items() if field.exclude]:
        raise ForgewayError(f"the tasks' field {excluded[0]} has exclude=True, so it would be lost; remove that")
    misses = 0
    for task in taskset:
        if is_in_split(task.data.model_dump_json(exclude={"idx"}), split, held_out):
            misses = 0
            yield {"prompt": task.data.prompt_text, "data": task.data.model_dump(mode="json")}
        elif (misses := misses + 1) >= MAX_MISSES_IN_A_ROW and not taskset.bounded:
            return


def _config(options: dict[str, Any]) -> Any:
    """The library's config, with a local runtime for each agent that would by default run in a cloud."""
    config = resolve_env_config(copy.deepcopy(options))
    for role, agent in agent_config_fields(config).items():
        if not runtime_is_local(agent.runtime) and "type" not in options.get(role, {}).get("runtime", {}):
            harness = agent.harness or default_agent_harness(config.taskset.id)
            options = merged(options, {role: {"runtime": {"type": _local_runtime(role, harness.id)}}})
    config = resolve_env_config(copy.deepcopy(options))
    _check_places(config, options, path="")
    return config


def _local_runtime(role: str, harness_id: str) -> str:
    harness = harness_class(harness_id)
    if not (harness.EXECUTES_CODE or harness.NEEDS_CONTAINER):
        return "subprocess"
    if not shutil.which("docker"):
        raise ForgewayError(
            f"the harness {harness_id} runs the model's commands, and there is no Docker to hold them; add the option "
            f"{role}.harness.id=null for one that only chats, or choose a sandbox with {role}.runtime.type=NAME"
        )
    return "docker"


def _check_places(config: object, given: Any, path: str) -> None:
    """Refuses each endpoint and remote runtime in the config that the user's options, `given`, do not name."""
    if isinstance(config, list):
        for index, item in enumerate(config):
            _check_places(item, given[index] if index < len(given) else {}, f"{path}{index}.")
    if not isinstance(config, BaseModel):
        return
    if isinstance(config, BaseClientConfig) and "base_url" not in given:
        raise ForgewayError(f"the environment would call a hosted model; name an endpoint in {path}base_url")
    for field, value in config:
        given_here = given.get(field, {})
        is_remote = field == "runtime" and isinstance(value, BaseModel) and not runtime_is_local(value)
        if is_remote and "type" not in given_here:
            raise ForgewayError(f"the environment would use a cloud; choose a place with {path}runtime.type=NAME")
        _check_places(value, given_here, f"{path}{field}.")


async def _rollout(shared_env: Any, row: dict[str, Any], episode: Episode) -> dict[str, Any]:
    # A serving environment keeps a client for each base URL until it stops, so each episode serves its own.
    env = copy.copy(shared_env)
    task_class = type(env.taskset).task_type()
    task = task_class(task_class.data_type().model_validate(row["data"]), env.config.taskset.task)
    with _in_variable(episode.api_key) as variable:
        client = EvalClientConfig(base_url=episode.base_url, api_key_var=variable)
        async with env.serving():
            played = await env.run_episode(task, ModelContext(model=episode.model, client=client))
    return _verdict(played, env.config)


@contextmanager
def _in_variable(key: str) -> Iterator[str]:
    """The library reads keys only from the environment. It hides names with API_KEY from the programs that it starts."""
    name = f"FORGE_API_KEY_{uuid.uuid4().hex}"
    os.environ[name] = key
    try:
        yield name
    finally:
        del os.environ[name]


def _verdict(played: Any, config: Any) -> dict[str, Any]:
    if not played.ok:
        # An agent's failure is recorded on its trace, and leaves the episode's own list empty.
        errors = [error for part in (played, *played.traces) for error in part.errors]
        return {"error": "verifiers' episode failed: " + "; ".join(f"{one.type}: {one.message}" for one in errors)}
    policys = [trace for trace in played.traces if getattr(config, trace.agent.name).model is None]
    if len(policys) != 1:
        roles = ", ".join(trace.agent.name for trace in policys)
        return {
            "error": f"the policy must play once in an episode, but it played [{roles}]; give each other role a "
            "model of its own with the option ROLE.model=NAME, such as policy@0 or an upstream"
        }
    (trace,) = policys
    scores = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
    if not scores:
        return {"error": "verifiers gave the episode no reward"}
    return {"reward": trace.reward, "metadata": {**trace.metrics, **scores}}
