//! What `work` gives a job and makes of its ending, and what `wait` then says.

use pgwake::{NewTask, State};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cli, GATE, Terminal, run, start};
use crate::support::proxy::Proxy;

#[test]
fn a_job_gets_the_payload_as_input_and_as_one_argument() {
    let cli = Cli::new();
    let payload = "a b; $(touch owned) '\"*{}\n-x";
    let id = cli.db.queue().enqueue(payload).unwrap().id();
    let script = r#"cat; echo "|$#|$1|$2|$PGWAKE_TASK_ID $PGWAKE_ATTEMPT $PGWAKE_QUEUE [${PGWAKE_KEY?}]""#;
    let ended = run(cli.worker("--until-empty", script).arg("<{}{}>")).exits(0).says("1 done");
    assert_eq!(ended.stdout, format!("{payload}|2|{payload}|<{payload}{payload}>|{id} 1 q []\n"));
    assert!(!cli.path("owned").exists());
    assert_eq!(cli.db.count("tasks"), 0);
}

#[test]
fn jobs_run_side_by_side() {
    let cli = Cli::new();
    cli.ok("enqueue q a b c");
    let worker = start(&mut cli.worker("-j 3 --until-empty", &format!("touch $1; {GATE}")));
    ["a", "b", "c"].into_iter().for_each(|name| _ = cli.await_file(name));
    cli.write("go", "");
    worker.finish().exits(0).says("3 done");
}

#[test]
fn a_keys_messages_run_one_at_a_time_in_order() {
    let cli = Cli::new();
    for key in ["a", "b"] {
        cli.ok(&format!("enqueue q 1 2 3 4 5 --key {key}"));
    }
    cli.run("work q --until-empty -- false").exits(5).says("10 tasks left").says("with --keyed");
    let script = r#"echo "<$1" >> $PGWAKE_KEY; [ $1$PGWAKE_ATTEMPT != 31 ] && sleep 0.01 && echo ">" >> $PGWAKE_KEY"#;
    run(&mut cli.worker("--keyed -j 4 --until-empty", script)).exits(0).says("10 done in").says("with 2 retries");
    assert_eq!(["a", "b"].map(|key| cli.await_file(key).replace('\n', "")), ["<1><2><3<3><4><5>"; 2]);
}

#[test]
fn standard_output_is_the_result_that_wait_prints() {
    let cli = Cli::new();
    let ids = [3, 200_000].map(|size| (size, cli.enqueue(&format!("{size} --keep 1h"))));
    let waits = ids.map(|(size, id)| (size, start(&mut cli.command(&format!("wait {id}")))));
    run(&mut cli.worker("--until-empty", "echo noise >&2; yes | head -c $1")).exits(0).says("noise");
    for (size, wait) in waits {
        assert_eq!(wait.finish().exits(0).stdout, "y\n".repeat(size)[..size]);
    }
    let id = ids[0].1;
    let object = json!({"id": id, "outcome": "done", "result": "y\ny", "result_hex": null, "error": null});
    assert_eq!(cli.run(&format!("wait {id} --json")).exits(0).json(), [object]);
}

#[test]
fn the_exit_status_of_wait_tells_the_outcome() {
    let cli = Cli::new();
    let wait = |id: i64| cli.run(&format!("wait {id} --timeout 10ms"));
    let (dead, cancelled) = (cli.enqueue("x --keep 1h"), cli.enqueue("x --keep 1h"));
    wait(dead).exits(5).says("unfinished");
    crate::support::db::fetch(&cli.db.queue()).fail_permanently("broken").unwrap();
    wait(dead).exits(3).says("is dead: broken");
    cli.ok(&format!("cancel {cancelled}"));
    wait(cancelled).exits(4);
    wait(cli.enqueue("x")).exits(1).says("--keep");
    wait(999).exits(1).says("there is no task 999");
}

#[test]
fn a_failure_stores_the_status_and_the_tail_of_standard_error() {
    let cli = Cli::new();
    let [exits, dies] = ["exits", "dies"].map(|payload| cli.enqueue(&format!("{payload} --max-attempts 1")));
    let script = "[ $1 = exits ] || kill -KILL $$; seq 20000 >&2; exit 7";
    run(&mut cli.worker("--until-empty", script)).exits(3).says("0 done, 2 dead");
    let error = cli.task(exits).last_error().unwrap().to_owned();
    assert!(
        error.starts_with("exit status 7: ...") && error.ends_with("19999\n20000") && error.len() < 2100,
        "{error}"
    );
    assert_eq!(cli.task(dies).last_error(), Some("killed by SIGKILL"));
    cli.run("work q --until-empty -- true").exits(3).says("2 tasks dead");
}

