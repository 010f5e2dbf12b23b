"""Usage: with_smolagents.py ToolCallingAgent|CodeAgent PROMPT"""

import sys
from pathlib import Path

import smolagents


@smolagents.tool
def touch(name: str) -> str:
    """Create an empty file.

    Args:
        name: The file's name.
    """
    Path(name).touch()
    return f"created {name}"


kind, prompt = sys.argv[1:]
agent = getattr(smolagents, kind)(tools=[touch], model=smolagents.OpenAIServerModel("policy"), verbosity_level=0)
print(agent.run(prompt))
