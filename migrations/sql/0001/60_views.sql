CREATE VIEW groups AS
SELECT id, position, task, domain, split, state, step, drop_reason, version, metadata, created_at, finished_at
FROM _groups;
COMMENT ON VIEW groups IS 'Episodes of one task, compared with each other: the unit of the queue.';
COMMENT ON COLUMN groups.id IS 'The group''s id.';
COMMENT ON COLUMN groups.position IS 'Its place in the queue. Null for evaluation, and for a gathered group that has not entered.';
COMMENT ON COLUMN groups.task IS 'The task; for episodes gathered by domain, the first one''s.';
COMMENT ON COLUMN groups.domain IS 'The kind of task.';
COMMENT ON COLUMN groups.split IS 'train or eval.';
COMMENT ON COLUMN groups.state IS 'open, finished, claimed, trained or dropped. An evaluation group ends as finished.';
COMMENT ON COLUMN groups.step IS 'The step that trained it.';
COMMENT ON COLUMN groups.drop_reason IS 'Why it was dropped.';
COMMENT ON COLUMN groups.version IS 'The version that an evaluation group is pinned to.';
COMMENT ON COLUMN groups.metadata IS 'What its opener attached.';
COMMENT ON COLUMN groups.created_at IS 'When it was admitted or gathered.';
COMMENT ON COLUMN groups.finished_at IS 'When its last episode closed.';

CREATE VIEW episodes AS
SELECT id, group_id, task, domain, split, subject, state, CASE WHEN state = 'scored' THEN reward END AS reward, error,
       num_calls, metadata, started_at, finished_at
FROM _episodes;
COMMENT ON VIEW episodes IS 'One attempt at a task: a forest of calls with one outcome.';
COMMENT ON COLUMN episodes.id IS 'The episode''s id.';
COMMENT ON COLUMN episodes.group_id IS 'Its group. Null until an episode that came without one is gathered.';
COMMENT ON COLUMN episodes.task IS 'The task; if none was given, a hash of the first prompt.';
COMMENT ON COLUMN episodes.domain IS 'The kind of task.';
COMMENT ON COLUMN episodes.split IS 'train or eval.';
COMMENT ON COLUMN episodes.subject IS 'The first user, safety_identifier or metadata.user_id that its requests named.';
COMMENT ON COLUMN episodes.state IS 'open, scored, failed or expired.';
COMMENT ON COLUMN episodes.reward IS 'The outcome, once it is scored.';
COMMENT ON COLUMN episodes.error IS 'Why it failed or expired.';
COMMENT ON COLUMN episodes.num_calls IS 'How many calls are stored for it.';
COMMENT ON COLUMN episodes.metadata IS 'Its group''s metadata, with what its scorer added.';
COMMENT ON COLUMN episodes.started_at IS 'When it was opened.';
COMMENT ON COLUMN episodes.finished_at IS 'When it was scored, failed or expired.';

CREATE VIEW calls AS
SELECT c.id, c.episode_id, c.parent_id, c.fork_reason, c.protocol, c.version, c.prompt_tokens, c.completion_ids,
       c.logprobs, c.sampling, _readable(c.reply) AS reply, c.finish_reason, a.advantage,
       CASE WHEN c.delivered THEN c.excluded ELSE coalesce(c.excluded, 'undelivered') END AS excluded,
       c.created_at, c.fork_detail, c.seconds
FROM _calls c LEFT JOIN _advantages a ON a.call_id = c.id;
COMMENT ON VIEW calls IS 'One prompt and one sampled reply.';
COMMENT ON COLUMN calls.id IS 'The call''s id, which is the id of the reply that the client got.';
COMMENT ON COLUMN calls.episode_id IS 'Its episode.';
COMMENT ON COLUMN calls.parent_id IS 'The call whose prompt and reply this prompt extends token for token.';
COMMENT ON COLUMN calls.fork_reason IS 'Why it starts a new branch of its episode. Null if it does not.';
COMMENT ON COLUMN calls.protocol IS 'chat, responses, messages or imported.';
COMMENT ON COLUMN calls.version IS 'The version that sampled the reply.';
COMMENT ON COLUMN calls.prompt_tokens IS 'The length of prompt_ids(id).';
COMMENT ON COLUMN calls.completion_ids IS 'The sampled tokens.';
COMMENT ON COLUMN calls.logprobs IS 'Each sampled token''s logprob under the distribution that it was drawn from.';
COMMENT ON COLUMN calls.sampling IS 'The sampling values that the engine got; under "asked", those of the client that were overridden.';
COMMENT ON COLUMN calls.reply IS 'The reply as an assistant message in chat format.';
COMMENT ON COLUMN calls.finish_reason IS 'stop, tool_calls, length, or abort if the client left or the engine failed.';
COMMENT ON COLUMN calls.advantage IS 'Its reward-to-go less the group''s baseline, once its group is trained.';
COMMENT ON COLUMN calls.excluded IS 'Why it is not trained on. Null if nothing about the call prevents it.';
COMMENT ON COLUMN calls.created_at IS 'When the request arrived.';
COMMENT ON COLUMN calls.fork_detail IS 'For a new branch: the first difference from the nearest earlier call.';
COMMENT ON COLUMN calls.seconds IS 'How long the client waited for it.';

CREATE VIEW steps AS SELECT step, version, metrics, config, created_at FROM _steps;
COMMENT ON VIEW steps IS 'One optimizer update.';
COMMENT ON COLUMN steps.step IS 'Its number, from 1.';
COMMENT ON COLUMN steps.version IS 'The version that it made.';
COMMENT ON COLUMN steps.metrics IS 'Its figures by name.';
COMMENT ON COLUMN steps.config IS 'The settings that it ran with.';
COMMENT ON COLUMN steps.created_at IS 'When it was committed.';

CREATE VIEW versions AS SELECT version, state, path, created_at, problem FROM _versions;
COMMENT ON VIEW versions IS 'A set of weights.';
COMMENT ON COLUMN versions.version IS 'Its number; 0 is the base model.';
COMMENT ON COLUMN versions.state IS 'Where it stands between the trainer and the engines.';
COMMENT ON COLUMN versions.path IS 'Its folder. Null for the base model, and once the folder is pruned.';
COMMENT ON COLUMN versions.created_at IS 'When it was committed.';
COMMENT ON COLUMN versions.problem IS 'Why it is not being served.';
