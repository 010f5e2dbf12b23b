-- Null for imported calls, and for those that release 0.1.0 stored.
ALTER TABLE _calls ADD COLUMN model text;

ALTER TABLE _episodes
    -- The first two names that its calls asked for, apart from those of pinned versions and upstreams.
    ADD COLUMN first_model text,
    ADD COLUMN second_model text,
    -- How many calls it had stored when it first asked for `policy`. Null if it has not, or if gateway.trained_models
    -- says which names are trained on.
    ADD COLUMN calls_before_policy integer;
-- `second_model` changes at most once, so all the other updates of an episode still stay in their page.
CREATE INDEX _episodes_two_models ON _episodes (started_at) WHERE second_model IS NOT NULL;

-- A function, because unlike its caller's statement it sees the calls that were committed while that statement waited
-- for the episode's row.
CREATE FUNCTION _exclude_other_models(episode text) RETURNS void
LANGUAGE sql VOLATILE SET search_path FROM CURRENT AS $$
    UPDATE _calls SET excluded = 'other_model'
    WHERE episode_id = episode AND model <> 'policy'
      AND coalesce(excluded, '') NOT IN ('pinned', 'upstream', 'engine_error')
$$;

-- The calls that failed through no doing of the agent's.
CREATE TABLE _faults (
    episode_id text NOT NULL REFERENCES _episodes ON DELETE CASCADE,
    -- Null if the request was refused before it was read.
    model text,
    error text NOT NULL,
    created_at timestamptz NOT NULL
);
CREATE INDEX _faults_episode ON _faults (episode_id);

CREATE OR REPLACE VIEW calls AS
SELECT c.id, c.episode_id, c.parent_id, c.fork_reason, c.protocol, c.version, c.prompt_tokens, c.completion_ids,
       c.logprobs, c.sampling, _readable(c.reply) AS reply, c.finish_reason, a.advantage,
       CASE WHEN c.delivered THEN c.excluded ELSE coalesce(c.excluded, 'undelivered') END AS excluded,
       c.created_at, c.fork_detail, c.seconds, c.model
FROM _calls c LEFT JOIN _advantages a ON a.call_id = c.id;
COMMENT ON COLUMN calls.model IS 'The name that the client asked for. Null if it was imported, or stored by release 0.1.0.';
