//! The details that `--help` prints after all that `-h` does. The manual leaves them to this text.

use clap::Command;

/// Each subcommand's sections, in the order in which they are printed.
const DETAILS: &[(&str, &[&str])] = &[
    ("run", &[LINES, RUN, JOBS]),
    ("runs", &[RUNS]),
    ("migrate", &[MIGRATE]),
    ("enqueue", &[LINES, ENQUEUE]),
    ("work", &[WORK, JOBS]),
    ("wait", &[WAIT]),
    ("step", &[STEP]),
    ("resolve", &[RESOLVE]),
    ("stats", &[STATS]),
    ("workers", &[WORKERS]),
    ("list", &[TASK, LIST]),
    ("show", &[TASK, SHOW]),
    ("retry", &[BY_ID, BY_FILTER]),
    ("cancel", &[ASKS, BY_ID, BY_FILTER]),
    ("reschedule", &[BY_ID]),
    ("pause", &[PAUSE]),
    ("resume", &[PAUSE]),
    ("limit", &[LIMIT]),
    ("delete", &[BY_ID]),
    ("purge", &[ASKS, PURGE]),
    ("doctor", &[DOCTOR]),
];

pub fn with_details(pgwake: Command) -> Command {
    append(pgwake, &[GENERAL]).mut_subcommands(|command| {
        match DETAILS.iter().find(|(name, _)| *name == command.get_name()) {
            Some((_, sections)) => append(command, sections),
            None => command,
        }
    })
}

fn append(command: Command, sections: &[&str]) -> Command {
    let short = command.get_after_help().map(ToString::to_string);
    command.after_long_help(Vec::from_iter(short.as_deref().into_iter().chain(sections.iter().copied())).join("\n\n"))
}

const GENERAL: &str = "\
A duration is written 500ms, 90s, 5m, 1h30m or 2d, and a bare number is seconds. A time is written \
2031-05-17T09:00:00Z, 2031-05-17T09:00+02:00, 2031-05-17T09:00[Europe/Paris], or '2031-05-17 09:00' for local time.

A flag beats its variable, and PGWAKE_LOCAL beats DATABASE_URL. If the server is down, a command fails after 2s. \
Only work and run, and wait and stats --watch after their first answer, outlive an outage.

A private server is as durable as any, accepts only its owner, ignores the PG* variables, and stops after its last \
command. Commands that only read or change what is stored do not create one. Its directory can be moved at any time, \
and copied or archived while no command runs; a copy is a server of its own. Delete the directory to forget all that \
it holds.

Colour and progress bars appear only on a terminal, and NO_COLOR turns colour off. Tables and messages show control \
characters and bytes that are not UTF-8 as escapes. Jobs' output and results are escaped only on a terminal.

With --json, a field that does not apply is null, and errors stay text on standard error. Times are RFC 3339 in UTC. \
Bytes that are not UTF-8 are in a field whose name ends in _hex.";

const LINES: &str = "\
Input lines are UTF-8, or UTF-16 after a byte-order mark, and end in LF or CRLF. Blank lines are skipped, and others \
keep their spaces. A line is refused by its number if it is over 64 MiB, is not valid text, or holds NUL or a stray \
carriage return. Use -0 for file names that are not UTF-8. JSON must have one value on each line, as `jq -c '.[]'` \
writes it.";

const ENQUEUE: &str = "\
A file is checked to its end and then enqueued in one transaction, so a large one waits under TMPDIR. The ids are \
printed after the commit. With several tasks, --dedup-key must contain {}. Put -- before payloads that start with a \
dash.

JSON: id and new for each task, and replaced under --on-duplicate replace.";

const RUN: &str = "\
Repeating a run: Without --name, a run is known by its command and directory, not by its environment, and is \
forgotten once it has succeeded. Only the inputs of the current list run, and equal lines are a job each. An input \
that succeeded is skipped, unless the file or directory that it names has another size or modification time. One \
that failed makes the exit status 3 until it is retried. A job that a crash cut short runs again, even on its last \
attempt. A name is refused with another command, unless you add --fresh.

Stored output: Standard output stays in the database until the run is forgotten. A resumed run prints it again, \
unless a terminal or the file that >> appends to has it already. The output of an attempt that will be retried goes \
to standard error. A job's standard input is /dev/null.

Sharing a run: Processes that run the same command at the same time share its jobs, and each prints the output of \
its own list. One that uses --join repeats the command and the options for tables, and prints only its own jobs' \
output. The tasks are in the queue run-NAME. On a private server on Linux, --lease is 24h, so that jobs survive a \
laptop's sleep, and the jobs of a process that dies are taken over at once.

Tables: --csv recognises commas, semicolons and tabs, and passes cells exactly as they are. --colsep drops the \
spaces around each value, and --header alone splits at tabs. A table is checked to its end before any job starts, \
and no job starts without a value that its command names. {} as a whole argument becomes an argument for each value. \
With -n, each group counts as one input.";

const WORK: &str = "\
The command may hold the placeholders of `pgwake run`; {#} is the task's id. With enqueue's --keep, standard output \
is the task's result, of up to 64 MiB. --until-empty also waits for delayed tasks, retries and other workers' tasks. \
It exits with 3 if the queue has dead tasks, and with 5 if unfinished ones are left.

Under --keep-order, a task is done while its output waits for earlier ones, so SIGKILL or a closed pipe loses that \
output. Add --log-dir to keep it safe. `pgwake run -k` loses none.";

const JOBS: &str = "\
Placeholders in scripts: In the script of sh -c or another POSIX shell, a placeholder is a value that the shell \
never parses, however it is quoted, and \\{} is a literal {}. Where the input would become code, the command is \
refused with the safe form to write. Put -- before {} if an input could pass for an option.

