-- Where version 0's weights come from. It has no row if they are the base model's.
CREATE TABLE _start (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    init_from text NOT NULL,
    source_experiment text,
    source_version integer,
    source_path text,
    -- Until it is set, version 0 has no weights, and nothing is served.
    copied_at timestamptz,
    -- Why the last trainer refused the source.
    problem text
);
CREATE TRIGGER notify_gateways AFTER INSERT OR UPDATE OR DELETE ON _start EXECUTE FUNCTION _notify_gateways();

CREATE VIEW lineage AS SELECT init_from, source_experiment, source_version, source_path, copied_at FROM _start;
COMMENT ON VIEW lineage IS 'The weights that the experiment started from. It has no row if they were the base model''s.';
COMMENT ON COLUMN lineage.init_from IS 'The setting train.init_from, as it was given.';
COMMENT ON COLUMN lineage.source_experiment IS 'The experiment that trained them. Null for an adapter''s folder.';
COMMENT ON COLUMN lineage.source_version IS 'Their version in that experiment.';
COMMENT ON COLUMN lineage.source_path IS 'The folder that they were read from, which may be gone by now.';
COMMENT ON COLUMN lineage.copied_at IS 'When they became version 0. Null until the trainer has copied them.';
COMMENT ON COLUMN versions.version IS 'Its number; 0 is the base model, or the weights of train.init_from.';
