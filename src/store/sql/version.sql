-- The stored format, and the oldest format whose library can still work with it.
CREATE OR REPLACE FUNCTION schema_version(OUT version integer, OUT oldest_client integer)
LANGUAGE sql STABLE AS 'SELECT {version}, 1';
