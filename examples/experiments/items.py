"""The items that the made-up tasks ask about, and a tool that looks one up."""

import json

# The last sixteen are held out.
WORDS = """apples pears lemons onions carrots eggs candles towels pillows plates spoons forks cups bowls bottles boxes
chairs tables lamps clocks books pencils rulers stamps nails screws bricks ropes buckets brushes shirts socks
oranges peaches potatoes blankets knives jars desks mirrors notebooks envelopes bolts ladders jackets scarves whistles
batteries""".split()  # noqa: SIM905
TRAINING, HELD_OUT = WORDS[:-16], WORDS[-16:]


def tool(name):
    parameters = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def worked_example(name, item):
    """Messages that show one use of the tool. A model this small makes no tool call without them."""
    call = {"id": item, "type": "function", "function": {"name": name, "arguments": json.dumps({"item": item})}}
    return [
        {"role": "user", "content": f'Find "{item}".'},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": item, "content": "ok"},
    ]


def asks_for(call, item):
    try:
        return json.loads(call.function.arguments) == {"item": item}
    except ValueError:
        return False
