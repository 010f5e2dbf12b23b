"""A reply as a model with `<think>` and `<tool_call>` would write it, for the scripted engine to sample."""

OPENER = '<tool_call>{"name": "'


def written(reasoning, text, calls, *, forced=False):
    """`calls` are (name, arguments). `forced`: the prompt already ends in a call's opener, so only calls can follow."""
    blocks = "\n".join(f'{OPENER}{name}", "arguments": {arguments}}}</tool_call>' for name, arguments in calls)
    return blocks.removeprefix(OPENER) if forced else f"<think>{reasoning}</think>{text}{blocks}"
