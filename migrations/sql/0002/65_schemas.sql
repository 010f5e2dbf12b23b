-- The JSON schema under which a call was sampled, if its engine's grammar is one that the trainer can rebuild.
CREATE TABLE _schemas (
    call_id text PRIMARY KEY REFERENCES _calls ON DELETE CASCADE,
    -- The text that the engine got. `_calls.sampling` is jsonb, which loses the order of the schema's properties.
    json_schema text NOT NULL
);
