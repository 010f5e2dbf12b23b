"""Usage: with_pydantic_ai.py openai|openai-chat|anthropic PROMPT"""

import sys
from pathlib import Path

from pydantic_ai import Agent


def touch(name: str) -> str:
    """Create an empty file."""
    Path(name).touch()
    return f"created {name}"


provider, prompt = sys.argv[1:]
print(Agent(f"{provider}:policy", instructions="Be brief.", tools=[touch]).run_sync(prompt).output)
