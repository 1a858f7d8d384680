-- The start of an upgrade: refuses one that would break something of the user's, before it has stopped any claim.

_old_relations := ARRAY(SELECT oid FROM pg_class WHERE relnamespace = _namespace AND relname = ANY ('{
    work, message, finished, dedup, queue, schedule, dispatch, commit_notification, stored_schedule, metric_log, job_hour, job_total,
    throughput_point, backlog_point, metric_step, heartbeat, limit_override, limit_usage, tenant_cursor, task_group, group_counter,
    group_change, group_follower, group_graph, hunt, failed_attempt, new_task, scan_range, claim_state, locked_tasks, found_key, taken_key,
    claim_result, settlement, tick_rule, part_count, task_filter, rate_slice, queue_rules, allowance, tenant_turn, poll_hint}'));

-- The old tables are dropped, and a trigger, an index or a constraint of the user's would go with them unnoticed.
-- drop_old.sql finds whatever depends on an old function, and the views and functions that lie in this schema.
SELECT string_agg(DISTINCT pg_describe_object(classid, objid, 0), ', ') INTO _dependents
FROM pg_depend, pg_identify_object_as_address(classid, objid, 0) o, LATERAL (SELECT object_names[cardinality(object_names)]) last (name)
WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY (_old_relations) AND deptype <> 'i'
  AND o.type NOT IN ('default value', 'publication relation') AND NOT (o.type IN ('rule', 'function') AND object_names[1] = _schema)
  AND NOT (object_names[1] = _schema AND name ~ '_(pkey|not_null)$') AND name <> ALL ('{
    apply_group_changes, backlog_point_expiry, dedup_expiry, doorbell, finished_dead, finished_expiry, finished_group, finished_order,
    finished_state_check, group_change_own, group_follower_edge, group_follower_order, group_unfinished, group_upkeep, job_hour_age,
    limit_override_hold, limit_usage_expiry, message_due, message_expiry, message_group, message_order, message_retry, notify_last,
    notify_on_commit, stored_schedule_due, stored_schedule_handled, stored_schedule_missed_check, stored_schedule_name_fkey,
    throughput_point_expiry, work_due, work_due_v1, work_due_v2, work_expiry, work_group, work_key, work_renewed, work_row_type,
    work_tenant}');
IF _dependents IS NOT NULL THEN
    RAISE dependent_objects_still_exist USING MESSAGE = _drop_first || _dependents;
END IF;

IF _stop_old IS NULL THEN
    -- A worker holds a connection, so with no other session in the database its heartbeat and leases are a dead one's. A
    -- session that has only checked the server or the format may be this process's own, and does not count. Behind a
    -- pooler a worker may be sharing this very session, and only a name that came at the start-up rules a pooler out.
    PERFORM pg_stat_clear_snapshot();
    IF (SELECT source <> 'client' FROM pg_settings WHERE name = 'application_name') OR EXISTS (
        SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
          AND (state = 'disabled' OR query !~ '^$|^SELECT (pg_catalog\.current_setting|(ssl|path|version) FROM)'))
    THEN
        _names := ARRAY(
            SELECT format('backend %s of %s', pid, concat_ws(' at ', coalesce(nullif(application_name, ''), usename), host(client_addr)))
            FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
              -- Another role's queries may be hidden, and an idle worker of format 1 has only its listener to show.
              AND CASE WHEN (state <> 'disabled') IS NOT TRUE
                       THEN application_name LIKE '% listener' AND has_table_privilege(usesysid, 'work', 'UPDATE')
                       ELSE substring(query FROM '^(?:SELECT|LISTEN) .*') ~ (
                           '"' || regexp_replace(replace(_schema, '"', '""'), '\W', '\\\&', 'g')
                           || '"(\.(claim|claim_v2|survey|maintain|settle|renew|enqueue_all|enqueue_plain|enqueue_tasks)\(|;|$)') END);
        IF _version = 2 THEN
            _names := ARRAY(SELECT 'worker ' || name FROM workers WHERE alive
                            UNION SELECT 'worker ' || worker FROM work
                            WHERE lease_until > clock_timestamp() AND worker IS NOT NULL) || _names;
        END IF;
        _users := coalesce(nullif(array_to_string(_names[:10], ', '), ''),
                           (SELECT 'the holder of task ' || min(id) FROM work WHERE lease_until > clock_timestamp()));
    END IF;
    IF _users IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format(
            'pgwake: the schema has format %s, and processes of an older release are using it: %s; '
            'stop them, or run `pgwake migrate --stop-old`', _version, _users);
    END IF;
END IF;
