-- Small functions that every other file uses.
--
-- A function that clients call has one of two placeholders in its header, which schema/script.rs fills in with
-- settings. The functions that it calls inherit them.
--
-- Where a call's result is assigned to _ignored, that is because an assignment is cheaper than PERFORM.

-- Public: the stored format. Releases 0.1 and 0.2 refuse a schema by `oldest_client`, and would otherwise try to use it.
CREATE OR REPLACE FUNCTION schema_version(OUT version integer, OUT oldest_client integer)
LANGUAGE sql STABLE AS 'SELECT {version}, {version}';

-- Every rule reads the time from these two, so a test can move it by replacing them.
CREATE FUNCTION clock() RETURNS timestamptz
RETURN clock_timestamp();

CREATE FUNCTION statement_clock() RETURNS timestamptz STABLE
RETURN statement_timestamp();

CREATE FUNCTION seconds(_seconds float8) RETURNS interval IMMUTABLE
RETURN make_interval(secs => _seconds);

-- When upkeep comes back for a row that is due at _at. One that is already due was locked, and nothing will tell of its release.
CREATE FUNCTION revisit_at(_at timestamptz, _now timestamptz) RETURNS timestamptz STABLE
RETURN CASE WHEN _at <= _now THEN _now + interval '1 second' ELSE _at END;

-- The advisory lock for one _purpose and _name in this schema.
CREATE FUNCTION lock_id(_purpose text, _name text) RETURNS bigint STABLE
RETURN hashtextextended(_name, hashtextextended(_purpose || current_schema()::text, 0));

-- Marks a transaction as the library's own, which commits straight after its one statement. It must not tie up a
-- shared connection behind a long lock, not even in the triggers of its commit. It waits for its flush even if a reload of
-- the server's settings has turned that off since the connection was opened.
CREATE FUNCTION begin_own_transaction() RETURNS text
RETURN set_config('lock_timeout', '2s', true) || set_config('pgwake.own_transaction', 'on', true)
    || CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) ELSE '' END;

CREATE FUNCTION is_own_transaction() RETURNS boolean STABLE
RETURN current_setting('pgwake.own_transaction', true) IS NOT DISTINCT FROM 'on';

-- Raises an error, unless _problem is NULL. The default _code is that of bad input.
CREATE FUNCTION refuse(_problem text, _code text DEFAULT '22023') RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    RAISE USING ERRCODE = _code, MESSAGE = 'pgwake: ' || _problem;
END $$;

-- A statement that finds nothing to do writes nothing, so without this it would take a demoted server for an idle one.
CREATE FUNCTION refuse_read_only() RETURNS void
RETURN refuse(CASE WHEN current_setting('transaction_read_only') = 'on' THEN 'the server is read-only' END, '25006');

-- A SQL_ASCII database stores any bytes as text, but cannot send them to a client that expects UTF-8.
CREATE FUNCTION is_readable(_text text) RETURNS boolean STABLE
RETURN getdatabaseencoding() <> 'SQL_ASCII' OR _text ~ (
    E'^(?:[\\x01-\\x7f]|[\\xc2-\\xdf][\\x80-\\xbf]'
    || E'|(?:\\xe0[\\xa0-\\xbf]|[\\xe1-\\xec\\xee\\xef][\\x80-\\xbf]|\\xed[\\x80-\\x9f])[\\x80-\\xbf]'
    || E'|(?:\\xf0[\\x90-\\xbf]|[\\xf1-\\xf3][\\x80-\\xbf]|\\xf4[\\x80-\\x8f])[\\x80-\\xbf]{2})*$');

-- Stored text as it can be sent to a client: with octal escapes if it is not UTF-8.
CREATE FUNCTION readable(_text text) RETURNS text STABLE
RETURN CASE WHEN is_readable(_text) THEN _text ELSE encode(convert_to(_text, 'SQL_ASCII'), 'escape') END;

-- UTF-8 bytes as text, with octal escapes if the database's encoding lacks one of their characters.
CREATE FUNCTION storable(_utf8 bytea) RETURNS text
LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN convert_from(_utf8, 'UTF8');
EXCEPTION WHEN untranslatable_character THEN
    RETURN encode(_utf8, 'escape');
END $$;
