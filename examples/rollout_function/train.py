"""Teaches SmolLM2-135M to find who did what in a short text. It needs `pip install reasoning-gym`."""

import openai
import reasoning_gym

import forgeway

data = reasoning_gym.create_dataset("needle_haystack", size=128, seed=0, min_num_statements=2, max_num_statements=3)


async def rollout(task, episode):
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        reply = await client.responses.create(model="policy", input=task["question"], max_output_tokens=6)
    return data.score_answer(reply.output_text.split(" ")[0].strip(".,:"), task)


settings = {"train.learning_rate": 4e-4, "train.groups_per_step": 3, "window.capacity": 4, "window.fraction": 0.5}
forgeway.train(list(data)[64:], rollout, eval_tasks=list(data)[:64], samples=1, concurrency=32, set=settings)
