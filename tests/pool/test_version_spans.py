"""A call that several versions sampled, once it is stored."""

import json

from forgeway.commands.export.command import write_episodes
from forgeway.commands.show import _describe
from forgeway.pool import Selection
from forgeway.types import VersionSpan
from tests.support.fleet import commit_version
from tests.support.pool import add_call, open_group, publish, score, states

TOKENS = {"completion_ids": [4, 5, 6], "logprobs": [-1.0] * 3}


async def test_a_rollback_drops_a_group_if_any_of_its_tokens_is_from_an_abandoned_version(pool):
    for _ in range(2):
        await commit_version(pool)
    await publish(pool)
    for later in (1, 2):
        spans = [VersionSpan(0, 0, 2), VersionSpan(later, 2, 3)]
        await score(pool, await open_group(pool), version_spans=spans, **TOKENS)
    await pool.versions.rollback(1)
    assert await states(pool) == ["finished", "abandoned"]


async def test_show_and_the_export_give_each_tokens_version(pool, tmp_path):
    await add_call(
        pool, "exact", task="t", version=3, version_spans=[VersionSpan(3, 0, 1), VersionSpan(4, 1, 3)], **TOKENS
    )
    await add_call(
        pool, "cut", task="t", version=3, version_spans=[VersionSpan(3, 0, 3), VersionSpan(4, 1, 3)], **TOKENS
    )
    await add_call(pool, "plain", task="t", version=4, version_spans=[VersionSpan(4, 0, 3)], **TOKENS)
    await write_episodes(pool.settings, Selection(), tmp_path / "out.jsonl", tokens=True)
    exported = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert {row["episode_id"]: row["versions"] for row in exported} == {
        "exact": [-1, -1, -1, 3, 4, 4],
        "cut": [-1, -1, -1, 3, 3, 3],
        "plain": [-1, -1, -1, 4, 4, 4],
    }
    assert "version 3 from token 0 to 1, version 4 from token 1 to 3" in await _describe(pool.settings, "exact")
