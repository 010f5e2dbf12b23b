"""Checking the database against what the clients saw, and against the weights on disk."""

import json
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from forgeway.gateway.call.response import HEARTBEAT_SECONDS
from forgeway.jsontext import storable
from forgeway.pool.window.groups import load_group
from forgeway.trainer.step.batch import TrainBatch
from tests.chaos.agents import BLAMED, CUT_OFF
from tests.support.training import new_learner

TOLERANCE = 1e-3
"""Between the engine's logprobs and plain transformers', both in float32."""
# A gateway that is killed just after it has sent a reply still has that call in its journal.
_STORED_REWARDS = "SELECT id, reward FROM _episodes WHERE state = 'scored' OR error LIKE 'a gateway was killed%'"
_BROKEN_ROWS = {
    "groups were neither trained nor dropped with a reason": """
        SELECT id FROM groups
        WHERE NOT (state = 'trained' AND step IS NOT NULL OR state = 'dropped' AND drop_reason > '')""",
    "groups were not trained exactly once": """
        SELECT id FROM groups g WHERE (SELECT count(*) FROM trainings WHERE group_id = g.id) <> (state = 'trained')::int""",
    "groups were blamed for a failed step": "SELECT id FROM groups WHERE drop_reason = 'failed_step'",
    "groups were opened twice": "SELECT task FROM groups WHERE task <> 'alone' GROUP BY task HAVING count(*) > 1",
    "episodes were scored for a fault": f"SELECT id FROM episodes WHERE reward = {BLAMED}",
    "episodes were scored though the engine failed in their last call": """
        SELECT e.id FROM _episodes e JOIN calls c ON c.id = e.last_call_id
        WHERE e.state = 'scored' AND c.excluded = 'engine_error'""",
    "positions were skipped": """
        SELECT generate_series(0, next_position - 1) FROM _experiment EXCEPT SELECT position FROM groups""",
    "steps miscount their groups": """
        SELECT step FROM steps s WHERE (metrics ->> 'groups')::int <> (SELECT count(*) FROM groups WHERE step = s.step)""",
    "episodes miscount their calls": """
        SELECT id FROM episodes e WHERE num_calls <> (SELECT count(*) FROM calls WHERE episode_id = e.id)""",
    "calls have a broken prompt": "SELECT id FROM calls WHERE cardinality(prompt_ids(id)) <> prompt_tokens",
    "calls were trained though their episode or group was not, or left out with no reason": """
        SELECT c.id FROM calls c JOIN episodes e ON e.id = c.episode_id LEFT JOIN groups g ON g.id = e.group_id
        WHERE CASE WHEN e.state = 'scored' AND g.state = 'trained' THEN advantage IS NULL AND excluded IS NULL
                   ELSE advantage IS NOT NULL END""",
}


