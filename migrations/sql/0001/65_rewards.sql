CREATE VIEW rewards AS
SELECT id AS episode_id, NULL::text AS call_id, 'outcome'::text AS name, reward FROM _episodes WHERE state = 'scored'
UNION ALL
SELECT id, NULL, 'speed', speed FROM _episodes WHERE speed IS NOT NULL
UNION ALL
SELECT c.episode_id, r.call_id, r.name, r.reward FROM _rewards r JOIN _calls c ON c.id = r.call_id;
COMMENT ON VIEW rewards IS 'Each part of each reward, before its weight.';
COMMENT ON COLUMN rewards.episode_id IS 'The episode.';
COMMENT ON COLUMN rewards.call_id IS 'For a process reward, its call. Null for the outcome and for speed.';
COMMENT ON COLUMN rewards.name IS 'outcome, speed, a check''s name, or the name that a process reward was posted under.';
COMMENT ON COLUMN rewards.reward IS 'Its value.';
