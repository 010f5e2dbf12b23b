"""What real scaffolds sent to a mock server (tests/wire/recordings), and bodies made by damaging those."""

import json
from pathlib import Path

from hypothesis import strategies as st

FOLDER = Path(__file__).parents[1] / "wire/recordings"
RECORDINGS = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.rglob("*.json"))}


def protocol_of(recording):
    return recording["protocol"].rpartition("-")[2]


# The recordings lack these fields and keywords, and random text would never spell them.
WORDS = """
    model stream temperature top_p top_k seed n stop stop_sequences max_tokens max_output_tokens user metadata user_id
    tools tool_choice allowed_tools mode required any tool none function custom namespace name description parameters
    response_format output_config format json_schema json_object schema text system instructions previous_response_id
    type role content assistant developer input output arguments reasoning summary thinking refusal tool_use tool_result
    function_call custom_tool_call function_call_output additional_tools item_reference image_url id call_id tool_calls
    tool_reference tool_addition tool_name definition
"""
ODD = ["", " ", "\0", "\ud83d", "\udc00a", "\\u0000", "<|im_end|>", "<tool_call>", "{{ 1 }}", "{", "'; --", "x" * 300]
strings = st.sampled_from(WORDS.split()) | st.sampled_from(ODD) | st.text(max_size=5)
numbers = st.sampled_from([0, 1, -1, 2**31, 2**63, 10**30, 1e-300]) | st.floats()
values = st.recursive(
    st.none() | st.booleans() | numbers | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def damaged_bodies(draw, protocol):
    """A recorded body with a few values replaced, added or taken out, at any depth."""
    names = [name for name, recording in RECORDINGS.items() if protocol_of(recording) == protocol]
    body = RECORDINGS[draw(st.sampled_from(names))]["calls"][-1]["body"]
    for _ in range(draw(st.integers(1, 2))):
        body = _damage(draw, body, draw(st.integers(0, 5)))
    return body


def _damage(draw, node, depth):
    node = node.copy()
    keys = list(node) if isinstance(node, dict) else list(range(len(node)))
    inner = [key for key in keys if isinstance(node[key], dict | list) and node[key]]
    if depth and inner:
        key = draw(st.sampled_from(inner))
        node[key] = _damage(draw, node[key], depth - 1)
        return node
    action = draw(st.sampled_from(["retext", "replace", "add", "remove"])) if keys else "add"
    if action == "add":
        return node | {draw(strings): draw(values)} if isinstance(node, dict) else [*node, draw(values)]
    key = draw(st.sampled_from(keys))
    if action == "remove":
        del node[key]
    else:
        node[key] = draw(strings if action == "retext" else values)
    return node
