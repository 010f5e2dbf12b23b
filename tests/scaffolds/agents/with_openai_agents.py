"""Usage: with_openai_agents.py responses|responses-streamed|chat PROMPT"""

import asyncio
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool, set_default_openai_api


@function_tool
def touch(name: str) -> str:
    """Create an empty file."""
    Path(name).touch()
    return f"created {name}"


async def main(api, prompt):
    if api == "chat":
        set_default_openai_api("chat_completions")
    agent = Agent(name="Clerk", instructions="Be brief.", tools=[touch])
    if api.endswith("streamed"):
        result = Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, prompt)
    print(result.final_output)


asyncio.run(main(*sys.argv[1:]))
