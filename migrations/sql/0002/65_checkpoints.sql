-- Whether the version's folder holds the optimizer's state. It always did in release 0.1, and the base model needs none.
ALTER TABLE _versions ADD COLUMN checkpoint boolean NOT NULL DEFAULT true;

CREATE OR REPLACE VIEW versions AS SELECT version, state, path, created_at, problem, checkpoint FROM _versions;
COMMENT ON COLUMN versions.checkpoint IS 'Whether the trainer can go on from it without replaying steps.';

-- The calls that were in the step's batch, for a replay. Null if train.checkpoint_every was 1.
ALTER TABLE _steps ADD COLUMN call_ids text[];