#[test]
fn a_command_that_cannot_run_stops_the_worker_and_spends_no_attempts() {
    let cli = Cli::new();
    cli.ok("enqueue q a b c --max-attempts 1");
    cli.write("not-executable", "");
    for program in ["no-such-program", "./not-executable"] {
        cli.run(&format!("work q -j 2 -- {program}")).exits(1).says(&format!("cannot run {program:?}"));
        assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 3);
    }
}

#[test]
fn a_program_that_is_being_written_is_tried_again_at_no_cost() {
    let cli = Cli::new();
    cli.enqueue("x --max-attempts 1");
    run(cli.program("sh").args(["-c", "cp /bin/sh job"])).exits(0);
    let writer = std::fs::File::options().append(true).open(cli.path("job")).unwrap();
    let worker = start(&mut cli.command("work q --until-empty -- ./job -c true"));
    worker.await_message("just now");
    drop(writer);
    worker.finish().exits(0).says("1 done");
}

#[test]
fn a_payload_that_no_argument_can_hold_is_dead_and_the_worker_goes_on() {
    let cli = Cli::new();
    let payloads = [b"a\0b".to_vec(), vec![b'x'; 3 << 20], b"fine".to_vec()];
    let sent = cli.db.queue().enqueue_many(payloads.map(NewTask::from)).unwrap();
    assert_eq!(cli.run("work q --until-empty -- echo {}").exits(3).says("holds NUL").says("too long").stdout, "fine\n");
    assert_eq!([0, 1].map(|index| cli.task(sent[index].id().get()).state()), [State::Dead; 2]);
}

#[test]
fn with_json_the_endings_take_the_place_of_the_jobs_output() {
    let cli = Cli::new();
    let (good, bad) = (cli.enqueue("0"), cli.enqueue("1 --max-attempts 1"));
    let events = run(&mut cli.worker("--until-empty --json", "echo said; exit $1")).exits(3).says("said\n").json();
    let events = events.into_iter().map(|mut event| {
        assert!(event.as_object_mut().unwrap().remove("seconds").unwrap().is_f64());
        event
    });
    let expected = [
        json!({"event": "task", "id": good, "outcome": "done", "error": null}),
        json!({"event": "task", "id": bad, "outcome": "dead", "error": "exit status 1\nstandard output: said"}),
        json!({"event": "summary", "done": 1, "failed": 0, "dead": 1, "returned": 0, "lost": 0}),
    ];
    assert_eq!(Vec::from_iter(events), expected);
}

#[test]
fn until_empty_shows_progress_on_a_terminal() {
    let cli = Cli::new();
    cli.ok("enqueue q quick slow slow");
    let terminal = Terminal::start(cli.worker("--until-empty", &format!("[ $1 = quick ] || {GATE}")));
    terminal.await_text("1 done, 0 dead, 1 running, 2 left");
    cli.write("go", "");
    assert!(terminal.finish(0).contains("pgwake: 3 done in "));
}

#[test]
fn a_worker_waits_for_a_server_that_is_down() {
    let cli = Cli::new();
    let proxy = Proxy::start(cli.db.server.port());
    proxy.refuse();
    let worker = start(cli.command("work q -- cat").env("DATABASE_URL", proxy.url()));
    worker.await_message("waiting for the database");
    cli.enqueue("back");
    proxy.resume();
    worker.await_output("back\n");
    worker.signal(Signal::TERM);
    worker.finish().exits(0).says("1 done");
}

#[test]
fn until_empty_does_not_succeed_while_the_other_kind_is_unfinished() {
    for (enqueue, flag, cure) in [
        ("--key k --delay 1h", "", "with --keyed"),
        ("", "--keyed", "without --keyed"),
        ("--delay 1h", "--keyed", "without"),
    ] {
        let cli = Cli::new();
        cli.enqueue(&format!("x {enqueue}"));
        cli.run(&format!("work q {flag} --until-empty -- true")).exits(5).says("1 task left").says(cure);
    }
}

#[test]
fn a_worker_says_that_its_queue_is_paused() {
    for options in ["", "--until-empty"] {
        let cli = Cli::new();
        cli.enqueue("x");
        cli.ok("pause q");
        let worker = start(&mut cli.worker(options, "cat"));
        worker.await_message("is paused");
        cli.ok("resume q");
        worker.await_output("x\n");
    }
}

#[test]
fn a_pause_that_begins_during_a_batch_is_reported() {
    let cli = Cli::new();
    cli.ok("enqueue q a b --max-attempts 1");
    let worker = start(&mut cli.worker("--until-empty", "[ $1 = b ] || pgwake pause q 2>/dev/null"));
    worker.await_message("is paused");
    cli.ok("resume q");
    worker.finish().exits(0).says("2 done");
}

