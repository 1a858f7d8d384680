-- Rows to load after format_2.sql, from a pg_dump of the private server of release 0.2.0, without its metrics. With
-- `OLD_JOB` of tests/cli/run_record.rs as the script, they are what these commands left:
--
--   echo a | pgwake run -j 1 -- sh -c "$OLD_JOB" succeeded
--   echo a | pgwake run -j 1 --name kept -- sh -c "$OLD_JOB" sh
--   printf '%s\n' done bad killed waiting withdrawn | pgwake run -j 1 -- sh -c "$OLD_JOB" sh
--
-- The last one died of SIGKILL in its third job.

INSERT INTO pgwake.dedup VALUES (101, '2126-12-31 10:51:40.48457+00', true, 'run-sh-05daa6d01bec422d', 'ffe9aaeaa2a2d5048174df0b80599ef0');
INSERT INTO pgwake.dedup VALUES (102, '2126-12-31 10:51:40.848583+00', true, 'run-kept', 'ffe9aaeaa2a2d5048174df0b80599ef0');
INSERT INTO pgwake.dedup VALUES (106, '2126-12-31 10:51:41.30422+00', false, 'run-sh-46aa746dc871be75', '51a198ef74a7b5220a520d096c6a009f');
INSERT INTO pgwake.dedup VALUES (105, '2126-12-31 10:51:41.304258+00', false, 'run-sh-46aa746dc871be75', '9df27fadb02209736b1bd6601fe27ffe');
INSERT INTO pgwake.dedup VALUES (107, '2126-12-31 10:51:41.304277+00', false, 'run-sh-46aa746dc871be75', 'b7cbf3c5acfde48a9c9f42800a65cdb6');
INSERT INTO pgwake.dedup VALUES (103, '2126-12-31 10:51:41.303946+00', true, 'run-sh-46aa746dc871be75', '11253cadee19e014922e672e5f52363f');
INSERT INTO pgwake.dedup VALUES (104, '2126-12-31 10:51:41.304289+00', true, 'run-sh-46aa746dc871be75', 'd9ae3a95d631ac3979434b8378d33281');
INSERT INTO pgwake.finished VALUES (104, '2026-12-30 10:51:41.282712+00', '2026-12-30 10:51:41.484211+00', NULL, 1, 101, 0, 'dead', 'run-sh-46aa746dc871be75', NULL, NULL, 'd9ae3a95d631ac3979434b8378d33281', 'exit status 1', '\x626164', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"(1,host:23324,\"2026-12-30 10:51:41.429938+00\",\"2026-12-30 10:51:41.474063+00\",\"exit status 1\")"}', NULL, NULL);
INSERT INTO pgwake.heartbeat VALUES (8090981045184246225, '2026-12-30 10:51:41.346311+00', '2026-12-30 10:51:42.272295+00', 1, 1, true, 'host:23324', '0.2.0', NULL, '{run-sh-46aa746dc871be75}', '{}');
INSERT INTO pgwake.work VALUES (105, '2026-12-30 10:51:41.282712+00', '2026-12-30 10:51:41.282712+00', 1, 101, 0, false, true, false, 'run-sh-46aa746dc871be75', -4568819894862305190, '2026-12-31 10:51:41.429938+00', NULL, NULL, NULL, NULL, '9df27fadb02209736b1bd6601fe27ffe', NULL, '\x6b696c6c6564', NULL, NULL, NULL, NULL, true, 'host:23324', '2026-12-30 10:51:41.429938+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (106, '2026-12-30 10:51:41.282712+00', '2026-12-30 10:51:41.282712+00', 0, 101, 0, false, true, false, 'run-sh-46aa746dc871be75', NULL, NULL, NULL, NULL, NULL, NULL, '51a198ef74a7b5220a520d096c6a009f', NULL, '\x77616974696e67', NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (107, '2026-12-30 10:51:41.282712+00', '2026-12-30 10:51:41.282712+00', 0, 101, 0, false, true, false, 'run-sh-46aa746dc871be75', NULL, NULL, NULL, NULL, NULL, NULL, 'b7cbf3c5acfde48a9c9f42800a65cdb6', NULL, '\x77697468647261776e', NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
SELECT pg_catalog.setval('pgwake.task_id', 107, true);
