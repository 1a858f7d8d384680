-- Gives everything internal of formats 1 and 2 a name that starts with old_, so that the current schema can be created
-- beside it. The public views and functions keep their names, and with them their grants and whatever depends on them.
-- Objects are listed by name, so that anything of the user's in this schema is left alone.

-- Format 1 is first given the columns and types of format 2, so that one copy serves both.
IF _version = 1 THEN
    CREATE TYPE failed_attempt AS (attempt integer, worker text, started_at timestamptz, ended_at timestamptz, error text);
    _old_relations := _old_relations || 'failed_attempt'::regclass::oid;
    FOREACH _statement IN ARRAY '{work, message, finished}'::text[] LOOP
        EXECUTE format('ALTER TABLE %I ADD job text, ADD headers text[], ADD tenant text, ADD start_by timestamptz, ADD group_id bigint, '
                       'ADD after_group bigint, ADD history failed_attempt[], ADD progress_count bigint, ADD progress_note text',
                       _statement);
    END LOOP;
    ALTER TABLE work ADD first_due_at timestamptz, ADD worker text, ADD started_at timestamptz, ADD successor bigint,
        ADD slot_awaited boolean, ADD slot_lost_token bigint;
    ALTER TABLE message ADD held_due_at timestamptz;
    ALTER TABLE queue ADD concurrency integer, ADD rate_count integer, ADD rate_period float8, ADD tenant_concurrency integer,
        ADD tenant_rate_count integer, ADD tenant_rate_period float8;
    DELETE FROM dedup d USING finished f WHERE d.finished AND f.id = d.id AND f.state = 'cancelled';
END IF;

FOREACH _statement IN ARRAY ARRAY(
    SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) FROM pg_trigger
    WHERE tgrelid = ANY (_old_relations) AND NOT tgisinternal
    UNION ALL
    SELECT format(CASE WHEN indisunique THEN 'ALTER INDEX %s RENAME TO old_index_%s' ELSE 'DROP INDEX %s' END,
                  indexrelid::regclass, indexrelid)
    FROM pg_index WHERE indrelid = ANY (_old_relations)
    UNION ALL
    SELECT format('ALTER ROUTINE %s RENAME TO old_function_%s', oid::regprocedure, oid) FROM pg_proc
    WHERE pronamespace = _namespace AND ((proname = 'enqueue' AND pronargs = 11) OR proname = ANY ('{
        acquire_dedup_key, add_histograms, add_job_counts, add_starts, add_tasks, add_to_counter, add_to_histogram, admit_each,
        admit_keys, admit_members, admit_tasks, admit_tenants_keys, adopt_leases, advance_schedule, allowance_of, announce,
        apply_group_changes, apply_to_all_counters, apply_to_one_counter, await_limits, begin_group_cancel,
        begin_own_transaction, begin_tick, bounded, bury_spent, busiest_tenants, can_batch, can_log, can_prefetch, can_travel,
        can_write, cancel_expired, cancel_members, cancel_one, cancel_tasks, charge_limits, check_cycle, choose_batch, claim,
        claim_allowance, claim_bytes, claim_short, claim_v2, count_claims, count_heads, count_leases, count_parts, count_ready,
        create_groups, cron_time_on, cron_wall_time, declare_schedule, defer_group_changes, delete_acked, delete_heartbeat,
        delete_markers, delete_outdated, describe, drop_tickets, due_rows, due_unless_follower, end_tick, enqueue_all,
        enqueue_plain, enqueue_tasks, enqueue_tick, error_pattern, estimate_parts, find_turns, finish, finish_exhausted,
        finish_tasks, finished_rows, fold_metrics, forget_default_queue, forget_idle_scopes, free_key, free_keys, group_failures,
        group_page, group_tasks, hand_back, has_details, has_room_for, header_pairs, held_back, hint_fairly, histogram,
        histogram_bounds, hold_scope, insert_tasks, inspect, interval_start, is_claimable, is_committing, is_consumed, is_empty,
        is_held_by_limit, is_poison_candidate, is_readable, is_replaced, is_routine, is_suspect, is_unfinished, job_metrics,
        join_groups, known_queues, lane, lapse_error, last_tick, latest_tick, lease_expired_error, lease_key_rows, lease_keys,
        lease_tasks, leave_groups, limit_lock_waits, lock_id, lock_key, lock_turns, log_outcomes, longest_running, maintain,
        maintain_groups, many_priorities, may_have_running_member, message_lease, message_status, move_running_aside, name_after,
        name_problem, next_batch, next_clock_change, next_due, next_due_tenant, next_expiry, next_group_id, next_level,
        next_moment, next_priority, notify, notify_consumers, notify_last, notify_on_commit, notify_once, open_range, outcome,
        override_changed, overview, page, part_end, part_rows, part_start, pause_tenant, pick_fairly, pick_keys, pick_tasks,
        priorities, purge, queue_hash, queue_held_back, queue_limits, queue_names, queue_overview, queue_stats, rate_window,
        reacquire_dedup_key, read_groups, readable, recent_claims, recheck_cycles, record_failures, recount_holders,
        recount_parts, recover_batch, refuse_group, refuse_unknown_group, rejoin_group, release_followers,
        release_lockable_followers, release_successors, remove_messages, remove_schedule, renew, replace_task, requeue_messages,
        requeue_tasks, reschedule, rest_of, resume_scope, retry_dead, revive, ring, rules_of, run_schedule, sample_backlogs,
        sample_pages, sample_percent, scope_limits, search, search_ranges, seconds, series_steps, set_keep_dead, set_limits,
        set_paused, set_schedule, set_schedule_paused, set_tenant_limits, settle, settle_claims, settle_one, settle_part,
        should_check_log, span, start_scan, state_of, storable, store_heartbeat, store_progress, sum_histograms, survey,
        take_dedup_key, take_step, tally, task_details, task_held_back, tenant_settings, tick, tick_after, tick_schedules, tidy,
        time_series, try_close_group, try_lock_keys, try_lock_successor, unfinished_delta, unfinished_rows, unfinished_tasks,
        used_priorities, utc_offset, wait_reason, with_attempt, with_stats, withdraw, work_topic, enqueue_v1}'))
    UNION ALL
    SELECT format('ALTER %s %I RENAME TO %I', CASE relkind WHEN 'r' THEN 'TABLE' ELSE 'TYPE' END, relname, 'old_' || relname)
    FROM pg_class WHERE oid = ANY (_old_relations))
LOOP
    EXECUTE _statement;
END LOOP;
