"""`forgeway run --dry-run`: runs one episode and shows how it was executed, and its transcript.

Invariant: the episode is opened in the evaluation split, so it is never trained on. Its metadata says `dry_run`, so
it never counts as an evaluation.
"""

import json
import textwrap

from forgeway import ForgewayError

from .program.episode import NO_VERIFIER
from .session import Session
from .tasks.files import Task
from .training import TrainResult


async def dry_run_task(session: Session, task: Task) -> TrainResult:
    def section(title: str, text: str) -> None:
        if text.strip():
            session.display.say(f"{title}\n{textwrap.indent(text.rstrip(), '    ')}")

    section(f"task {task.id}, domain {task.domain} ({task.where})", json.dumps(task.row, ensure_ascii=False, indent=2))
    body = {"split": "eval", "size": 1, "metadata": {"dry_run": True}}
    group = await session.open_group(task, body, idempotency_key=None)
    (episode,) = group["episodes"]
    outcome = await session.run_episode(task, group["id"], episode)
    verdict = outcome.verdict
    for title, text in outcome.details:
        section(title, text)
    section(f"episode {episode['id']}, version {group['version']}", await session.client.transcript(episode["id"]))
    section("metadata", json.dumps(dict(verdict.metadata), ensure_ascii=False) if verdict.metadata else "")
    session.display.excluded("training would leave out", await session.client.excluded("group", group["id"]))
    if verdict.error and verdict.error != NO_VERIFIER:
        raise ForgewayError(verdict.error)
    score = verdict.error or f"reward {verdict.reward:g}"
    session.display.say(f"{score}; nothing was trained")
    return TrainResult(step=session.status["step"], version=session.status["version"], reward=verdict.reward)
