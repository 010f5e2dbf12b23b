"""Your agent and its reward. `python rollout.py` trains it, and resumes if you run it again."""

from typing import Any

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

import forgeway

# The episodes share one client's connections. It ignores any proxy, which could not reach a gateway on this machine.
client = AsyncOpenAI(api_key="each episode has its own", http_client=DefaultAsyncHttpxClient(trust_env=False))


async def rollout(task: dict[str, Any], episode: forgeway.Episode) -> float:
    """Plays one attempt at a task, which is a line of tasks.jsonl, and returns its reward.

    Put your own agent here. It may make any number of calls, as long as they use the episode's URL and key.
    If something other than the model fails, raise an exception: the episode is then left out of training.
    """
    model = client.with_options(base_url=episode.base_url, api_key=episode.api_key)
    reply = await model.chat.completions.create(
        model=episode.model,
        messages=[
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": "pens, hats, keys. Last word?"},
            {"role": "assistant", "content": "keys"},
            {"role": "user", "content": task["prompt"]},
        ],
        max_tokens=5,
    )
    answer = reply.choices[0].message.content or ""
    return float(answer.strip(" .") == task["answer"])


if __name__ == "__main__":
    forgeway.train("tasks.jsonl", rollout, eval_tasks="held-out.jsonl", samples=2, concurrency=32)
