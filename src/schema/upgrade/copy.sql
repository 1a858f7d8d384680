-- Copies the data of formats 1 and 2 into the current tables.

_now := clock();
PERFORM set_config('work_mem', '64MB', true);

CREATE FUNCTION old_function_options(_keep interval, _dedup_key text, _headers text[], _after_group bigint) RETURNS jsonb STABLE
RETURN CASE WHEN num_nonnulls(_keep, _dedup_key, _headers, _after_group) > 0 THEN jsonb_strip_nulls(jsonb_build_object(
    'keep', date_part('epoch', _keep), 'dedup_key', _dedup_key, 'headers', jsonb_object(_headers), 'after_group', _after_group)) END;

CREATE FUNCTION old_function_trail(_count bigint, _note text, _successor bigint) RETURNS jsonb STABLE
RETURN CASE WHEN num_nonnulls(_count, _successor) > 0
            THEN jsonb_strip_nulls(jsonb_build_object('progress_count', _count, 'progress_note', _note, 'successor', _successor)) END;

-- A lease that is still live is cut off, because its holder can no longer settle it. It stays until it ends, since the
-- handler may still be running, but its attempt does not count. No claim of this format has recorded a running task,
-- so it goes where admin/running.sql finds renewed ones.
INSERT INTO work (id, lane, scan_at, due_at, created_at, attempt, max_attempts, priority, is_timer, needs_finish, notifies, queue,
                  token, lease_until, started_at, worker, job, payload, key, order_at, order_id, tenant, start_by, group_id, slot,
                  options, trail)
SELECT id, lane_of(queue, key IS NOT NULL) | CASE WHEN tenant IS NULL THEN 0 ELSE tenant_bit() END
               | CASE WHEN n > 1 AND order_at = in_line() THEN parked_bit() ELSE 0 END,
       CASE WHEN lease_until > _now AND key IS NULL AND tenant IS NULL THEN lease_until ELSE scan_at END,
       due_at, created_at, attempt - (lease_until > _cut_off_at IS TRUE AND attempt > 0)::integer, max_attempts, priority,
       due_at > _now AND token IS NULL, key IS NOT NULL OR num_nonnulls(keep, dedup_key, after_group, last_error, slot) > 0, false, queue,
       token, lease_until, started_at, worker, job, payload, key, order_at, order_id, tenant, start_by, group_id, slot,
       CASE WHEN is_successor THEN '{"on_duplicate": "replace"}' || old_function_options(keep, dedup_key, headers, after_group)
            ELSE old_function_options(keep, dedup_key, headers, after_group) END,
       old_function_trail(progress_count, progress_note, successor)
FROM (SELECT id, due_at AS scan_at, coalesce(first_due_at, due_at) AS due_at, created_at, attempt, max_attempts, priority, queue, token,
             lease_until, started_at, worker, job, payload, key, NULL::timestamptz AS order_at, NULL::bigint AS order_id, NULL::bigint AS n,
             tenant, start_by, group_id,
             CASE WHEN token = slot_lost_token THEN 'lost' WHEN token IS NOT NULL AND slot_awaited THEN 'awaited' END AS slot,
             keep, dedup_key, headers, after_group, last_error, progress_count, progress_note, successor,
             due_at = 'infinity' AND after_group IS NULL AS is_successor
      FROM old_work WHERE NOT keyed
      UNION ALL
      SELECT m.id, m.due_at, CASE WHEN m.due_at = 'infinity' THEN coalesce(held_due_at, m.due_at) ELSE m.due_at END,
             m.created_at, m.attempt,
             m.max_attempts, m.priority, m.queue, k.token, k.lease_until, k.started_at, k.worker, m.job, m.payload, m.key,
             CASE WHEN fresh AND m.due_at > _now AND k.token IS NULL THEN m.due_at ELSE in_line() END,
             -- There are no more messages in a key than ids have been drawn, so new messages come after these.
             CASE WHEN fresh AND k.token IS NULL THEN row_number() OVER in_key ELSE handed_back(row_number() OVER in_key) END,
             row_number() OVER in_key, m.tenant, m.start_by, m.group_id, CASE WHEN k.token = k.slot_lost_token THEN 'lost' END,
             m.keep, m.dedup_key, m.headers, m.after_group, m.last_error, m.progress_count, m.progress_note, NULL, false
      FROM old_message m LEFT JOIN (SELECT *, unnest(members) AS member FROM old_work WHERE ticket = 0) k ON k.member = m.id
      WINDOW in_key AS (PARTITION BY m.queue, m.key ORDER BY array_position(k.members, m.id), fresh, m.first_due_at, m.id)) unfinished;

-- migrate.rs reads this, and tells the operator which tasks will run again.
PERFORM set_config('pgwake.cut_off', string_agg(id::text, ' ' ORDER BY id), true) FROM work
WHERE _stop_old IS NOT NULL AND lease_until > _cut_off_at HAVING count(*) > 0;

INSERT INTO key_lease (queue, key, members, revoked_id, revoked_token, revoked_until)
SELECT queue, key, members, CASE WHEN revoked THEN id END, CASE WHEN revoked THEN token END, CASE WHEN revoked THEN lease_until END
FROM old_work WHERE ticket = 0 AND token IS NOT NULL AND (members IS NOT NULL OR revoked);

