-- Null unless the reply went on through a swap of full weights.
ALTER TABLE _calls ADD COLUMN version_spans jsonb;

CREATE OR REPLACE VIEW calls AS
SELECT c.id, c.episode_id, c.parent_id, c.fork_reason, c.protocol, c.version, c.prompt_tokens, c.completion_ids,
       c.logprobs, c.sampling, _readable(c.reply) AS reply, c.finish_reason, a.advantage,
       CASE WHEN c.delivered THEN c.excluded ELSE coalesce(c.excluded, 'undelivered') END AS excluded,
       c.created_at, c.fork_detail, c.seconds, c.model, c.version_spans
FROM _calls c LEFT JOIN _advantages a ON a.call_id = c.id;
COMMENT ON COLUMN calls.version IS 'The version that sampled the reply; the oldest, if several did.';
COMMENT ON COLUMN calls.version_spans IS
    'Null unless several versions sampled the reply: a list of {version, start, end}, in tokens from 0, without end.';
