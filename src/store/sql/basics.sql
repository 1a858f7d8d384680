-- Small functions that the other files share.
--
-- A function that clients call declares its own settings, and the functions that it calls inherit them:
--   search_path       makes it independent of the caller's.
--   the index plans   keep plans on the indexes whatever the statistics say, because a queue can go from
--                     empty to millions of rows between two ANALYZEs. migrate.rs lists those settings.
--   lock_timeout      is as in limit_lock_waits, if the function never runs in a caller's transaction.
--
-- Where a call's result is assigned to _ignored, that is because an assignment is cheaper than PERFORM.

CREATE OR REPLACE FUNCTION seconds(_seconds float8) RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN make_interval(secs => _seconds);

-- The advisory lock for one _purpose and _name in this schema.
CREATE OR REPLACE FUNCTION lock_id(_purpose text, _name text) RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtextextended(_name, hashtextextended(_purpose || current_schema()::text, 0));

-- For the library's own transactions, which must not hold a shared connection behind a long lock.
CREATE OR REPLACE FUNCTION limit_lock_waits() RETURNS text
LANGUAGE sql
RETURN set_config('lock_timeout', '2s', true);

-- A SQL_ASCII database stores any bytes as text, but cannot send them to a client that expects UTF-8.
CREATE OR REPLACE FUNCTION is_readable(_text text) RETURNS boolean
LANGUAGE sql STABLE
RETURN getdatabaseencoding() <> 'SQL_ASCII' OR _text ~ (
    E'^(?:[\\x01-\\x7f]|[\\xc2-\\xdf][\\x80-\\xbf]'
    || E'|(?:\\xe0[\\xa0-\\xbf]|[\\xe1-\\xec\\xee\\xef][\\x80-\\xbf]|\\xed[\\x80-\\x9f])[\\x80-\\xbf]'
    || E'|(?:\\xf0[\\x90-\\xbf]|[\\xf1-\\xf3][\\x80-\\xbf]|\\xf4[\\x80-\\x8f])[\\x80-\\xbf]{2})*$');

-- Stored text as it can be sent to a client: with octal escapes if it is not UTF-8.
CREATE OR REPLACE FUNCTION readable(_text text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN is_readable(_text) THEN _text ELSE encode(convert_to(_text, 'SQL_ASCII'), 'escape') END;