PERFORM ask_for_turns(array_agg(id)) FROM work WHERE tenant IS NOT NULL;
PERFORM watch_leases(lane, array_agg(id), lease_until) FROM work
WHERE token IS NOT NULL AND lane & (tenant_bit() | parked_bit()) = tenant_bit() GROUP BY lane, lease_until;

INSERT INTO finished (id, created_at, finished_at, delete_at, attempt, max_attempts, priority, state, queue, job, payload, key, tenant,
                      start_by, group_id, options, trail, last_error, result)
SELECT id, created_at, finished_at, expires_at, attempt, max_attempts, priority, state,
       queue, job, payload, key, tenant, start_by, group_id,
       old_function_options(keep, dedup_key, headers, after_group),
       old_function_trail(progress_count, progress_note, NULL), last_error, result
FROM old_finished;

-- Format 1 kept only a task's last error, which becomes a failure that has no attempt.
INSERT INTO failure (task_id, attempt, worker, started_at, ended_at, error)
SELECT t.id, f.attempt, f.worker, f.started_at, f.ended_at, coalesce(f.error, t.last_error)
FROM (SELECT id, history, last_error FROM old_work WHERE NOT keyed UNION ALL SELECT id, history, last_error FROM old_message
      UNION ALL SELECT id, history, CASE WHEN state = 'dead' THEN last_error END FROM old_finished) t
LEFT JOIN unnest(t.history) f ON true WHERE t.history IS NOT NULL OR t.last_error IS NOT NULL;

INSERT INTO dedup (queue, dedup_key, scope, id, window_end, forget_at)
SELECT d.queue, d.dedup_key, CASE WHEN t.id IS NULL THEN '' ELSE dedup_scope(t.tenant, t.job) END, d.id, d.window_end,
       CASE WHEN d.finished OR t.id IS NULL THEN d.window_end END
FROM old_dedup d LEFT JOIN (SELECT id, tenant, job FROM work UNION ALL SELECT id, tenant, job FROM finished) t USING (id);

INSERT INTO queue (name, paused, keep_dead, concurrency, rate_count, rate_period, tenant_concurrency, tenant_rate_count, tenant_rate_period)
SELECT name, paused, date_part('epoch', keep_dead), concurrency, rate_count, rate_period, tenant_concurrency, tenant_rate_count,
       tenant_rate_period
FROM old_queue;
INSERT INTO dispatch TABLE old_dispatch;

IF _version = 1 THEN
    INSERT INTO schedule (name, missed, skip_while_unfinished, handled_until) SELECT name, 'latest', false, last_tick FROM old_schedule;
ELSE
    INSERT INTO schedule (name, rule, cron, missed, skip_while_unfinished, paused, handled_until, next_tick, ticked_at, last_task, skipped,
                          last_error, queue, payload, options)
    SELECT name, ROW(every, zone, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::tick_rule,
           cron, missed, skip_while_unfinished, paused, last_tick,
           CASE WHEN next_tick > last_tick THEN next_tick END, ticked_at, last_task, skipped, NULL, queue, NULL, NULL
    FROM old_schedule WHERE NOT stored
    UNION ALL
    SELECT name, rule::text::tick_rule, cron, missed, skip_while_unfinished, paused,
           handled_until, next_tick, ticked_at, last_task, skipped,
           last_error, queue, payload, jsonb_strip_nulls(jsonb_build_object('key', s.key) || coalesce((
               SELECT jsonb_object_agg(o.key, CASE WHEN o.key = 'headers' THEN jsonb_object(o.value::text[])
                                                   WHEN o.key IN ('dedup_key', 'job', 'tenant', 'on_duplicate') THEN to_jsonb(o.value)
                                                   ELSE o.value::jsonb END)
               FROM jsonb_each_text(options) o), '{}'))
    FROM old_stored_schedule s;

    INSERT INTO limit_override TABLE old_limit_override;
    -- A batch's slot was recorded under its key's row, and is now recorded under its first message.
    INSERT INTO limit_usage
    SELECT queue, per_tenant, tenant,
           ARRAY(SELECT coalesce((SELECT members[1] FROM old_work WHERE id = holder), holder) FROM unnest(holders) holder),
           recounted, slices::text::rate_slice[], forget_at
    FROM old_limit_usage;

    INSERT INTO task_group TABLE old_task_group;
    INSERT INTO group_counter TABLE old_group_counter;
    INSERT INTO group_follower TABLE old_group_follower;
    INSERT INTO group_result SELECT group_id, id, result FROM finished WHERE result IS NOT NULL AND group_id IN (SELECT id FROM task_group);

    INSERT INTO metric_log TABLE old_metric_log;
    INSERT INTO rollup (step, queue, at, job, delete_at, done, failed, dead, expired,
                        wait_seconds, run_seconds, wait_histogram, run_histogram)
    SELECT step, queue, interval_start(hour, step), job, rollup_end(hour, step, '168 hours'), done, failed, dead, expired, wait_seconds,
           run_seconds, wait_histogram, run_histogram
    FROM (SELECT 3600 AS step, * FROM old_job_hour UNION ALL SELECT 0, * FROM old_job_total) jobs;
    INSERT INTO rollup (step, queue, at, job, delete_at, done, failed, dead, expired, backlog, backlog_age, running)
    SELECT step, queue, at, '', expires_at, coalesce(done, 0), coalesce(failed, 0), coalesce(dead, 0), coalesce(expired, 0), backlog,
           backlog_age, running
    FROM old_throughput_point FULL JOIN old_backlog_point USING (step, queue, at, expires_at);
END IF;
