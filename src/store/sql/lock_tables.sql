-- The start of an upgrade: locks every table, without stalling the queues behind an open transaction.

-- New objects get the owner of the old ones, also when a superuser runs the upgrade.
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class
WHERE oid = 'work'::regclass AND pg_get_userbyid(relowner) <> current_user;

_give_up_at := clock_timestamp() + make_interval(secs => {lock_wait});
LOOP
    BEGIN
        -- This lock stops no query. The wait for it is long enough to make autovacuum give way.
        PERFORM set_config('lock_timeout', '3s', true);
        LOCK work, message, finished, dedup, queue, schedule, dispatch IN SHARE UPDATE EXCLUSIVE MODE;
        -- Every query waits behind a request for this lock, so the request is withdrawn soon.
        PERFORM set_config('lock_timeout', '150ms', true);
        LOCK tasks, work, message, finished, dedup, queue, schedule, dispatch IN ACCESS EXCLUSIVE MODE;
        EXIT;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        IF clock_timestamp() >= _give_up_at AND _blockers IS NOT NULL THEN
            PERFORM pg_stat_clear_snapshot();
            -- The query's text is left out, because it may hold users' data.
            RAISE object_in_use USING MESSAGE = format(
                'pgwake: the upgrade gave up, because the tables are in use by %s; '
                'try again once that transaction has ended',
                coalesce((SELECT coalesce('backend ' || l.pid, 'a prepared transaction')
                                 || coalesce(' (' || nullif(concat_ws(', ',
                                        'user ' || a.usename, 'application ' || nullif(a.application_name, ''), a.state,
                                        'open for ' || date_trunc('second', clock_timestamp() - a.xact_start)), '') || ')', '')
                          FROM pg_locks l
                          JOIN pg_class c ON c.oid = l.relation AND c.relnamespace = quote_ident(_schema)::regnamespace
                          LEFT JOIN pg_stat_activity a ON a.pid = l.pid
                          WHERE l.granted AND l.pid IS DISTINCT FROM pg_backend_pid()
                            AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
                            -- Another role's start time is hidden, so short transactions are ruled out this way.
                            AND l.virtualtransaction = ANY (_blockers)
                          ORDER BY a.xact_start LIMIT 1), 'another transaction'));
        END IF;
    END;
    _blockers := ARRAY(SELECT virtualtransaction FROM pg_locks);
    PERFORM pg_sleep(0.3 + random() * 0.4);
END LOOP;
PERFORM set_config('lock_timeout', '2s', true);
