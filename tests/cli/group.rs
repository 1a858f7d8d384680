//! `pgwake group`.

use serde_json::json;

use crate::harness::{Cli, run, start};

fn open(cli: &Cli, options: &str) -> i64 {
    cli.ok(&format!("group open {options}")).trim().parse().unwrap()
}

#[test]
fn a_group_is_opened_filled_closed_awaited_and_repaired() {
    let cli = Cli::new();
    let id = open(&cli, "--name import --keep 1h");
    cli.ok(&format!("enqueue q good bad --max-attempts 1 --group {id}"));
    cli.ok(&format!("enqueue next summary --after-group {id} --even-if-failed"));
    cli.ok(&format!("enqueue next publish --after-group {id} --require-success"));
    assert!(cli.ok("group list").lines().nth(1).unwrap().contains("open"));
    cli.run(&format!("group close {id}")).exits(0).says("closed group");
    cli.run(&format!("group wait {id} --timeout 0")).exits(5).says("0 of 2 done, 2 unfinished");

    let waiter = start(&mut cli.command(&format!("group wait {id}")));
    run(&mut cli.worker("--until-empty", r#"test "$1" = good"#)).exits(3);
    waiter.finish().exits(3).says("1 of 2 done, 1 dead");
    assert_eq!(
        cli.db.value::<String>("SELECT string_agg(state, ' ' ORDER BY id) FROM pgwake.tasks"),
        "dead ready scheduled"
    );
    assert!(cli.ok(&format!("group failures {id}")).contains("bad"));
    let shown = cli.run(&format!("group show {id} --json")).exits(0).json().remove(0);
    assert_eq!([&shown["name"], &shown["dead"], &shown["succeeded"]], [&json!("import"), &json!(1), &json!(false)]);
    assert_eq!(
        [cli.ok("group list --json"), cli.ok("group list --all --json")].map(|list| list.lines().count()),
        [0, 1]
    );

    cli.run(&format!("group retry {id}")).exits(0).says("retried 1 task");
    run(&mut cli.worker("--until-empty", "true")).exits(0);
    cli.run(&format!("group wait {id}")).exits(0);
    assert!(cli.ok(&format!("group show {id}")).contains("2 of 2 done"));
}

#[test]
fn a_cancelled_group_takes_no_more_members() {
    let cli = Cli::new();
    let id = open(&cli, "");
    cli.ok(&format!("enqueue q a b --group {id}"));
    cli.run(&format!("group cancel {id}")).exits(0).says("cancelled 2 tasks");
    cli.run(&format!("group wait {id}")).exits(4);
    cli.run(&format!("enqueue q c --group {id}")).exits(1).says("was cancelled");
}

#[test]
fn a_wrong_id_is_named_and_a_name_cannot_steer_the_terminal() {
    let cli = Cli::new();
    for command in ["close", "show", "wait", "cancel", "retry", "failures"] {
        cli.run(&format!("group {command} 404")).exits(1).says("the id is wrong");
        cli.run(&format!("group {command} first")).exits(2).says("is not a group id");
    }
    let id = open(&cli, "--name \x1b[2J");
    assert!(!(cli.ok("group list") + &cli.ok(&format!("group show {id}"))).contains('\x1b'));
}

#[test]
fn nothing_hangs_behind_a_failed_group_and_the_follower_reads_the_results() {
    let cli = Cli::new();
    let (first, second) = (open(&cli, ""), open(&cli, ""));
    cli.ok(&format!("enqueue q good bad --max-attempts 1 --group {first}"));
    cli.ok(&format!("enqueue next bind --after-group {first} --group {second}"));
    [first, second].iter().for_each(|id| drop(cli.ok(&format!("group close {id}"))));
    let (follower, waiter) = ("work next --until-empty -- printenv PGWAKE_AFTER_GROUP", format!("group wait {second}"));
    let waiting = [follower, &waiter].map(|command| start(&mut cli.command(command)));
    run(&mut cli.worker("--until-empty", r#"echo "$1"; test "$1" = good"#)).exits(3);
    waiting.into_iter().for_each(|command| drop(command.finish().exits(3).says("failed")));
    assert_eq!(cli.ok("group list --all").matches("(failed)").count(), 2);

    cli.ok(&format!("group retry {first}"));
    run(&mut cli.worker("--until-empty", "echo mended")).exits(0);
    assert_eq!(cli.ok(follower), format!("{first}\n"));
    assert_eq!(cli.ok(&format!("group results {first}")), "good\nmended\n");
    cli.ok(&waiter);
}

#[test]
fn what_cancels_a_follower_says_so() {
    for command in ["group cancel GROUP", "delete MEMBER"] {
        let cli = Cli::new();
        let id = open(&cli, "");
        let member = cli.enqueue(&format!("bad --max-attempts 1 --group {id}"));
        cli.ok(&format!("enqueue next publish --after-group {id}"));
        cli.ok(&format!("group close {id}"));
        run(&mut cli.worker("--until-empty", "false")).exits(3);
        let command = command.replace("GROUP", &id.to_string()).replace("MEMBER", &member.to_string());
        cli.run(&command).exits(0).says("1 task following it");
        assert_eq!(cli.db.count("tasks WHERE queue = 'next' AND state = 'cancelled'"), 1);
    }
}
