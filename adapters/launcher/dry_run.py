"""`forgeway run --dry-run`: runs one episode and shows its variables, processes and transcript.

Invariant: the episode is opened in the evaluation split, so it is never trained on. Its metadata says `dry_run`, so
it never counts as an evaluation.
"""

import json
import textwrap

from forgeway import ForgewayError

from .episode import NO_VERIFIER
from .session import Session
from .tasks.files import Task


async def dry_run_task(session: Session, task: Task) -> None:
    def section(title: str, text: str) -> None:
        if text.strip():
            session.display.say(f"{title}\n{textwrap.indent(text.rstrip(), '    ')}")

    section(f"task {task.id}, domain {task.domain} ({task.where})", json.dumps(task.row, ensure_ascii=False, indent=2))
    body = {"split": "eval", "size": 1, "metadata": {"dry_run": True}}
    group = await session.open_group(task, body, idempotency_key=None)
    (episode,) = group["episodes"]
    runner = session.runner(task, episode)
    verdict = await session.run_episode(runner, group["id"], episode["id"])
    section("variables", "\n".join(f"{name}={value}" for name, value in runner.variables.items()))
    for result in runner.results:
        ending = result.start_error or ("out of time" if result.timed_out else f"exit {result.code}")
        section(f"{result.stage}: {ending}, {result.seconds:.1f} s", result.command)
        section("  stdout", result.stdout)
        section("  stderr", result.stderr)
    section(f"episode {episode['id']}, version {group['version']}", await session.client.transcript(episode["id"]))
    section("metadata", json.dumps(dict(verdict.metadata), ensure_ascii=False) if verdict.metadata else "")
    session.display.excluded("training would leave out", await session.client.excluded("group", group["id"]))
    if verdict.error and verdict.error != NO_VERIFIER:
        raise ForgewayError(verdict.error)
    outcome = verdict.error or f"reward {verdict.reward:g}"
    session.display.say(f"{outcome}; nothing was trained")
