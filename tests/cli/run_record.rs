//! What `pgwake run` remembers, and so which jobs it runs.

use pgwake::postgres::{Client, NoTls};
use pgwake::{LocalServer, State};

use crate::harness::{Cli, Ended, GATE, run, start, without_database};

/// Notes each job in the file `ran`, and fails the inputs that begin with `bad` until the file `fixed` exists.
pub const JOB: &str = r#"echo "$1" >> ran; echo "out $1"; case "$1" in bad*) [ -e fixed ]; esac"#;

/// The inputs whose jobs have started since the last call.
pub fn ran(cli: &Cli) -> String {
    let inputs = std::fs::read_to_string(cli.path("ran")).unwrap_or_default();
    cli.write("ran", "");
    Vec::from_iter(inputs.lines()).join(" ")
}

/// Runs `JOB` on the words of `inputs`, one at a time.
fn run_on(cli: &Cli, inputs: &str, options: &str) -> Ended {
    run(&mut cli.runner(&inputs.replace(' ', "\n"), &format!("-j 1 {options}"), JOB))
}

/// The inputs of the commands that a dry run prints.
fn previewed(cli: &Cli, inputs: &str, options: &str) -> String {
    let objects = run_on(cli, inputs, &format!("--dry-run --json {options}")).exits(0).json();
    Vec::from_iter(objects.iter().map(|object| object["input"].as_str().unwrap())).join(" ")
}

#[test]
fn a_run_that_succeeded_starts_afresh_and_leaves_nothing_behind() {
    let cli = Cli::new();
    for _ in 0..2 {
        assert_eq!(run_on(&cli, "a b", "--rate 100/1s").exits(0).says("2 done").stdout, "out a\nout b\n");
        assert_eq!(ran(&cli), "a b");
    }
    run_on(&cli, "a bad", "").exits(3);
    assert!(!run_on(&cli, "a c", "").exits(0).stderr.contains("limited"));
    assert_eq!(ran(&cli), "a bad c");
    assert_eq!((cli.db.broker.runs().unwrap().len(), cli.db.count("tasks")), (0, 0));
}

#[test]
fn an_empty_list_succeeds_and_forgets_no_unfinished_run() {
    let cli = Cli::new();
    run_on(&cli, "a bad b", "--halt soon,fail=1").exits(5);
    run_on(&cli, "", "").exits(0).says("the input was empty");
    run_on(&cli, "a bad b", "").exits(3);
    assert_eq!(ran(&cli), "a bad b");
}

#[test]
fn a_named_run_remembers_for_good_and_keeps_its_command() {
    let cli = Cli::new();
    cli.enqueue("an-application's");
    run_on(&cli, "a b", "--name q").exits(0);
    assert_eq!(
        run_on(&cli, "b c a", "--name q").exits(0).says("1 done").says("skipped 2").stdout,
        "out b\nout c\nout a\n"
    );
    assert_eq!(ran(&cli), "a b c");
    for options in ["", "--dry-run"] {
        let refused = run(&mut cli.runner("z\n", &format!("--name q {options}"), "echo other"));
        assert_eq!(refused.exits(1).says("another command").says("--fresh").stdout, "");
    }
    assert_eq!(run(&mut cli.runner("a\n", "--name q --fresh", "echo other")).exits(0).stdout, "other\n");
    assert_eq!(cli.payloads(), [b"an-application's"]);
}

#[test]
fn a_run_without_a_name_is_known_by_its_command_and_directory() {
    let cli = Cli::new();
    std::fs::create_dir(cli.path("elsewhere")).unwrap();
    cli.write("elsewhere/inputs", "a\n");
    let summary = |options, script, directory| {
        run(cli.runner("a\n", options, script).current_dir(cli.path(directory))).exits(3).stderr
    };
    assert!(summary("", "false", "").contains("1 failed in"));
    assert!(summary("-j 3", "false", "").contains("0 done in"));
    assert!(summary("", "exit 2", "").contains("1 failed in"));
    assert!(summary("", "false", "elsewhere").contains("1 failed in"));
}

