//! The example programs, run as processes. `cargo test` builds them; with `--test`, add `--examples`.

use std::process::Command;

use pgwake::postgres::{Client, NoTls};

use crate::support::server::Server;

/// A database of its own, since the examples use the default schema.
struct Site {
    url: String,
    client: Client,
}

impl Site {
    fn new(name: &str) -> Self {
        Server::shared().client().batch_execute(&format!("CREATE DATABASE {name}")).unwrap();
        let url = format!("{}?dbname={name}", Server::shared().url());
        Self { client: Client::connect(&url, NoTls).unwrap(), url }
    }

    fn command(&self, example: &str) -> Command {
        let mut command = program(example);
        command.env("DATABASE_URL", &self.url);
        command
    }

    fn count(&mut self, from: &str) -> i64 {
        self.client.query_one(&format!("SELECT count(*) FROM {from}"), &[]).unwrap().get(0)
    }
}

fn program(example: &str) -> Command {
    Command::new(std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(example))
}

fn stdout_of(command: &mut Command) -> String {
    let output = command.output().expect("the example is not built");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[cfg(feature = "json")]
fn every_order_completes_and_every_step_happens_once_although_workers_are_killed() {
    use crate::support::{eventually, ms};

    let kill = |mut child: std::process::Child| _ = child.kill().and_then(|()| child.wait()).unwrap();
    let mut site = Site::new("workflow");
    stdout_of(site.command("workflow").args(["start", "200"]));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut workers = [0; 3].map(|_| site.command("workflow").arg("work").spawn().unwrap());
    // The kills follow the progress, so they land in mid-work on a machine of any speed.
    for steps in (20..400).step_by(40) {
        eventually("the orders advance", || site.count("example_request") >= steps);
        std::thread::sleep(ms(rng.u64(..10)));
        kill(std::mem::replace(&mut workers[rng.usize(..3)], site.command("workflow").arg("work").spawn().unwrap()));
    }
    assert!(workers.iter_mut().all(|worker| worker.wait().unwrap().success()));
    let requests =
        ["charge", "ship", "refund"].map(|action| site.count(&format!("example_request WHERE action = '{action}'")));
    let orders =
        ["shipped", "refunded"].map(|outcome| site.count(&format!("example_order WHERE outcome = '{outcome}'")));
    assert_eq!((requests, orders), ([200, 200, 20], [180, 20]));
    assert_eq!([site.count("pgwake.tasks"), site.count("pgwake.step")], [0, 0]);
}

#[test]
#[cfg(feature = "local")]
fn the_tracing_example_carries_its_context_into_the_handlers_span() {
    let output = stdout_of(&mut program("tracing"));
    let line = output.lines().find(|line| line.contains("mailing")).unwrap();
    assert!(line.contains("name=\"welcome\"") && line.contains("traceparent=\"00-4bf92f"), "{output}");
}

#[test]
#[cfg(feature = "json")]
fn the_service_handles_its_queues_and_stops_cleanly_on_sigterm() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::Stdio;

    use rustix::process::{Pid, Signal, kill_process};

    let mut site = Site::new("service");
    let mut service = site.command("service").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    service.stdin.as_mut().unwrap().write_all(b"ann@example.com\r\nann@example.com\n").unwrap();
    let mut lines = BufReader::new(service.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut handled = Vec::from_iter(lines.by_ref().take(2));
    handled.sort();
    assert_eq!(handled, [r#"told "example.com" of "ann@example.com""#, r#"welcomed "ann@example.com""#]);

    kill_process(Pid::from_child(&service), Signal::TERM).unwrap();
    assert_eq!(
        Vec::from_iter(lines),
        ["emails", "accounts", "webhooks"].map(|queue| format!("{queue}: 1 done, 0 still running"))
    );
    assert!(service.wait().unwrap().success());
    assert_eq!([site.count("pgwake.tasks"), site.count("pgwake.tasks WHERE job = 'reminder'")], [1, 1]);
    assert_eq!(site.count("example_account WHERE quota = 100"), 1);
}

#[test]
#[cfg(feature = "diesel")]
fn a_diesel_transaction_enqueues_and_acks() {
    let mut site = Site::new("diesel");
    assert_eq!(
        stdout_of(&mut site.command("diesel")),
        "bob@example.invalid was rolled back\nann@example.com was welcomed\n"
    );
    assert_eq!(site.count("pgwake.tasks"), 0);
}

#[cfg(feature = "local")]
#[test]
fn the_demo_counts_as_wc_does_and_leaves_no_schema() {
    let (mut site, directory) = (Site::new("demo"), tempfile::tempdir().unwrap());
    let write = |name: &str, text: &str| {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
    };
    (0..210).for_each(|n| write(&format!("many/{n}"), "one\r\ntwo\r\n"));
    [("odd \n name", "a\nno last newline"), ("empty", ""), (".git/ignored", "x\n")]
        .into_iter()
        .for_each(|(name, text)| write(name, text));
    let output = stdout_of(site.command("demo").arg(directory.path()));
    assert!(output.contains("421 lines in 212 files") && output.contains("median"), "{output}");
    assert_eq!(site.count("pg_namespace WHERE nspname LIKE 'pgwake%'"), 0);
}

#[cfg(all(feature = "local", feature = "cron"))]
#[test]
fn the_short_examples_run_on_a_server_of_their_own() {
    let [worker, keyed, cron, transaction] =
        ["worker", "keyed", "cron", "transaction"].map(|example| stdout_of(&mut program(example)));
    assert!(worker.contains("mailed bob@example.com on attempt 2\n") && worker.ends_with("3 done\n"), "{worker}");
    let events = keyed.lines().filter_map(|line| line.strip_prefix("order-2 was "));
    assert_eq!(Vec::from_iter(events), ["placed", "paid", "shipped"]);
    assert!(cron.contains("time to sweep the cache\n") && cron.lines().count() == 2, "{cron}");
    assert_eq!(transaction, "ann@example.com got a welcome credit\n");
}

#[cfg(feature = "local")]
#[test]
fn each_tenant_is_served_from_the_server_that_its_hash_names() {
    let mut lines =
        Vec::from_iter(stdout_of(&mut program("shards")).lines().map(|line| line.replace(" has the report of", "")));
    lines.sort();
    assert_eq!(lines, ["east acme", "east globex", "east hooli", "east initech", "west umbrella", "west wonka"]);
}

#[test]
fn the_tutorials_listings_make_up_its_example() {
    let page = include_str!("../../docs/tutorial.md");
    let listings = Vec::from_iter(page.split("```").filter_map(|block| block.strip_prefix("rust\n")));
    let (_comment, program) = include_str!("../../examples/tutorial.rs").split_once("\n\n").unwrap();
    assert_eq!(listings.join("\n"), program);
}
