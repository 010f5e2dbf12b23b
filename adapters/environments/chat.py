"""The model call of the environments whose agent is only a prompt."""

import functools

import openai

from ..launcher.rollout import Episode

_POLICYS_LIMITS = ("context_length_exceeded", "episode_budget_spent")


async def ask(episode: Episode, model: str, system_prompt: str, prompt: str, max_tokens: int | None) -> str:
    """The reply is empty once the context or `--max-calls` is used up. That is the policy's doing, so it is scored."""
    client = _client().with_options(base_url=episode.base_url, api_key=episode.api_key)
    try:
        completion = await client.chat.completions.create(
            model=model,
            messages=[{"role": "system", "content": system_prompt}, {"role": "user", "content": prompt}],
            max_completion_tokens=max_tokens,
        )
    except openai.APIStatusError as error:
        if error.code in _POLICYS_LIMITS and model == episode.model:
            return ""
        raise
    return (completion.choices[0].message.content or "").strip()


@functools.cache
def _client() -> openai.AsyncOpenAI:
    """Every episode shares its connections. It has no time limit, because the run limits the whole episode."""
    return openai.AsyncOpenAI(api_key="none", timeout=None, http_client=openai.DefaultAsyncHttpxClient(trust_env=False))
