//! What all commands have in common.

use crate::harness::{Cli, Terminal, run, start, start_with};
use crate::support::proxy::Proxy;

#[test]
fn a_flag_beats_database_url_which_beats_the_pg_variables() {
    let cli = Cli::new();
    let (url, port) = (cli.db.server.url(), cli.db.server.port().to_string());
    let variables = [("PGHOST", "127.0.0.1"), ("PGPORT", &port), ("PGUSER", "postgres")];
    run(cli.command("enqueue q a").env_remove("DATABASE_URL").envs(variables)).exits(0);
    run(cli.command("enqueue q b").env("PGDATABASE", "missing")).exits(0);
    run(cli.command(&format!("enqueue q c --database-url {url}")).env("DATABASE_URL", "nonsense")).exits(0);
    run(cli.command(&format!("--schema {} enqueue q d", cli.db.schema)).env("PGWAKE_SCHEMA", "missing")).exits(0);
    assert_eq!(cli.payloads(), [b"a", b"b", b"c", b"d"]);
}

#[test]
fn wrong_usage_exits_with_2_and_prints_no_data() {
    let cli = Cli::new();
    for arguments in [
        "",
        "frobnicate",
        "enqueue q",
        "enqueue q x --file -",
        "enqueue q x -0",
        "enqueue q x --delay soon",
        "enqueue q x --delay 1s --at 2031-01-01",
        "enqueue q x --max-attempts 0",
        "work q",
        "work q -j 0 -- true",
        "work q --lease 0 -- true",
        "work q -- {}",
        "work q -- echo {2}",
        "work q -- echo ::: a",
        "work q --halt 2 -- true",
        "enqueue q x --delay 1M",
        "enqueue q x --delay 1,000s",
        "enqueue q x --delay 99999999999",
        "enqueue q x --at 0031-05-17",
        "enqueue q x --delay 2h --expires-in 1h",
        "enqueue q x --header a=1 --header a=2",
        "enqueue q x --local=",
        "limit q --rate 5/M",
        "purge q --yes --until 2024",
        "list --since 1h --until 2h",
        "list q --state lost",
        "purge q --yes --state running",
        "retry",
        "retry 1 --queue q",
        "show one",
    ] {
        let ended = cli.run(arguments).exits(2);
        assert!(ended.stdout.is_empty() && !ended.stderr.is_empty(), "{arguments}");
    }
}

#[test]
fn a_mistyped_time_zone_is_not_taken_for_utc() {
    run(Cli::new().command("enqueue q x --at 2031-05-17T09:00").env("TZ", "Europe/Pariss"))
        .exits(2)
        .says("TZ names no");
}

#[test]
fn a_queue_of_which_nothing_is_known_is_not_an_empty_one() {
    let cli = Cli::new();
    let id = cli.enqueue("x");
    cli.run(&format!("purge {id} --yes")).exits(1).says("not a task's id");
    for command in ["stats", "stats --jobs", "list", "purge --yes", "retry --queue", "cancel --yes --queue", "resume"] {
        assert_eq!(cli.run(&format!("{command} typo")).exits(1).says("nothing is known of queue \"typo\"").stdout, "");
    }
    cli.run("work typo --until-empty -- true").exits(0).says("nothing is known");
    cli.run("pause early").exits(0).says("nothing is known");
    cli.ok("schedule set nightly scheduled x --every 1d");
    cli.ok("work q --until-empty -- true");
    for known in ["q", "early", "scheduled"] {
        assert_eq!(cli.run(&format!("stats {known}")).exits(0).stderr, "");
    }
}

#[test]
fn one_shot_commands_give_up_on_a_server_that_is_down() {
    let cli = Cli::new();
    let proxy = Proxy::start(cli.db.server.port());
    proxy.refuse();
    let commands = ["migrate", "enqueue q x", "enqueue q --file -", "wait 1", "stats --watch", "list q", "cancel 1"];
    for running in commands.map(|command| start(cli.command(command).env("DATABASE_URL", proxy.url()))) {
        running.finish().exits(1).says(&format!("cannot connect to 127.0.0.1:{}", proxy.port()));
    }
}

#[test]
fn a_password_never_shows() {
    let cli = Cli::new();
    let port = cli.db.server.port();
    let url = format!("postgres://stranger:hunter2@127.0.0.1:{port}/postgres");
    let commands = [
        "--help".into(),
        "work --help".into(),
        "completions bash".into(),
        "doctor".into(),
        "stats".into(),
        "work q -- true".into(),
        format!("{url} stats"),
        format!("doctor {url}"),
        format!("show {url}"),
        format!("stats --database-uri={url}"),
        format!("stats --database-url {url}?sslmode=maybe"),
        format!("stats --database-url postgres://u:hunter2@127.0.0.1:x{port}"),
        "doctor password=hunter2".into(),
    ];
    for command in commands {
        let ended = run(cli.command(&command).env("DATABASE_URL", &url).env("PGWAKE_LISTENER_URL", &url));
        let printed = ended.stdout + &ended.stderr;
        assert!(!printed.is_empty() && !printed.contains("hunter2"), "{command}: {printed}");
    }
}

