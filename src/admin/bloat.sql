-- Says why vacuum is not removing the dead rows of this schema's tables, or NULL if they are few or nothing is known to keep
-- them. Every claim steps over those rows.
CREATE FUNCTION bloat_warning() RETURNS text
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _table record;
    _cause text;
BEGIN
    -- Autovacuum starts at 10,000 dead rows and a hundredth of the table, so fewer than that prove nothing.
    SELECT oid::regclass::text AS name, dead, pg_stat_get_last_autovacuum_time(oid) AS vacuumed_at,
           (SELECT NOT option_value::boolean FROM pg_options_to_table(reloptions) WHERE option_name = 'autovacuum_enabled') AS is_off
    INTO _table FROM pg_class, pg_stat_get_dead_tuples(oid) dead
    WHERE oid IN ('work'::regclass, 'turn'::regclass, 'key_lease'::regclass, 'dedup'::regclass, 'metric_log'::regclass)
      AND dead > 10000 + pg_stat_get_live_tuples(oid) / 50
    ORDER BY dead DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    SELECT cause INTO _cause FROM (
        SELECT greatest(age(backend_xmin), age(backend_xid)) AS age,
               format('backend %s (user %s, application "%s", %s) holds an old snapshot; '
                      'end its transaction, or run SELECT pg_terminate_backend(%1$s)',
                      pid, usename, application_name,
                      coalesce(state || ', begun ' || date_trunc('second', statement_clock() - xact_start) || ' ago',
                               'state not visible to this role')) AS cause
        FROM pg_stat_activity
        WHERE (datname = current_database() OR datname IS NULL OR backend_xid IS NOT NULL)
          AND usename IS NOT NULL AND pid <> pg_backend_pid()
          AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
          -- Only some roles may see when another's transaction began, and a standby's feedback has no transaction.
          AND coalesce(xact_start < statement_clock() - interval '30 seconds', greatest(age(backend_xmin), age(backend_xid)) > 10000)
        UNION ALL
        SELECT age(xmin), format('replication slot %I holds an old snapshot; let its standby catch up, or drop the slot', slot_name)
        FROM pg_replication_slots WHERE age(xmin) > 10000
        UNION ALL
        SELECT age(transaction), format('prepared transaction %L is still open; commit it or roll it back', gid)
        FROM pg_prepared_xacts WHERE prepared < statement_clock() - interval '30 seconds') holders
    ORDER BY age DESC LIMIT 1;

    _cause := coalesce(_cause, CASE
        WHEN NOT current_setting('autovacuum')::boolean THEN 'autovacuum is off; turn it on'
        WHEN _table.is_off THEN 'autovacuum is off for that table; reset its autovacuum_enabled'
        WHEN _table.dead > 500000 AND _table.vacuumed_at < statement_clock() - interval '15 minutes'
            THEN 'autovacuum has not finished there for 15 minutes; see pg_stat_progress_vacuum for what its workers are doing' END);
    RETURN format('table %s has %s dead rows, which slow claims down: ', _table.name, _table.dead) || readable(_cause);
END $$;
