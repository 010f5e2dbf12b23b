"""Usage: with_langgraph.py chat|responses|messages PROMPT"""

import sys
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def touch(name: str) -> str:
    """Create an empty file."""
    Path(name).touch()
    return f"created {name}"


api, prompt = sys.argv[1:]
if api == "messages":
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model="policy", streaming=True).bind_tools([touch])
else:
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="policy", streaming=True, use_responses_api=api == "responses").bind_tools([touch])

graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([touch]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
print(graph.compile().invoke({"messages": [("user", prompt)]})["messages"][-1].text)