#[test]
fn equal_lines_are_a_job_each_also_after_a_resume() {
    let cli = Cli::new();
    run_on(&cli, "a a bad a", "--halt soon,fail=1").exits(5);
    assert_eq!((ran(&cli), previewed(&cli, "a a bad a a", "")), ("a a bad".into(), "a a".into()));
    run_on(&cli, "a a bad a a", "").exits(3);
    assert_eq!(ran(&cli), "a a");
    // These span several statements.
    assert_eq!(previewed(&cli, &"a ".repeat(1204), "").split(' ').count(), 1200);
}

#[test]
fn only_the_current_list_runs_and_decides_and_a_dry_run_shows_exactly_that() {
    let cli = Cli::new();
    run_on(&cli, "a bad wrong1 wrong2 b", "--halt soon,fail=1").exits(5);
    assert_eq!(ran(&cli), "a bad");
    assert_eq!(previewed(&cli, "a bad b c", ""), "b c");
    assert_eq!(previewed(&cli, "a bad b c", "--retry-failed"), "bad b c");
    assert_eq!(previewed(&cli, "a bad b c", "--fresh"), "a bad b c");
    assert_eq!(cli.db.count("tasks"), 4, "a dry run changes nothing");
    assert_eq!(run_on(&cli, "a b c", "").exits(0).stdout, "out a\nout b\nout c\n");
    assert_eq!(ran(&cli), "b c");
}

#[test]
fn retrying_takes_only_the_failures_of_the_current_list() {
    let cli = Cli::new();
    run_on(&cli, "bad1 bad2", "--name n").exits(3);
    cli.write("fixed", "");
    run_on(&cli, "bad2", "--name n --retry-failed").exits(0);
    run_on(&cli, "bad1 bad2", "--name n").exits(3).says("1 job of this run failed");
    assert_eq!(ran(&cli), "bad1 bad2 bad2");
}

#[test]
fn a_job_keeps_its_number_when_the_list_changes() {
    let cli = Cli::new();
    let command = |inputs, options| cli.runner(inputs, &format!("-j 1 {options}"), "echo {#} {}; [ {} != bad ]");
    assert_eq!(run(&mut command("a\nbad\nb\n", "--halt soon,fail=1")).exits(5).stdout, "1 a\n2 bad\n");
    let preview = run(&mut command("c\nb\na\n", "--dry-run")).exits(0).stdout;
    assert_eq!(run(cli.program("sh").args(["-c", &preview])).exits(0).stdout, "4 c\n3 b\n");
    assert_eq!(run(&mut command("c\nb\na\n", "")).exits(0).stdout, "4 c\n3 b\n1 a\n");
}

