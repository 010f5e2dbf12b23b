"""Stores imported episodes beside those that the pool has.

Invariants:
- A record is stored once, even if an earlier release gave it another id.
- Whatever may now be in the pool twice, or differs from its record, is named in a warning.
- A stored reward changes only as a correction, which keeps the old one.
"""

import logging
from collections.abc import Iterable, Mapping

from forgeway.commands.rescore.command import advise_rollback
from forgeway.pool import Correction, ImportedEpisode, Pool, open_pool
from forgeway.settings import Settings

log = logging.getLogger(__name__)

RETRY_SECONDS = 60


async def store(
    settings: Settings, tokenizer: str, episodes: Iterable[ImportedEpisode], reward_field: str | None
) -> None:
    """Store the episodes that are new, and say what became of all."""
    added: list[str] = []
    known: list[str] = []
    read_by_0_1: list[str] = []
    other_rewards: dict[str, float] = {}
    calls = 0
    async with open_pool(settings) as connected:
        await connected.experiment.check_identity(tokenizer=tokenizer)
        pool = connected.retrying(RETRY_SECONDS)
        for episode in episodes:
            stored = await pool.sft.find_imported(episode)
            if stored is None:
                await pool.sft.add_imported(episode)
                added.append(episode.id)
                calls += len(episode.calls)
                continue
            known.append(stored["id"])
            if stored["id"] != episode.id:
                read_by_0_1.append(stored["id"])
            if stored["reward"] != episode.reward:
                other_rewards[stored["id"]] = episode.reward
        already = f"; {len(known):,} were in the pool already" if known else ""
        print(f"Imported {len(added):,} episodes with {calls:,} calls{already}.")
        if other_rewards:
            await _correct(pool, other_rewards, reward_field)
        if read_by_0_1:
            log.warning(
                "%d episodes, such as %s, stay as release 0.1.0 imported them, without what it could not read, such as "
                "`thinking` and `system`; to learn that too, erase them (DELETE /api/episodes/ID) and import again",
                len(read_by_0_1),
                read_by_0_1[0],
            )
        if added and (beside := await pool.sft.imported_beside(added, known)):
            log.warning(
                "%d episodes of an earlier import, such as %s, have the domain or the task of new ones but are not in "
                "these files. If their records were edited, the pool now has both forms; erase the old one "
                "(DELETE /api/episodes/ID), or lower its reward with `forgeway rescore`",
                len(beside),
                beside[0],
            )


async def _correct(pool: Pool, rewards: Mapping[str, float], reward_field: str | None) -> None:
    if not reward_field:
        log.warning(
            "%d episodes keep another reward that they already had in the pool; pass --reward-field to correct it",
            len(rewards),
        )
        return
    reason, versions = f"imported again with --reward-field {reward_field}", []
    for episode_id, reward in rewards.items():  # one at a time, since each holds the window's lock
        (rescored,) = await pool.rescoring.rescore([Correction(id=episode_id, reward=reward, reason=reason)])
        versions.append(rescored.first_trained_version)
    print(f"Corrected the rewards of {len(rewards):,} of those.")
    await advise_rollback(pool, versions)
