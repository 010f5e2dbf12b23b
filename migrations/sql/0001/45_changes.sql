-- Changes to the running trainer's settings. For each setting, the newest that is pending or active holds.
CREATE TABLE _changes (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    setting text NOT NULL,
    value double precision NOT NULL,
    -- The value in the trainer's own settings. The bounds are multiples of it, so changes never add up past them.
    configured double precision NOT NULL,
    reason text NOT NULL,
    state text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'active', 'undone', 'refused')),
    first_step integer,
    outcome text,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE VIEW changes AS SELECT id, setting, value, configured, reason, state, first_step, outcome, created_at FROM _changes;
COMMENT ON VIEW changes IS 'A change to a setting of the running trainer, made by forgeway diagnose --apply.';
COMMENT ON COLUMN changes.id IS 'Its number.';
COMMENT ON COLUMN changes.setting IS 'The setting, such as train.learning_rate.';
COMMENT ON COLUMN changes.value IS 'The new value.';
COMMENT ON COLUMN changes.configured IS 'The value in the trainer''s own settings.';
COMMENT ON COLUMN changes.reason IS 'The finding or the analyst''s reason.';
COMMENT ON COLUMN changes.state IS 'pending, active, undone or refused.';
COMMENT ON COLUMN changes.first_step IS 'The first step that ran with it.';
COMMENT ON COLUMN changes.outcome IS 'Why it was undone or refused.';
COMMENT ON COLUMN changes.created_at IS 'When it was recorded.';
