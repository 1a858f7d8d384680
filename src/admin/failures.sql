-- Grouping dead tasks by their errors.

-- The first line of an error with each number and id replaced by #, so that errors of one cause are equal. The line is
-- cut to its length afterwards, or ids of different lengths would cut it at different words.
CREATE FUNCTION error_pattern(_error text) RETURNS text IMMUTABLE
RETURN left(regexp_replace(regexp_replace(regexp_replace(
    left(split_part(ltrim(coalesce(_error, ''), E' \r\n'), E'\n', 1), 400) COLLATE "C",
    -- A nanoid is 21 characters in both cases, unless they read as words. It may have no digit, and hyphens anywhere.
    '(?<![A-Za-z0-9])(?=[\w-]{21}(?![\w-]))(?=[\w-]*[A-Z])(?=[\w-]*[a-z])(?![A-Z]{0,5}[a-z]{3,}(?:(?:[A-Z]|[_-][A-Z]?)[a-z]{2,}|[A-Z][fnost](?=[A-Z]))*(?![\w-]))[\w-]{21}', '#', 'g'),
    -- After a prefix such as cus_, an id needs no digit: mixed case or hexadecimal letters give it away.
    '_(?:[A-Za-z]*[0-9]|[a-z]+[A-Z]|[A-Z]+[a-z][A-Za-z]{7}|[A-Z]{5,}[a-z]|[a-f]{6}\M)[\w-]*', '_#', 'g'),
    -- A word that has a digit, with whatever hyphens and underscores join to its end.
    '[A-Za-z0-9]*[0-9][\w-]*'
    -- The same where the digit comes in a later part, and the first is no lower-case prefix.
    || '|[a-z]*[A-Z][\w-]*[0-9][\w-]*'
    -- Hexadecimal letters, and letters whose case changes too often for words.
    || '|[a-f]{8}[\w-]*|[A-F]{8}[\w-]*|[\w-]*[a-z][A-Z][A-Za-z]?[A-Z][\w-]*[a-z][A-Z][A-Za-z]?[A-Z][\w-]*'
    -- An email address.
    || '|[\w.+-]+@[\w-]+(?:\.[\w-]+)+',
    '#', 'g'), 200);

-- Public: dead tasks, grouped by queue and error.
CREATE OR REPLACE VIEW failures AS
SELECT queue, error_pattern(last_error) AS pattern, count(*) AS tasks,
       min(finished_at) AS first_at, max(finished_at) AS last_at, max(id) AS example_id
FROM finished WHERE state = 'dead' GROUP BY 1, 2;

-- Groups the given dead tasks by queue and error. The example is the one that died last.
CREATE FUNCTION group_failures(_ids bigint[])
RETURNS TABLE (queue text, pattern text, tasks bigint, first_at timestamptz, last_at timestamptz,
               jobs text[], example_id bigint, example_error text)
LANGUAGE sql STABLE {bounded_entry} AS $$
    SELECT *, (SELECT readable(left(last_error, 1000)) FROM finished WHERE id = example_id)
    FROM (SELECT readable(queue), readable(pattern), count(*), min(finished_at), max(finished_at),
                 (array_remove(array_agg(DISTINCT readable(job)), NULL))[:10],
                 (array_agg(id ORDER BY finished_at DESC, id DESC))[1] AS example_id
          FROM unnest(_ids) wanted, LATERAL (SELECT *, error_pattern(last_error) AS pattern FROM finished WHERE id = wanted OFFSET 0) f
          WHERE state = 'dead' GROUP BY queue, pattern) grouped
$$;
