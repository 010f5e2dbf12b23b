"""Every statement that changes a version's state. `forgeway.types.VersionState` says what each state means.

    pending ──> live ──> retired              with gateway.promote = "auto"
    pending ──> ready ──> promoted ──> live   with gateway.promote = "manual"

Exactly one version is live. `versions.py` and `window/steps.py` run the statements with `:name` parameters, and
`fleet.py` runs those with `$1` parameters. All but `MARK`, which names the state that it expects, need the window's lock.
"""

# Whether a rollback undid the version `v`. The live version stays live until the rollback's version replaces it, so
# its state alone does not tell.
UNDONE = """(v.state = 'abandoned' OR v.state = 'live' AND EXISTS (
    SELECT FROM _versions later WHERE later.version > v.version AND later.parent < v.version
))"""

# The trainer commits a version.
ADD_PENDING = """
    INSERT INTO _versions (version, parent, step, state, path, lora_rank, probe, checkpoint)
    SELECT max(version) + 1, :parent, :step, 'pending', :path, :rank, :probe, :checkpoint FROM _versions RETURNING version
"""

# The leading gateway marks a version ready or failed.
MARK = "UPDATE _versions SET state = $3, problem = $4 WHERE version = $1 AND state = $2"

# A user or the launcher promotes a version.
PROMOTE = "UPDATE _versions SET state = 'promoted', problem = NULL WHERE version = :version AND state <> 'live'"

# The leading gateway makes a version live: the first statement, then the second.
RETIRE_OLDER = f"""
    UPDATE _versions v SET state = CASE WHEN {UNDONE} THEN 'abandoned' ELSE 'retired' END,
        problem = CASE WHEN {UNDONE} THEN problem END
    WHERE version >= (SELECT version FROM _versions WHERE state = 'live') AND version < $1
        AND state IN ('live', 'pending', 'ready', 'promoted')
"""
GO_LIVE = "UPDATE _versions SET state = 'live', problem = NULL WHERE version = $1"

# A rollback abandons the later versions, then adds a copy of its target as the newest.
ABANDON_NEWER = """
    UPDATE _versions SET state = CASE state WHEN 'live' THEN state ELSE 'abandoned' END, problem = :problem
    WHERE version > :to AND state <> 'abandoned'
"""
ADD_COPY = """
    INSERT INTO _versions (version, parent, step, state, path, lora_rank, probe, checkpoint)
    SELECT (SELECT max(version) + 1 FROM _versions), version, (SELECT coalesce(max(step), 0) FROM _steps),
           CASE WHEN CAST(:forced AS boolean) AND state IN ('pending', 'ready', 'held') THEN 'pending' ELSE 'promoted' END,
           path, lora_rank, probe, checkpoint
    FROM _versions WHERE version = :to
"""
