-- One row: what each engine may be asked for. Only the gateway that holds the fleet's advisory lock writes it.
CREATE TABLE _fleet (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    engines text NOT NULL DEFAULT '{}',
    -- Every version that an engine holds or is about to load.
    loaded integer[] NOT NULL DEFAULT '{}',
    written_at timestamptz NOT NULL DEFAULT '-infinity'
) WITH (fillfactor = 20);
INSERT INTO _fleet DEFAULT VALUES;

-- What each gateway is using. A version is unloaded, and an engine's weights swapped, only when no lease names it.
CREATE TABLE _leases (
    process_id text PRIMARY KEY,
    versions integer[] NOT NULL,
    claim text NOT NULL,
    expires_at timestamptz NOT NULL
) WITH (fillfactor = 20);
