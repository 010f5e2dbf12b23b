"""An OpenAI Agents SDK program with one tool. Nothing in it knows of Forgeway."""

import sys

from agents import Agent, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


agent = Agent(name="Calculator", instructions="Use the tool, then give the number.", tools=[add])
print(Runner.run_sync(agent, sys.argv[1], max_turns=4).final_output)
