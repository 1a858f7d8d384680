//! `pgwake runs`.

use serde_json::{Value, json};

use crate::harness::{Cli, GATE, run, start};
use crate::support::eventually;

fn only_run(cli: &Cli) -> Value {
    cli.run("runs --json").exits(0).json().pop().unwrap_or_default()
}

#[test]
fn a_run_is_listed_with_its_progress_while_it_goes_on_and_afterwards() {
    let cli = Cli::new();
    let script = format!("[ $1 != slow ] || {GATE}; [ $1 != bad ]");
    let running = start(&mut cli.runner("a\nbad\nslow\nb\n", "-j 1 --name nightly", &script));
    let counts = |run: &Value| json!(["state", "done", "failed", "total"].map(|field| &run[field]));
    eventually("two jobs have ended", || counts(&only_run(&cli)) == json!(["running", 1, 1, 4]));
    let listed = only_run(&cli);
    let [rate, left] = ["rate", "seconds_left"].map(|field| listed[field].as_f64().unwrap());
    assert!((rate * left - 2.0).abs() < 0.01, "{listed}");
    let table = cli.ok("runs");
    assert!(table.contains("nightly  running") && table.contains("sh -c '[ $1 != slow ]"), "{table}");
    cli.run("runs forget nightly").exits(1).says("another process is working");
    cli.run("runs forget --older-than 1ms").exits(0).says("no run is that old");

    cli.write("go", "");
    running.finish().exits(3);
    let listed = only_run(&cli);
    assert_eq!((counts(&listed), &listed["rate"]), (json!(["failed", 3, 1, 4]), &Value::Null));
}

#[test]
fn the_whole_output_of_a_failed_job_can_be_read_afterwards() {
    let cli = Cli::new();
    let script = "echo out $1; seq 30000 >&2; echo why $1 >&2; [ $1 = good ]";
    let ended = run(&mut cli.runner("good\nbad\nworse\n", "", script)).exits(3);
    let hint = ended.stderr.split('`').nth(1).unwrap();
    let all = run(cli.program("sh").args(["-c", hint])).exits(0).says("job 2, \"bad\": exit status 1\n1\n2\n");
    assert_eq!(all.says("30000\nwhy worse\n").stdout, "out bad\nout worse\n");

    let name = only_run(&cli)["name"].as_str().unwrap().to_owned();
    let failed = cli.run(&format!("runs failed {name} --json")).exits(0).json();
    assert_eq!(
        json!(Vec::from_iter(failed.iter().map(|job| [&job["job"], &job["input"]]))),
        json!([[2, "bad"], [3, "worse"]])
    );
    assert_eq!(cli.ok(&format!("runs output {name} 3")), "out worse\n");
    cli.run(&format!("runs output {name} 1")).exits(1).says("not among the failed");
    cli.run("runs output mistyped").exits(1).says("no run is named");
}

#[test]
fn runs_are_forgotten_by_name_or_age() {
    let cli = Cli::new();
    let repeat = |name: &str| run(&mut cli.runner("a\n", &format!("--name {name}"), "false")).exits(3);
    drop(["one", "two"].map(repeat));
    cli.run("runs forget").exits(2);
    cli.run("runs forget one mistyped").exits(1).says("mistyped");
    cli.run("runs forget --older-than 1h").exits(0).says("no run is that old");
    cli.run("runs forget one").exits(0).says("forgot run \"one\"");
    assert_eq!((&only_run(&cli)["name"], cli.db.count("tasks")), (&json!("two"), 1));
    cli.run("runs forget --older-than 1ms").exits(0).says("forgot run \"two\"");
    repeat("two").says("1 failed in");
}