#[test]
fn an_input_whose_file_has_changed_since_its_job_ended_runs_again() {
    let cli = Cli::new();
    ["same", "grown", "gone", "twice", "bad"].iter().for_each(|name| cli.write(name, "x"));
    std::fs::create_dir(cli.path("folder")).unwrap();
    // Each job edits its own file, which is no change since its end.
    let script = format!(r#"[ ! -f "$1" ] || echo edited >> "$1"; {JOB}"#);
    let inputs = "same\ngrown\ngone\ntwice\ntwice\nappears\nfolder\nbad\n";
    let repeat = |options: &str| run(&mut cli.runner(inputs, &format!("-j 1 --name n {options}"), &script));
    repeat("").exits(3);
    ran(&cli);
    repeat("").exits(3);
    assert_eq!(ran(&cli), "");

    std::fs::remove_file(cli.path("gone")).unwrap();
    ["grown", "appears", "folder/new", "bad", "fixed"].iter().for_each(|name| cli.write(name, "longer than before"));
    assert_eq!(repeat("--dry-run").exits(0).stdout.lines().count(), 4);
    repeat("").exits(0);
    assert_eq!(ran(&cli), "grown appears folder bad");
}

#[test]
fn an_input_is_done_only_if_its_success_was_recorded() {
    for meddling in
        ["purge run-n --state ready --yes", "cancel --queue run-n --yes", "work run-n --until-empty -- true"]
    {
        let cli = Cli::new();
        run_on(&cli, "bad a b", "--name n --halt soon,fail=1").exits(5);
        let dead = cli.db.broker.queue("run-n").unwrap().list(State::Dead, 9, None).unwrap();
        assert_eq!(Vec::from_iter(dead.tasks().iter().map(|task| (task.attempt(), task.max_attempts()))), [(1, 1)]);
        cli.ok("purge run-n --state dead --yes");
        cli.ok(meddling);
        run_on(&cli, "bad a b", "--name n").exits(3).says("2 done").says("\"bad\": exit status 1");
        assert_eq!(ran(&cli), "bad bad a b", "{meddling}");
    }
}

#[test]
fn a_task_that_is_cancelled_or_deleted_during_the_run_leaves_it_unfinished() {
    for meddling in ["cancel ID", "delete ID", "purge run-n --payload-contains a --yes"] {
        let cli = Cli::new();
        let script = format!("[ $1 != slow ] || {{ touch started; {GATE}; }}; {JOB}");
        let command = || cli.runner("slow\na\nb\n", "-j 1 -k --name n", &script);
        let running = start(&mut command());
        cli.await_file("started");
        crate::support::eventually("all are listed", || cli.db.count("tasks") == 3);
        let id: i64 = cli.db.value("SELECT id FROM pgwake.tasks WHERE payload = 'a'");
        cli.ok(&meddling.replace("ID", &id.to_string()));
        cli.ok("enqueue run-n stranger");
        cli.write("go", "");
        assert_eq!(running.finish().exits(5).says("1 job did not end here").stdout, "out slow\nout b\n");
        assert_eq!(run(&mut command()).exits(0).stdout, "out slow\nout a\nout b\n");
        assert_eq!(ran(&cli), "slow b a", "{meddling}");
    }
}

#[test]
fn a_failed_job_that_an_operator_has_retried_runs_again() {
    let cli = Cli::new();
    run_on(&cli, "a bad", "--name n").exits(3);
    cli.write("fixed", "");
    cli.ok("retry --queue run-n");
    assert_eq!(previewed(&cli, "a bad", "--name n"), "bad");
    assert_eq!(run_on(&cli, "a bad", "--name n").exits(0).stdout, "out a\nout bad\n");
    assert_eq!(ran(&cli), "a bad bad");
}

/// The script of the runs in `format_2_runs.sql`. A run's name is made from it, so it must not change.
const OLD_JOB: &str = r#"echo "$1" >> ran; echo "out $1"; case "$1" in bad*) [ -e fixed ];; killed) [ -e resumed ] || { sleep 1; kill -9 $PPID; }; esac"#;

#[test]
fn a_run_of_release_0_2_0_resumes_unless_it_had_succeeded() {
    let cli = Cli::unmigrated();
    let server = LocalServer::start(cli.path(".pgwake")).unwrap();
    let connect = || Client::connect(server.url(), NoTls).unwrap();
    let mut client = connect();
    client.batch_execute(include_str!("../formats/format_2.sql")).unwrap();
    client.batch_execute(include_str!("../formats/format_2_runs.sql")).unwrap();
    // The killed job's lease lasted a day, and the run must not wait for it.
    client.batch_execute("UPDATE pgwake.work SET lease_until = now() + '1 day' WHERE token IS NOT NULL").unwrap();
    // The upgrade takes old leases for those of dead processes if others are connected only as its own spare sessions are.
    client.batch_execute("SELECT version FROM pgwake.schema_version()").unwrap();

    let repeat = |inputs: &str, options: &str, name: &str| {
        cli.write("inputs", inputs.replace(' ', "\n"));
        let mut command = without_database(cli.command(&format!("run --file inputs -j 1 {options} -- sh -c")));
        run(command.args([OLD_JOB, name]))
    };
    cli.write("done", "a file");
    cli.write("resumed", "");
    let inputs = "done bad killed waiting new";
    let preview = repeat(inputs, "--dry-run --json", "sh").exits(0).json();
    assert_eq!(Vec::from_iter(preview.iter().map(|job| &job["input"])), ["killed", "waiting", "new"]);
    repeat(inputs, "", "sh").exits(3).says("\"bad\": exit status 1").says("the output of 2 jobs is left out");
    assert_eq!(ran(&cli), "killed waiting new");
    cli.write("fixed", "");
    repeat(inputs, "--retry-failed", "sh").exits(0);
    assert_eq!(ran(&cli), "bad");
    assert!(connect().query("SELECT FROM pgwake.tasks WHERE queue LIKE 'run-%'", &[]).unwrap().is_empty());

    for (options, name, expected) in [("", "succeeded", "a b"), ("--name kept", "sh", "b")] {
        repeat("a b", options, name).exits(0);
        assert_eq!(ran(&cli), expected);
    }
}

#[test]
fn a_directory_that_the_jobs_write_to_does_not_make_them_run_again() {
    let cli = Cli::new();
    std::fs::create_dir(cli.path("out")).unwrap();
    for expected in ["a b", ""] {
        let script = r#"echo "$1" >> ran; sleep 0.02; touch "$2/$1""#;
        run(&mut cli.runner("a,out\nb,out\n", "-j 1 --name n --colsep ,", script)).exits(0);
        assert_eq!(ran(&cli), expected);
    }
}

#[test]
fn a_run_that_has_printed_a_failure_does_not_end_with_0_when_an_operator_retries_it() {
    let cli = Cli::new();
    let command =
        || cli.runner("bad\nslow\n", "-j 1 -k --name n", &format!(r#"[ "$1" != slow ] || {{ {GATE}; }}; {JOB}"#));
    let running = start(&mut command());
    crate::support::eventually("the failure is recorded", || cli.db.count("tasks WHERE state = 'dead'") == 1);
    running.await_output("out bad");
    cli.write("fixed", "");
    cli.ok("retry --queue run-n");
    cli.write("go", "");
    running.finish().exits(5);
    assert_eq!(run(&mut command()).exits(0).stdout, "out bad\nout slow\n");
}

#[test]
fn a_file_that_the_jobs_write_repeats_no_row_and_a_changed_input_file_does() {
    for output_exists in [false, true] {
        let cli = Cli::new();
        ["a", "b", "c", "shared"].iter().chain(output_exists.then_some(&"all")).for_each(|name| cli.write(name, "x"));
        // The job of `a` fails without writing, and that of `c` edits its own file.
        let script = r#"echo "$1" >> ran; [ $1 != c ] || echo edit >> c; [ $1 != a ] && echo "$1" >> "$3""#;
        let rows = "a,shared,all\nb,shared,all\nc,shared,all\n";
        let repeat = || run(&mut cli.runner(rows, "-j 1 --colsep ,", script)).exits(3);
        for expected in ["a b c", ""] {
            assert!(!repeat().stderr.contains("repeats"));
            assert_eq!(ran(&cli), expected);
        }
        for (file, expected, count) in [("b", "b", "1 job"), ("c", "c", "1 job"), ("shared", "a b c", "3 jobs")] {
            cli.write(file, "changed by the user");
            repeat().says(&format!("repeats {count} whose files have changed"));
            repeat();
            assert_eq!(ran(&cli), expected);
        }
    }
}

#[test]
fn the_task_of_an_input_is_neither_corrected_nor_moved() {
    let cli = Cli::new();
    run_on(&cli, "good bad", "--name n").exits(3);
    let id: i64 = cli.db.value("SELECT id FROM pgwake.tasks");
    for change in ["--payload good", "--to other"] {
        cli.run(&format!("retry {id} {change}")).exits(1).says("edit the input and repeat the run");
        assert_eq!(cli.db.count("tasks WHERE (queue, state, payload) = ('run-n', 'dead', 'bad')"), 1);
    }
    cli.ok(&format!("retry {id} --payload bad --to run-n"));
}

#[test]
fn deleting_the_task_of_an_input_erases_its_record() {
    for command in ["delete ID", "purge run-n --yes"] {
        let cli = Cli::new();
        let script = r#"echo "$1" >> ran; echo "$1" >&2; [ $1 = good ] || { yes "$1" | head -n 9000; false; }"#;
        let repeat = || run(&mut cli.runner("good\nsecret\n", "-j 1 --name n", script)).exits(3);
        let traces = || {
            let rows = format!("run_input i WHERE i::text LIKE '%{}%' OR error IS NOT NULL", "736563726574");
            [cli.db.count(&rows), cli.db.count("run_output")]
        };
        repeat();
        assert_eq!(traces(), [1, 1]);
        cli.ok(&command.replace("ID", &cli.db.value::<i64>("SELECT id FROM pgwake.tasks").to_string()));
        assert_eq!(traces(), [0, 0]);
        run(&mut cli.runner("", "--name n --join", script));
        repeat();
        assert_eq!(ran(&cli), "good secret secret");
    }
}