#[test]
fn the_summary_counts_tasks_and_not_attempts() {
    let cli = Cli::new();
    cli.ok("enqueue q 1 2 3 4 5 6");
    let ended = run(&mut cli.worker("--until-empty --retry-delay 0", "[ $1$PGWAKE_ATTEMPT != 31 ]")).exits(0);
    let summary = ended.stderr.lines().last().unwrap();
    assert!(summary.starts_with("pgwake: 6 done in ") && summary.ends_with(", with 1 retry"), "{summary}");
}

#[test]
fn the_hints_about_dead_tasks_work_when_pasted() {
    for queue in ["q", "it's a $queue"] {
        let cli = Cli::new();
        cli.db.broker.queue(queue).unwrap().enqueue(NewTask::new("doomed").max_attempts(1)).unwrap();
        let mut worker = cli.command(&format!("--schema {} work --until-empty", cli.db.schema));
        let ended = run(worker.env_remove("PGWAKE_SCHEMA").args([queue, "--", "false"])).exits(3);
        let hints = Vec::from_iter(ended.stderr.split('`').skip(1).step_by(2));
        let paste = |hint| run(cli.program("sh").env_remove("PGWAKE_SCHEMA").args(["-c", hint])).exits(0);
        assert!(paste(hints[0]).stdout.contains("doomed"));
        paste(hints[1]);
        assert_eq!(cli.db.count("tasks WHERE state = 'ready'"), 1);
    }
}

#[test]
fn a_script_without_an_interpreter_line_runs_under_sh() {
    let cli = Cli::new();
    cli.write_program("script", r#"echo "got $1 and $(cat)""#);
    for program in ["./script", "script"] {
        cli.enqueue("x");
        let path = format!("{}:/usr/bin:/bin", cli.path("").display());
        let ended = run(cli.command(&format!("work q --until-empty -- {program} {{}}")).env("PATH", path)).exits(0);
        assert_eq!(ended.stdout, "got x and x\n");
    }
}

#[test]
fn a_program_that_the_system_cannot_execute_is_explained_and_spends_no_attempt() {
    let cli = Cli::new();
    cli.enqueue("x --max-attempts 1");
    cli.write_program("crlf", "#!/bin/sh\r\ntrue\r\n");
    cli.write_program("absent", "#!/no/such/shell\n");
    run(cli.program("sh").args(["-c", r"printf '\177ELF\0\0' > foreign; chmod +x foreign"])).exits(0);
    for (program, cause) in [("crlf", "carriage return"), ("absent", "/no/such/shell"), ("foreign", "format")] {
        cli.run(&format!("work q -- ./{program}")).exits(1).says(cause);
        assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
    }
}

#[test]
fn a_temporary_directory_that_cannot_be_written_spends_no_attempt() {
    let cli = Cli::new();
    cli.enqueue("x --max-attempts 1 --keep 1h");
    for options in ["", "--group"] {
        run(cli.worker(options, "seq 100000").env("TMPDIR", cli.path("missing"))).exits(1).says("TMPDIR");
        assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
    }
}

#[test]
fn a_job_gets_its_tasks_job_name_tenant_and_headers() {
    let cli = Cli::new();
    let task = NewTask::new("x").job_name("resize").header("trace-id", "a \"b\"").header("PATH=", "/none");
    cli.db.queue().enqueue_many([task.tenant("acme").priority(1), NewTask::new("bare")]).unwrap();
    let script = r#"echo "$PGWAKE_JOB|$PGWAKE_TENANT|$PGWAKE_HEADER_TRACE_ID|$PGWAKE_HEADER_PATH_|$PGWAKE_HEADERS""#;
    let ended = run(cli.worker("--until-empty", script).env("PGWAKE_HEADER_TRACE_ID", "inherited")).exits(0);
    let first = r#"resize|acme|a "b"|/none|{"PATH=":"/none","trace-id":"a \"b\""}"#;
    assert_eq!(ended.stdout, format!("{first}\n||||{{}}\n"));
}

#[test]
fn several_queues_share_the_jobs_and_each_is_judged() {
    for (key, flag) in [("", ""), ("--key k", "--keyed")] {
        let cli = Cli::new();
        cli.ok(&format!("enqueue q 0 0 {key}"));
        cli.ok(&format!("enqueue other 0 1 --max-attempts 1 {key}"));
        cli.ok(&format!("enqueue unserved 0 {key}"));
        let options = format!("other empty q --until-empty --json {flag}");
        let ended = run(&mut cli.worker(&options, "echo $PGWAKE_QUEUE >> ran; exit $1")).exits(3);
        let events = ended.says("queue \"other\" has 1 task dead").json();
        assert_eq!(["q", "other"].map(|queue| events.iter().filter(|event| event["queue"] == queue).count()), [2, 2]);
        assert_eq!(["q\n", "other\n", "unserved"].map(|queue| cli.await_file("ran").matches(queue).count()), [2, 2, 0]);
    }
}
