-- Gets the old tables to the upgrade alone, and changes nothing until it has.

_give_up_at := clock_timestamp() + _lock_wait;
LOOP
    BEGIN
        -- This lock stops no query. The wait for it is long enough to make autovacuum give way.
        PERFORM set_config('lock_timeout', '3s', true);
        LOCK work, message, finished, dedup, queue, schedule, dispatch IN SHARE UPDATE EXCLUSIVE MODE;
        -- Every query waits behind a request for the next locks, so the request is withdrawn soon.
        PERFORM set_config('lock_timeout', '150ms', true);
        -- Every claim reads `queue`, and no ack or renewal does. So this lock stops only claims, and being a lock it
        -- leaves nothing to undo if the upgrade is killed.
        LOCK queue IN ACCESS EXCLUSIVE MODE;
        _now := coalesce(_now, clock_timestamp());
        WHILE clock_timestamp() < _now + coalesce(_stop_old, '0') AND EXISTS (SELECT FROM work WHERE lease_until > clock_timestamp()) LOOP
            PERFORM pg_sleep(0.2);
            _give_up_at := clock_timestamp() + _lock_wait;
        END LOOP;
        -- Renewals wait behind the next locks, so a lease that runs out from now on may have a live holder.
        _cut_off_at := coalesce(_cut_off_at, clock_timestamp());
        -- A claim that waits for `queue` may already hold `work`. It gives up after 2 s, so this wait must be longer.
        PERFORM set_config('lock_timeout', '2500ms', true) WHERE _stop_old IS NOT NULL;
        EXECUTE (SELECT format('LOCK %s IN ACCESS EXCLUSIVE MODE', string_agg(name, ', ')) FROM unnest(
            '{tasks, work, message, finished, dedup, schedule, dispatch, stored_schedule, limit_override, limit_usage, task_group,
              group_counter, group_follower, metric_log, job_hour, job_total, throughput_point, backlog_point, heartbeat}'::text[]) name
            WHERE to_regclass(name) IS NOT NULL);
        EXIT;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        PERFORM pg_stat_clear_snapshot();
        -- The query's text is left out, because it may hold users' data.
        _statement := (
            SELECT coalesce('backend ' || l.pid, 'a prepared transaction') || coalesce(' (' || nullif(concat_ws(', ',
                       'user ' || a.usename, 'application ' || nullif(a.application_name, ''), a.state,
                       'open for ' || date_trunc('second', clock_timestamp() - a.xact_start)), '') || ')', '')
            FROM pg_locks l JOIN pg_class c ON c.oid = l.relation AND c.relnamespace = _namespace
            LEFT JOIN pg_stat_activity a ON a.pid = l.pid
            WHERE l.granted AND l.pid IS DISTINCT FROM pg_backend_pid()
              AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
              -- Another role's start time is hidden, so short transactions are ruled out this way.
              AND l.virtualtransaction = ANY (_blockers)
            ORDER BY a.xact_start LIMIT 1);
        IF clock_timestamp() >= _give_up_at AND _blockers IS NOT NULL THEN
            RAISE object_in_use USING MESSAGE = format('pgwake: the tables are in use by %s', coalesce(_statement, 'another transaction'));
        END IF;
    END;
    _blockers := ARRAY(SELECT virtualtransaction FROM pg_locks);
    PERFORM pg_sleep(0.3 + random() * 0.4);
END LOOP;
PERFORM set_config('lock_timeout', '2s', true);
-- New objects get the owner of the old ones, also when a superuser runs the upgrade.
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class
WHERE oid = 'work'::regclass AND pg_get_userbyid(relowner) <> current_user;
