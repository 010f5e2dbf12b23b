"""Trains on tau2-bench's customer-service tasks. The customer is simulated by the upstream model `user`."""

import argparse
import os
from pathlib import Path

# All three are read on import: no download of LiteLLM's price list, no keys from a stray .env, and a quiet log.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["PYTHON_DOTENV_DISABLED"] = "1"
os.environ["LOGURU_LEVEL"] = "ERROR"

from tau2.data_model.simulation import TerminationReason
from tau2.data_model.tasks import Task
from tau2.run import get_tasks, run_task

import forgeway


def tasks(domain, split, limit):
    for task in get_tasks(domain, task_split_name=split, num_tasks=limit):
        yield {"id": task.id, "domain": domain, "task": task.model_dump(mode="json")}


def rollout(row, episode):
    connection = {"api_base": episode.base_url, "api_key": episode.api_key}
    simulation = run_task(
        row["domain"],
        Task.model_validate(row["task"]),
        agent="llm_agent",
        llm_agent=f"openai/{episode.model}",
        # tau2 would ask again after an empty reply, and the discarded one would be trained on too.
        llm_args_agent={**connection, "num_retries": 0},
        user="user_simulator",
        llm_user="openai/user",
        llm_args_user=connection,
    )
    if simulation.termination_reason == TerminationReason.USER_ERROR:
        return {"error": "the simulated user broke tau2's protocol"}
    return {"reward": simulation.reward_info.reward, "metadata": {"ended_by": simulation.termination_reason.value}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domain", choices=["airline", "retail", "telecom"], default="airline")
    parser.add_argument("--tasks", type=int, help="Use only the first tasks of each split.")
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()
    forgeway.train(
        tasks(arguments.domain, "train", arguments.tasks),
        rollout,
        eval_tasks=tasks(arguments.domain, "test", arguments.tasks),
        epochs=arguments.epochs,
        config=Path(__file__).with_name("forgeway.toml"),
    )