#[test]
fn stored_text_cannot_steer_a_terminal() {
    let cli = Cli::new();
    let text = "\x1b[2J\u{9b}\x07\u{202e}";
    let task = pgwake::NewTask::new(text).keep(crate::support::NEVER).max_attempts(1);
    let queue = cli.db.broker.keyed_queue(text).unwrap();
    let [done, dead] = [(); 2].map(|()| queue.enqueue(text, task.clone()).unwrap().id());
    let mut worker = cli.command(&format!("work {text} --keyed --until-empty -- sh -c"));
    worker.arg(format!("cat; echo $PGWAKE_KEY >&2; [ $PGWAKE_TASK_ID = {done} ]"));

    let mut commands = vec![(worker, 3)];
    for (command, status) in [
        ("stats".into(), 0),
        (format!("list {text}"), 0),
        (format!("show {done}"), 0),
        (format!("show {dead}"), 0),
        (format!("wait {done}"), 0),
        (format!("wait {dead}"), 3),
    ] {
        commands.extend([(cli.command(&format!("{command} --json")), status), (cli.command(&command), status)]);
    }
    for (command, status) in commands {
        let screen = Terminal::start(command).finish(status);
        assert!(screen.contains("[2J") && !screen.contains("\x1b[2J"), "{screen:?}");
        assert!(!screen.contains(['\u{9b}', '\x07', '\u{202e}']), "{screen:?}");
    }
    assert_eq!(cli.ok(&format!("wait {done}")), text);
    assert_eq!(cli.run(&format!("show {done} --json")).json()[0]["payload"], text);
}

#[test]
fn colour_is_for_terminals_and_honours_no_color() {
    let cli = Cli::new();
    for arguments in ["stats", "doctor", "--help"] {
        assert!(Terminal::start(cli.command(arguments)).finish(0).contains('\x1b'), "{arguments}");
        let mut plain = cli.command(arguments);
        plain.env("NO_COLOR", "1");
        assert!(!(Terminal::start(plain).finish(0) + &cli.ok(arguments)).contains('\x1b'), "{arguments}");
    }
}

#[test]
fn a_closed_pipe_is_quiet() {
    let cli = Cli::new();
    for command in ["enqueue q x", "list q", "list q --json", "stats --watch", "migrate --print", "completions zsh"] {
        let (_, writer) = std::io::pipe().unwrap();
        let running = start_with(&mut cli.command(command), |command| _ = command.stdout(writer));
        assert_eq!(running.finish().exits(0).stderr, "", "{command}");
    }
}

#[test]
fn completions_are_a_script_that_the_shell_takes() {
    let cli = Cli::new();
    let script = "source <(pgwake completions bash); COMP_WORDS=(pgwake enq) COMP_CWORD=1; _pgwake pgwake enq pgwake
                  echo $COMPREPLY";
    assert_eq!(run(cli.program("bash").args(["-c", script])).exits(0).stdout, "enqueue\n");
}

fn flags(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_lowercase() && c != '-').filter(|word| word.starts_with("--") && word.len() > 3)
}

#[test]
fn the_manual_names_every_command_and_only_flags_that_exist() {
    let (cli, reference) = (Cli::new(), include_str!("../../docs/cli.md"));
    let mut help = cli.ok("--help");
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands = commands.filter_map(|line| line.split_whitespace().next()).filter(|&name| name != "help");
    let commands = Vec::from_iter(commands.map(String::from));
    assert!(commands.iter().any(|command| command == "completions"));
    for command in commands {
        assert!(reference.contains(&format!("`pgwake {command}`")), "{command}");
        help += &cli.ok(&format!("{command} --help"));
    }
    help += &cli.ok("schedule set --help");

    let pages = [reference, include_str!("../../docs/monitoring.md"), include_str!("../../docs/schedules.md")];
    for flag in pages.into_iter().flat_map(flags).filter(|flag| !flag.starts_with("---")) {
        assert!(flags(&help).any(|known| known == flag), "{flag}");
    }
}

#[test]
fn the_long_help_adds_details_to_the_short_one() {
    let cli = Cli::new();
    let [short, long] = ["run -h", "run --help"].map(|arguments| cli.ok(arguments));
    assert!(short.contains("Examples:") && !short.contains("Repeating a run:"), "{short}");
    assert!(long.contains("Examples:") && long.contains("Repeating a run:"), "{long}");
}
