-- So that no page of the dashboard reads more as the pool grows. No call changes an indexed column of its episode.
-- Tasks and domains are hashed because an index entry cannot hold a long text.
CREATE INDEX _episodes_started ON _episodes (started_at, id);
CREATE INDEX _episodes_reward ON _episodes (reward, id) WHERE state = 'scored';
CREATE INDEX _episodes_task ON _episodes (hashtext(task));
CREATE INDEX _episodes_domain ON _episodes (hashtext(domain), started_at);
CREATE INDEX _episodes_unrewarded ON _episodes (state, started_at) WHERE state <> 'scored';
CREATE INDEX _episodes_evaluated ON _episodes (started_at) WHERE split = 'eval';
CREATE INDEX _groups_counted ON _groups (counted_step) WHERE counted_step IS NOT NULL;
CREATE INDEX _groups_closed ON _groups (finished_at) WHERE split = 'train' AND finished_at IS NOT NULL;
CREATE INDEX _groups_evaluated ON _groups (version) WHERE split = 'eval';
CREATE INDEX _calls_forked ON _calls (episode_id) WHERE fork_reason IS NOT NULL;
