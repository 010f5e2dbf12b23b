-- `jsonb` and `text` hold neither NUL nor lone surrogates, so each reads as U+FFFD. Valid pairs are never stored as
-- escapes. Escaped backslashes are first put out of the way, so that the six characters \u0000 stay as they are.
CREATE FUNCTION _readable(stored json) RETURNS jsonb LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN regexp_replace(replace(stored::text, '\\', '\u005c'), '\\u(0000|d[89a-f][0-9a-f]{2})', '\\ufffd', 'g')::jsonb;

-- A call and its bases, nearest first, each with how many of its own tokens and messages the call's prompt takes.
CREATE FUNCTION _lineage(call_id text)
RETURNS TABLE (depth integer, id text, tokens integer, messages integer)
LANGUAGE sql STABLE ROWS 20 SET search_path FROM CURRENT AS $$
    WITH RECURSIVE line AS (
        SELECT 0 AS depth, c.id, c.base_id, c.base_tokens, c.base_messages,
               c.prompt_tokens AS token_end, c.num_messages AS message_end
        FROM _calls c WHERE c.id = call_id
        UNION ALL
        SELECT line.depth + 1, c.id, c.base_id, c.base_tokens, c.base_messages,
               least(line.token_end, line.base_tokens), least(line.message_end, line.base_messages)
        FROM line, LATERAL (SELECT * FROM _calls c WHERE c.id = line.base_id LIMIT 1) c
    )
    SELECT depth, id, greatest(token_end - base_tokens, 0), greatest(message_end - base_messages, 0) FROM line
$$;

CREATE FUNCTION prompt_ids(call_id text) RETURNS integer[]
LANGUAGE sql STABLE SET search_path FROM CURRENT AS $$
    SELECT array_agg(token ORDER BY line.depth DESC, place)
    FROM _lineage(call_id) line,
         LATERAL (SELECT (c.new_ids || c.completion_ids)[1:line.tokens] AS ids FROM _calls c WHERE c.id = line.id LIMIT 1) c,
         unnest(c.ids) WITH ORDINALITY AS own(token, place)
$$;
COMMENT ON FUNCTION prompt_ids IS 'The whole prompt of a call, exactly as the engine got it.';

CREATE FUNCTION messages(call_id text) RETURNS jsonb
LANGUAGE sql STABLE SET search_path FROM CURRENT AS $$
    SELECT jsonb_agg(message ORDER BY line.depth DESC, place)
    FROM _lineage(call_id) line,
         LATERAL (SELECT _readable(c.new_messages) AS messages FROM _calls c WHERE c.id = line.id LIMIT 1) c,
         jsonb_array_elements(c.messages) WITH ORDINALITY AS own(message, place)
    WHERE place <= line.messages
$$;
COMMENT ON FUNCTION messages IS 'The messages of a call''s request, without its reply, in chat format.';

CREATE FUNCTION _message_text(message jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN (message ->> 'role') || ': ' || concat_ws(
    E'\n',
    '(reasoning) ' || (message ->> 'reasoning_content'),
    nullif(message ->> 'content', ''),
    (SELECT string_agg(format('-> %s(%s)', call #>> '{function,name}', call #>> '{function,arguments}'), E'\n')
     FROM jsonb_array_elements(message -> 'tool_calls') call)
);

CREATE FUNCTION transcript(episode_id text) RETURNS text
LANGUAGE sql STABLE SET search_path FROM CURRENT AS $$
    SELECT string_agg(concat_ws(
        E'\n',
        CASE WHEN c.fork_reason IS NOT NULL THEN
            format('=== new branch (%s), which keeps %s messages of %s', c.fork_reason, c.base_messages, coalesce(c.base_id, 'earlier calls'))
        WHEN c.parent_id <> c.previous THEN format('=== back on the branch of %s', c.parent_id) END,
        (SELECT string_agg(_message_text(message), E'\n' ORDER BY place)
         FROM jsonb_array_elements(_readable(c.new_messages)) WITH ORDINALITY AS own(message, place)
         -- After a parent, the first new message only echoes its reply.
         WHERE place > 1 OR c.parent_id IS NULL),
        format('--- %s, version %s%s', c.id, c.version, CASE WHEN NOT c.delivered THEN ', undelivered' END),
        _message_text(_readable(c.reply))
    ), E'\n' ORDER BY c.created_at, c.id)
    FROM (
        SELECT *, lag(id) OVER (ORDER BY created_at, id) AS previous FROM _calls WHERE _calls.episode_id = transcript.episode_id
    ) c
$$;
COMMENT ON FUNCTION transcript IS 'Every branch of an episode as readable text.';
