"""`forgeway show`."""

import json
from collections.abc import Iterable
from typing import Annotated

import typer

from ..errors import ForgewayError
from ..pool import Pool, Record, open_pool
from ..settings import Settings
from . import options
from .terminal import printable


@options.shared(*options.POOL)
async def show(
    flags: options.Flags,
    id: Annotated[str, typer.Argument(help="The id of an episode, of one of its calls, or of a group.")],
) -> None:
    """Print an episode with all its branches, or list a group's episodes. Forgeway need not be running.

    Example:
      forgeway show EPISODE_ID
    """
    print(printable(await _describe(flags.load(), id.strip())))


async def _describe(settings: Settings, any_id: str) -> str:
    async with open_pool(settings, create=False) as pool:
        if episode := await pool.records.episode(any_id):
            return await _episode(pool, episode)
        if group := await pool.records.group(any_id):
            return _group(group)
    raise ForgewayError(
        f"the experiment {settings.experiment!r} has no episode, call or group {any_id!r}; check --experiment, "
        'or list some: forgeway sql "SELECT id, reward FROM episodes LIMIT 10"'
    )


async def _episode(pool: Pool, episode: Record) -> str:
    facts = [
        ("episode", episode["id"]),
        ("group", episode["group_id"]),
        ("task", _task(episode)),
        ("outcome", _outcome(episode)),
        ("metadata", json.dumps(episode["metadata"], ensure_ascii=False) if episode["metadata"] else None),
    ]
    for correction in await pool.rescoring.history(episode["id"]):
        facts.append(("rescored", "from {old_reward:g} to {new_reward:g}: {reason}".format_map(correction)))
    for call in await pool.records.calls(episode["id"], limit=episode["num_calls"]):
        facts.append(("call", _call(call)))
        if difference := call["fork_detail"]:
            facts.append(("", "  after {same!r} it had {was!r}, and now has {now!r}".format_map(difference)))
    transcript = await pool.records.transcript(episode["id"]) or "It has made no call."
    return f"{_table(facts)}\n\n{transcript}"


def _call(call: Record) -> str:
    parts = [f"{call['id']}: {call['prompt_tokens']} + {call['sampled_tokens']} tokens", call["finish_reason"]]
    parts += ["version {version} from token {start} to {end}".format_map(span) for span in call["version_spans"] or ()]
    parts += [f"{name} reward {reward:g}" for name, reward in (call["rewards"] or {}).items()]
    if call["advantage"] is not None:
        parts.append(f"advantage {call['advantage']:+.3g}")
    if call["excluded"]:
        parts.append(f"not trained on ({call['excluded']})")
    if call["fork_reason"]:
        parts.append(f"new branch ({call['fork_reason']})")
    return ", ".join(parts)


def _group(group: Record) -> str:
    detail = group["drop_reason"] or (group["step"] and f"step {group['step']}")
    state = f"{group['state']} ({detail})" if detail else group["state"]
    episodes = [("episode", f"{one['id']}: {one['num_calls']} calls, {_outcome(one)}") for one in group["episodes"]]
    return _table([("group", group["id"]), ("task", _task(group)), ("state", state), *episodes])


def _task(owner: Record) -> str:
    return f"{owner['task']!r} ({owner['domain']}, {owner['split']})"


def _outcome(episode: Record) -> str:
    if episode["state"] == "scored":
        return f"reward {episode['reward']:g}"
    return f"{episode['state']}: {episode['error']}" if episode["error"] else str(episode["state"])


def _table(facts: Iterable[tuple[str, str | None]]) -> str:
    return "\n".join(f"{name:<10}{text}" for name, text in facts if text)
