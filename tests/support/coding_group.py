"""A trained group of long coding episodes, written straight into the pool. Playing it through a gateway takes minutes."""

import json
import random

from forgeway.pool import open_pool
from tests.support.pool import add_call, commit, open_group

NEEDLE = "Zugzwang_4711"
"""It is in the middle of one tool result: the one that the last episode's middle call brings."""
CODE = 'def parse(line):\n    if line.startswith("#"):\n        return None\n    return line.split("\\t")\n'
REWARDS = [100.4, 99.96, 99.9, 99.5, 99, 98, 97, 96]
PROCESS_REWARD = 2.0
"""The best episode's first call earns it, so its later calls have a lower advantage than its first."""
_WORDS = "config result value index buffer request handler parser token stream cache error state items path".split()  # noqa: SIM905
_TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("read", "edit", "bash")]
_OPENING = [
    {"role": "system", "content": "You are a careful engineer. Work in the repository, and run its tests."},
    {"role": "user", "content": "The parser fails on lines that start with a hash. Mend it."},
]


async def fill(settings, *, episodes, calls, result_bytes, fork_every, reply_ids=(4, 5)):
    """Returns the group's id, and the ids of each episode's calls. The best episode comes first."""
    async with open_pool(settings) as pool:
        group = await open_group(pool, size=episodes, task="parser-comments", domain="code")
        ids = []
        for at, episode in enumerate(group["episodes"]):
            needle_at = calls // 2 if at == episodes - 1 else None
            rng, own, history, sent = random.Random(at), [], [], _OPENING
            for number in range(calls):
                fields = {"parent_id": own[-1], "base_messages": len(history)} if own else {"tools": _TOOLS}
                history = [*history, *sent]
                if number and number % fork_every == 0:
                    fields = _shorten_a_result(history, own[-1])
                reply = _reply(number)
                defaults = {"base_id": own[-1] if own else None, "tools": None, "finish_reason": "tool_calls"}
                own.append(
                    await add_call(
                        pool,
                        episode["id"],
                        new_messages=history[fields.get("base_messages", 0) :],
                        reply=reply,
                        completion_ids=list(reply_ids),
                        logprobs=[-rng.expovariate(2) for _ in reply_ids],
                        rewards={"plan": PROCESS_REWARD} if at == number == 0 else {},
                        **defaults | fields,
                    )
                )
                sent = [reply, *_results(reply, rng, result_bytes, number + 1 == needle_at)]
            await pool.episodes.finish(episode["id"], reward=REWARDS[at])
            ids.append(own)
        async with pool.trainer_lock() as lock:
            await commit(pool, lock, await lock.window.take(1))
        # These weights do not exist, so no engine must be asked to load them.
        await pool._database.fetch("UPDATE _versions SET probe = NULL, path = NULL")
    return group["id"], ids


def _reply(number):
    """Every third reply makes two calls at once."""
    made = [("read", {"path": f"src/module_{number}.py"})]
    if number % 3 == 1:
        made.append(("edit", {"path": "src/parser.py", "edits": [{"line": 12, "code": CODE}]}))
    calls = [
        {"id": f"c{number}-{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(made)
    ]
    return {"role": "assistant", "content": f"Module {number} may call the parser, so I read it.", "tool_calls": calls}


def _results(reply, rng, size, has_needle):
    lines = [f"    {'_'.join(rng.sample(_WORDS, 2))} = {rng.choice(_WORDS)}.get({at})" for at in range(size // 34)]
    if has_needle:
        lines[len(lines) // 2] += f"  # {NEEDLE}"
    texts = ["\n".join(lines), "1 edit made"]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in zip(reply["tool_calls"], texts, strict=False)
    ]


def _shorten_a_result(history, base_id):
    """The agent replaces its oldest long result with a note, so the call stores all the history after it again."""
    at = next(at for at, message in enumerate(history) if message["role"] == "tool" and len(message["content"]) > 100)
    was, now = history[at]["content"][:80], "[old output removed]"
    history[at] = history[at] | {"content": now}
    detail = {"call": base_id, "message": at, "same": "", "was": was, "now": now}
    return {"base_messages": at, "fork_reason": "history_edited", "fork_detail": detail}