Environment: A job inherits the worker's directory and variables. It also gets PGWAKE_TASK_ID, PGWAKE_ATTEMPT, \
PGWAKE_QUEUE, PGWAKE_SEQ and PGWAKE_SLOT, and its task's headers as JSON in PGWAKE_HEADERS. In PGWAKE_HEADER_NAME, \
letters are upper case, and all but ASCII letters and digits are _.

How a job ends: A job is over when its first process exits, and what it left behind is not waited for. A failed \
job's error has the last 2 KiB of its standard error. A job that times out, is cancelled, loses its lease or uses \
the terminal gets SIGTERM, and SIGKILL at most 2s later, with its whole process group. If the program cannot be run \
or output cannot be written, the task is given back and the worker stops. An input that no argument can hold fails \
for good.

Signals: After SIGINT or SIGTERM no job starts, and running ones have --grace to finish. A second signal or SIGQUIT \
kills them, and SIGHUP ends them with no grace. Their tasks are given back with no attempt spent. Ctrl-Z stops the \
jobs too. If pgwake is killed, a helper process kills its jobs.

Sharing the machine: -j is at most 10,000, and a container's quota counts as its cores. --load and --memfree need \
Linux, and never end a running job. In a size, G is 1024^3 bytes and g is 1000^3.

Logs: --log-dir holds ID.ATTEMPT.stdout and ID.ATTEMPT.stderr, with -2, -3 and so on if a number comes again. A line \
of --joblog has id, queue, attempt, input, input_hex, command, started_at, seconds, outcome (done, failed or \
returned), error, exit_status, signal, and the paths stdout and stderr.

JSON: Jobs' output goes to standard error. Each job has event (task), id, seconds, error, queue if there are \
several, and outcome: done, failed (it will be retried), dead, returned (given back), lost (cancelled or taken over) \
or unconfirmed (the server was not told). The last object has event (summary), seconds and a count for each outcome, \
and under run also inputs and skipped. --dry-run prints input, input_hex and command.";

const RUNS: &str = "\
A total that ends in + is not final. A run that a process works on cannot be forgotten.

JSON: name, queue, command, state (running, stopped, failed or done), done, failed, total, total_is_final, \
processes, rate, seconds_left and idle_seconds. failed prints job, input and error, and output prints job, stdout \
and stderr.";

const MIGRATE: &str = "\
It is safe to run again, and from several machines at once. Without --stop-old, it refuses to upgrade while \
processes of an older release are at work.

JSON: schema, and with --print also sql.";

const WAIT: &str = "JSON: id, outcome (done, dead, cancelled or unfinished), result, result_hex and error.";

const STEP: &str = "It exits with the command's status. A job of work --keyed has no steps.";

const RESOLVE: &str = "\
It exits with 1 if the promise has a value already.

JSON: promise and resolved.";

const STATS: &str = "\
BACKLOG is the tasks that are ready, and AGE how long the oldest has been. IN/S and OUT/S are the tasks that became \
ready and that were claimed, per second over the last 30s. Counts are exact up to 10,000, and estimates beyond that, \
or sooner under --watch.

JSON: time, queue, backlog, backlog_age_seconds, add_rate, dispatch_rate, running, scheduled, dead, paused, exact \
and held_back, and for one queue its busiest tenants. With --jobs: time, queue, job, done, failed, dead, expired, \
wait and run. The last two each have count, sum_seconds, p50_seconds, p99_seconds and buckets.";

const WORKERS: &str = "\
A worker that has been silent for a minute is marked as dead.

JSON: name, host, pid, alive, version, label, queues, threads, busy_threads, wake_mode, started_at and seen_at.";

const TASK: &str = "\
JSON: A task has id, queue, key, state, attempt, max_attempts, priority, payload, payload_hex, result, result_hex, \
last_error, created_at, due_at, finished_at, job, headers, tenant, dedup_key, expires_at, group_id, after_group, \
worker, started_at, lease_until, progress_count, progress_note and wait_reason.";

const LIST: &str = "\
The last task has next_cursor if --limit ended the listing. With --by-error, a row has queue, pattern, count, jobs, \
first_at, last_at, example_id and example_error.

A task that changes state during the listing may appear twice or not at all. A done task is stored only with \
enqueue's --keep. Listing running tasks reads all the ready ones too, which --longest-running does not.";

const SHOW: &str = "\
Here it also has attempts, each with attempt, worker, started_at, ended_at, seconds and error, and steps, each with \
name, occurrence, kind, started_at, finished_at, deadline, promise, value, value_hex and value_size.";

const BY_ID: &str = "\
If it does not apply to an id, it says so, goes on with the others, and exits with 1.

JSON: For each id, id and whether it was retried, cancelled, rescheduled or deleted, in the field of that name.";

const BY_FILTER: &str = "With a filter, it prints count and queue, which is null for all queues.";

const PURGE: &str = "JSON: count and queue, which is null for all queues.";

const ASKS: &str = "\
With a filter it shows the count, asks, and changes only the tasks that it counted. Without a terminal it needs \
--yes. If you decline, it exits with 1.";

const PAUSE: &str = "JSON: queue and paused.";

const LIMIT: &str = "\
JSON: queue, concurrency, rate, tenant_concurrency, tenant_rate and held_back, which is null, concurrency, rate, \
hold, tenant_concurrency, tenant_rate, tenant_hold or tenant_paused. Each tenant that has settings follows, with \
queue, tenant, concurrency, rate, weight, paused and held_seconds.";

const DOCTOR: &str = "\
It prints a cure under each problem. A failed check makes the exit status 1, and a warning leaves it at 0.

JSON: check, status (ok, warning or failed), detail, cure and seconds.";
