-- Names that start with an underscore are private. The public names are views and functions over them.

-- One row. Locking it is the window's lock.
CREATE TABLE _experiment (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    -- In every adapter name and cache salt, so that two databases never share one.
    token text NOT NULL DEFAULT substr(gen_random_uuid()::text, 1, 8),
    model text,
    tokenizer text,
    lora_rank integer,
    next_position bigint NOT NULL DEFAULT 0,
    -- Gathered groups and admissions enter the queue by turns.
    gathered_last boolean NOT NULL DEFAULT false,
    admission_wanted_until timestamptz NOT NULL DEFAULT '-infinity',
    trainer_epoch bigint NOT NULL DEFAULT 0,
    erasures bigint NOT NULL DEFAULT 0
);
INSERT INTO _experiment DEFAULT VALUES;

CREATE TABLE _versions (
    version integer PRIMARY KEY,
    parent integer,
    -- How many steps had been taken when it was made. Lag is a difference of these.
    step integer NOT NULL,
    state text NOT NULL,
    problem text,
    path text,
    lora_rank integer NOT NULL,
    probe jsonb,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX _versions_live ON _versions (state) WHERE state = 'live';
INSERT INTO _versions (version, step, state, lora_rank) VALUES (0, 0, 'live', 0);

CREATE TABLE _steps (
    step integer PRIMARY KEY,
    version integer NOT NULL REFERENCES _versions,
    metrics jsonb NOT NULL,
    config jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE _groups (
    id text PRIMARY KEY,
    position bigint UNIQUE,
    task text NOT NULL,
    domain text NOT NULL,
    split text NOT NULL CHECK (split IN ('train', 'eval')),
    state text NOT NULL CHECK (state IN ('open', 'finished', 'claimed', 'trained', 'dropped')),
    gathered boolean NOT NULL DEFAULT false,
    -- The version that an evaluation group is pinned to.
    version integer,
    step integer,
    drop_reason text,
    -- The step whose metrics count this group, whether it was trained or dropped.
    counted_step integer,
    attempts integer NOT NULL DEFAULT 0,
    idempotency_key bytea UNIQUE,
    request_digest bytea,
    metadata jsonb NOT NULL DEFAULT '{}',
    deadline timestamptz,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz
);
CREATE INDEX _groups_pending ON _groups (position, created_at)
    WHERE split = 'train' AND state IN ('open', 'finished', 'claimed');
CREATE INDEX _groups_open ON _groups (id) WHERE state = 'open';
CREATE INDEX _groups_uncounted ON _groups (finished_at)
    WHERE split = 'train' AND state = 'dropped' AND counted_step IS NULL;

-- Every call updates its episode's row. No column that it changes is indexed, and pages keep room, so that
-- the update stays in its page.
CREATE TABLE _episodes (
    id text PRIMARY KEY,
    group_id text REFERENCES _groups,
    origin text NOT NULL CHECK (origin IN ('group', 'named', 'inferred', 'imported')),
    -- A digest of the key under which an inferred episode was started.
    owner bytea,
    task text NOT NULL,
    domain text NOT NULL DEFAULT 'default',
    split text NOT NULL DEFAULT 'train',
    subject text,
    state text NOT NULL DEFAULT 'open' CHECK (state IN ('open', 'scored', 'failed', 'expired')),
    reward double precision,
    -- Set when its group closes, if its domain pays for speed.
    speed double precision,
    error text,
    num_calls integer NOT NULL DEFAULT 0,
    -- Null for no budget.
    calls_left integer,
    last_call_id text,
    -- Set while a scored episode waits for others to form a group with.
    gather_key bytea,
    metadata jsonb NOT NULL DEFAULT '{}',
    started_at timestamptz NOT NULL DEFAULT now(),
    active_at timestamptz NOT NULL DEFAULT now(),
    -- For an episode without a group: `active_at` as the sweep last saw it.
    swept_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz
) WITH (fillfactor = 80);
CREATE INDEX _episodes_group ON _episodes (group_id) WHERE group_id IS NOT NULL;
CREATE INDEX _episodes_unscored ON _episodes (swept_at) WHERE state = 'open' AND group_id IS NULL;
CREATE INDEX _episodes_gathering ON _episodes (gather_key, finished_at) WHERE gather_key IS NOT NULL;
CREATE INDEX _episodes_gathering_since ON _episodes (finished_at) WHERE gather_key IS NOT NULL;

-- A call holds only what its base, an earlier call of the same episode, does not: its prompt is the first
-- `base_tokens` of the base's prompt and reply, then `new_ids`; its messages are the first `base_messages` of the
-- base's, then `new_messages`. Nothing is shared between episodes, so deleting one never harms another.
-- Text is `json`, which unlike `jsonb` holds NUL and lone surrogates.
CREATE TABLE _calls (
    created_at timestamptz NOT NULL,
    version integer NOT NULL,
    base_tokens integer NOT NULL,
    base_messages integer NOT NULL,
    prompt_tokens integer NOT NULL,
    num_messages integer NOT NULL,
    seconds real NOT NULL,
    queued_seconds real NOT NULL,
    -- Whether the first message is a Responses request's `instructions`, which the next call does not inherit.
    instructed boolean NOT NULL,
    id text PRIMARY KEY,
    episode_id text NOT NULL REFERENCES _episodes ON DELETE CASCADE,
    parent_id text,
    base_id text,
    fork_reason text,
    fork_detail jsonb,
    protocol text NOT NULL,
    subject text,
    finish_reason text NOT NULL,
    excluded text,
    -- Whether the client was there to get the reply, or has echoed it since.
    delivered boolean NOT NULL,
    -- Digests of the normalised messages and tools.
    history bytea NOT NULL,
    tools_digest bytea NOT NULL,
    -- How many of the prompt's last tokens open the reply: a forced tool call.
    opener_tokens smallint NOT NULL,
    -- Sampled text that a stop string kept from the client.
    overhang text,
    sampling jsonb NOT NULL,
    -- Null where they are the base's.
    tools json,
    new_ids integer[] NOT NULL,
    completion_ids integer[] NOT NULL,
    logprobs real[] NOT NULL,
    new_messages json NOT NULL,
    reply json NOT NULL
);
CREATE INDEX _calls_episode ON _calls (episode_id, history);
CREATE INDEX _calls_parent ON _calls (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX _calls_subject ON _calls (subject) WHERE subject IS NOT NULL;

-- Apart from `_calls`, so that training does not write the tokens again.
CREATE TABLE _advantages (
    call_id text PRIMARY KEY REFERENCES _calls ON DELETE CASCADE,
    advantage double precision NOT NULL
);

CREATE TABLE _rewards (
    call_id text NOT NULL REFERENCES _calls ON DELETE CASCADE,
    name text NOT NULL,
    reward double precision NOT NULL,
    PRIMARY KEY (call_id, name)
);

-- The replies of inferred episodes that no call has continued yet.
CREATE TABLE _tips (
    call_id text PRIMARY KEY REFERENCES _calls ON DELETE CASCADE,
    episode_id text NOT NULL,
    -- A digest of the key, the subject, the tools and the history.
    conversation bytea NOT NULL,
    reply_digest bytea NOT NULL,
    tokens_digest bytea NOT NULL,
    claimed_until timestamptz NOT NULL DEFAULT '-infinity',
    expires_at timestamptz NOT NULL
);
CREATE INDEX _tips_conversation ON _tips (conversation);
CREATE INDEX _tips_episode ON _tips (episode_id);
CREATE INDEX _tips_expiry ON _tips (expires_at);

-- What each gateway and the trainer last said of itself.
CREATE TABLE _processes (
    id text PRIMARY KEY,
    role text NOT NULL,
    host text NOT NULL,
    pid integer NOT NULL,
    report jsonb NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 50);