class Checker:
    def __init__(self, world, seen):
        self._world = world
        self._seen = seen
        self.violations = {}
        self.figures = {}

    async def run(self):
        calls = await self._world.sql("SELECT *, prompt_ids(id) AS prompt FROM calls")
        await self._check_what_clients_saw({call["id"]: call for call in calls})
        for what, sql in _BROKEN_ROWS.items():
            self._none(what, [row[0] for row in await self._world.sql(sql)])
        await self._check_lost_connections()
        await self._check_labels(calls)
        await self._check_weights()
        logs = {log.name: log.read_text(errors="replace") for log in self._world.home.glob("*.log")}
        self._none("logs hold a traceback", [name for name, text in logs.items() if "Traceback" in text])
        states = await self._world.sql("SELECT coalesce('dropped as ' || drop_reason, state) FROM groups")
        self.figures |= {f"groups {state}": count for (state,), count in Counter(map(tuple, states)).items()}
        return self

    def _none(self, what, found):
        if found:
            self.violations[what] = found

    async def _check_what_clients_saw(self, calls):
        seen, sql = self._seen, self._world.sql
        self._none("delivered replies are missing", [reply.id for reply in seen.replies if reply.id not in calls])
        pairs = [(reply, calls[reply.id]) for reply in seen.replies if reply.id in calls]
        self._none("delivered replies are stored otherwise", [one for one, call in pairs if not _same(one, call)])
        # A stream that waits sends its headers with its first heartbeat, before its version is certain.
        early = [one for one, call in pairs if one.version < call["version"] and call["seconds"] > HEARTBEAT_SECONDS]
        false = [one for one, call in pairs if one.version != call["version"] and one not in early]
        self._none("replies came with a false version", false)
        self.figures["version headers sent too early to be right"] = len(early)
        for what, acknowledged, stored in (
            ("rewards", seen.rewards, _STORED_REWARDS),
            ("process rewards", seen.call_rewards, "SELECT call_id, reward FROM _rewards"),
            ("groups", seen.groups, "SELECT task, id FROM groups"),
        ):
            self._none(f"acknowledged {what} are missing", acknowledged.items() - set(map(tuple, await sql(stored))))
            self.figures[f"{what} acknowledged"] = len(acknowledged)
        self._none("answers were not ones to retry", seen.statuses.keys() - {"cut", 200, 403, 409, 502, 503})
        self.figures["episodes that met a fault, and were failed in place of a reward"] = len(seen.blamed)
        delivered = {reply.id for reply in seen.replies}
        unseen = [call for call in calls.values() if call["advantage"] is not None and call["id"] not in delivered]
        self.figures |= {"replies delivered": len(delivered), "replies trained though lost on their way": len(unseen)}

    async def _check_lost_connections(self):
        """A gateway cannot tell a cut from an agent that left, and never sees a refused connection. Those are counted."""
        kept = await self._world.sql(
            """SELECT e.id, c.delivered IS FALSE FROM _episodes e LEFT JOIN _calls c ON c.id = e.last_call_id
               WHERE e.state = 'scored' AND e.reward = $1""",
            CUT_OFF,
        )
        self._none("episodes were scored for a killed gateway", self._seen.killed_in_call & {id_ for id_, _ in kept})
        self.figures |= {
            "episodes that lost a connection, gave up and were given a low reward": len(self._seen.cut_off),
            "of which kept it": len(kept),
            "of which the gateway had seen the client leave": sum(seen for _, seen in kept),
        }

    async def _check_labels(self, calls):
        """Score every call again under the version that it names, and under the one before to show that it matters."""
        paths = dict(map(tuple, await self._world.sql("SELECT version, path FROM versions")))
        base = AutoModelForCausalLM.from_pretrained(self._world.settings.model)
        model = get_peft_model(base, LoraConfig.from_pretrained(self._world.whole(paths[1]))).eval()
        by_version = defaultdict(list)
        for call in calls:
            if call["completion_ids"]:
                by_version[call["version"]].append(call)
        false, telling = [], 0
        for version, path in sorted(paths.items()):
            if path:
                set_peft_model_state_dict(model, load_file(self._world.whole(path) / "adapter_model.safetensors"))
            own, later = by_version[version], by_version[version + 1]
            gaps = _gaps(model, own + later, base=path is None)
            false += [(call["id"], gap) for call, gap in zip(own, gaps, strict=False) if not gap <= TOLERANCE]
            telling += sum(gap > TOLERANCE for gap in gaps[len(own) :])
        self._none("calls have a false version label", false)
        checked = sum(map(len, by_version.values()))
        self.figures |= {"version labels checked": checked, "of which a label one too low would have failed": telling}

    async def _check_weights(self):
        """Train again, undisturbed, on the same groups in the same order."""
        world = self._world
        versions = world.pool.retrying(60).versions  # its connections may be those of a killed Postgres
        newest = await versions.newest()
        line = [newest.version, *(one.version for one in await versions.ancestors(newest.version))]
        steps = await world.sql(
            """SELECT array_agg(g.id ORDER BY position) FROM steps s JOIN groups g USING (step)
               WHERE s.version = ANY($1) GROUP BY step ORDER BY step""",
            line,
        )
        trained = {call_id for (call_id,) in await world.sql("SELECT id FROM calls WHERE advantage IS NOT NULL")}
        learner = new_learner(world.settings)
        for (group_ids,) in steps:
            async with world.pool._database.transaction() as tx:
                groups = [_as_trained(await load_group(tx, group_id), trained) for group_id in group_ids]
            learner.gradient(TrainBatch.from_groups(groups, world.settings.reward))
            learner.update(world.settings.train.learning_rate)
        learner.snapshot()
        replayed = Path(tempfile.mkdtemp(dir=world.home), "replayed")
        assert learner.write(replayed) is None
        expected, found = (load_file(one / "adapter_model.safetensors") for one in (replayed, world.whole(newest.path)))
        gap = max((found[name] - weight).abs().max().item() for name, weight in expected.items())
        self._none("weights differ from an undisturbed trainer's", gap and [gap])
        self.figures["steps replayed"] = len(steps)


def _same(reply, call):
    text = json.loads(call["reply"]).get("content") or ""
    stored = call["episode_id"], text, len(call["completion_ids"]), call["excluded"] in (None, "late")
    return stored == (reply.episode, storable(reply.text), reply.tokens, True)


def _as_trained(group, trained):
    """A gateway may have found out only after the step that a client had left."""
    return replace(
        group,
        episodes=[
            replace(
                episode, calls=[replace(call, excluded=None) if call.id in trained else call for call in episode.calls]
            )
            for episode in group.episodes
        ],
    )


@torch.no_grad()
def _gaps(model, calls, *, base):
    if not calls:
        return []
    rows = [torch.tensor(call["prompt"] + call["completion_ids"]) for call in calls]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    with model.disable_adapter() if base else torch.no_grad():
        logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return [
        (own[call["prompt_tokens"] - 1 : len(row) - 1] - torch.tensor(call["logprobs"])).abs().max().item()
        for call, row, own in zip(calls, rows, logprobs, strict=True)
    ]
