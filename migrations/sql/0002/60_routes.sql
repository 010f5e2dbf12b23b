-- The experts that an engine chose for a call's tokens. Apart from `_calls`, because they are large and short-lived.
CREATE TABLE _routes (
    call_id text PRIMARY KEY REFERENCES _calls ON DELETE CASCADE,
    episode_id text NOT NULL,
    -- They are of the tokens from `start` up to `stop` of the call's prompt and reply. Its bases hold those before.
    start integer NOT NULL,
    stop integer NOT NULL,
    -- A NumPy file of (tokens, layers, k). Null for a call that adds none, and only passes its bases' on.
    npy bytea
);
-- They hardly compress, and trying would slow each call.
ALTER TABLE _routes ALTER COLUMN npy SET STORAGE EXTERNAL;
CREATE INDEX _routes_episode ON _routes (episode_id);
