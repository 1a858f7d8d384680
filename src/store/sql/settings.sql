-- The functions that clients call carry their own settings, which the others inherit.
--   search_path   makes them independent of the caller's.
--   enable_*      keep plans on the indexes whatever the statistics say: a queue goes from empty to
--                 millions of rows between two ANALYZEs. Such plans look dear, hence no JIT.
--   lock_timeout  as in limit_lock_waits, for the functions that never run in a caller's transaction.
FOR _function IN
    SELECT oid::regprocedure AS signature, proname AS name FROM pg_proc
    WHERE pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = _schema)
      AND proname IN ('ring', 'enqueue', 'enqueue_all', 'tick', 'last_tick', 'claim', 'settle', 'settle_one', 'ack',
                      'renew', 'describe', 'overview', 'queue_names', 'is_empty', 'inspect', 'outcome', 'page',
                      'cancel', 'cancel_one', 'set_paused', 'set_keep_dead', 'revive', 'purge')
LOOP
    EXECUTE format('ALTER FUNCTION %s SET search_path FROM CURRENT', _function.signature);
    IF _function.name = 'enqueue_all' THEN
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
                        SET jit = off', _function.signature);
    ELSIF _function.name NOT IN ('ring', 'enqueue', 'ack', 'cancel') THEN
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
                        SET enable_bitmapscan = off SET enable_sort = off SET enable_hashjoin = off
                        SET enable_mergejoin = off SET jit = off', _function.signature);
    END IF;
    IF _function.name NOT IN ('ring', 'enqueue', 'enqueue_all', 'ack', 'settle_one', 'cancel', 'cancel_one') THEN
        EXECUTE format('ALTER FUNCTION %s SET lock_timeout = 2000', _function.signature);
    END IF;
END LOOP;
