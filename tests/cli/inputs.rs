//! Tables, sweeps and `-n`, beside the real GNU parallel.

use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Cli, Ended, run, start};

/// Runs a shell's line with `input` on a pipe.
fn shell(cli: &Cli, input: &[u8], line: &str) -> Ended {
    cli.write("piped", input);
    run(cli.program("sh").args(["-c", &format!("cat piped | {line}")]))
}

#[test]
fn the_same_line_prints_the_same_as_in_gnu_parallel() {
    let cli = Cli::new();
    let paths = "in/a.b.wav\n/x y/it's\n.rc\n";
    let table = "name,file\nann,\"a, \"\"b\"\".txt\"\nbob,\"in/two\nlines.d\"\n";
    let cases = [
        (paths, "", "printf '[%s]' {} {.} {/} {//} {/.} {#} {1} {1/.}"),
        ("a\na\nb\n", "", "echo {#}"),
        (paths, "-j 1", "echo {%} {}"),
        ("", "", "echo ::: 0.1 0.01 ::: 16 32 ::: a b c"),
        ("", "-j 50%", "printf '[%s]' lr={1} {2/.} {} {#} ::: 0.1 '' ::: 'a b/c.d' '$x'"),
        ("", "--tag", "echo ::: a b ::: 1"),
        ("", "--header :", "echo {lr} {file/} {1} ::: lr 1 2 ::: file a/b"),
        ("", "-n 3", "echo {#} {} ::: a b ::: 1 2"),
        (paths, "-n 2", "printf '[%s]' {#} {/}"),
        (paths, "-n 2", "printf '[%s]'"),
        ("1\n2\n3\n4\n", "-n 2", "echo {2} {1} x{}y"),
        ("a, b ,c\nd,,f,g\n", "--colsep ,", "printf '[%s]' {3} {2} {}"),
        ("a b\tc/d.e\n", "--colsep '\\t'", "printf '[%s]' {2//} {1}"),
        ("a   b\nc d\n", "--colsep ' +'", "echo {2} {1}"),
        ("a|b\n", "--colsep '\\|'", "echo {2}"),
        ("a,1\nb,2\nc,3\nd,4\n", "--colsep , -n 2", "echo {4} {1}"),
        ("a,b\nc\0d,e\0", "--colsep , -0", "printf '[%s]' {2}"),
        ("x\ty\n1\t2\n", "--header :", "echo {y} {x}"),
        (table, "--csv", "printf '[%s]' {2} {1}"),
        (table, "--csv --header :", "printf '[%s]' {name} {file} {file/.} {#}"),
        ("a;b,c\n", "--csv --colsep ';'", "printf '[%s]' {2}"),
    ];
    for (input, options, command) in cases {
        // With -q, GNU parallel also takes the command as words, and not as a shell's script.
        let theirs = shell(&cli, input.as_bytes(), &format!("parallel --will-cite -q -k {options} {command}")).exits(0);
        let ours = shell(&cli, input.as_bytes(), &format!("pgwake run -k {options} -- {command}")).exits(0);
        assert!(!theirs.stdout.is_empty());
        assert_eq!(ours.stdout, theirs.stdout, "{options} {command}");
    }
    for script in ["echo {1} | wc -c; echo {2.}-$(( {#} * 2 ))", "for value in {}; do echo \"<$value>\"; done"] {
        let lists = "::: \"a  b;\\$x'\" ::: c.d e";
        let theirs = shell(&cli, b"", &format!("parallel --will-cite -k '{script}' {lists}")).exits(0);
        assert_eq!(
            shell(&cli, b"", &format!("pgwake run -k -- sh -c '{script}' {lists}")).exits(0).stdout,
            theirs.stdout
        );
    }
}

#[test]
fn a_table_gives_the_same_jobs_however_a_spreadsheet_saved_it() {
    let cli = Cli::new();
    let utf_16 =
        "\u{feff}name\tunit price\r\nZo\u{eb}\t1,5\r\n\"a\r\n\r\nb\"\t\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    for table in [
        &b"name,unit price\nZo\xc3\xab,\"1,5\"\n\"a\n\nb\",\n"[..],
        b"\xef\xbb\xbf\"name\",\"unit price\"\r\n\"Zo\xc3\xab\",\"1,5\"\r\n,\r\n\"a\r\n\r\nb\",\"\"",
        b"\n;\nname; unit price\nZo\xc3\xab;1,5\n\n\"a\n\nb\";\n;\n",
        b"sep=|\r\nname|unit price||\r\nZo\xc3\xab|1,5||\r\n\"a\n\nb\"|||\r\n",
        b"name,unit price\rZo\xc3\xab,\"1,5\"\r\"a\r\rb\",\r",
        &Vec::from_iter(utf_16),
    ] {
        let ended = shell(&cli, table, "pgwake run -k --csv --header -- printf '[%s]' {name} '{unit price}'").exits(0);
        assert_eq!(ended.stdout, "[Zo\u{eb}][1,5][a\n\nb][]", "{}", table.escape_ascii());
    }
}

#[test]
fn a_bad_table_is_refused_by_its_line_before_any_job_starts() {
    let cli = Cli::new();
    for (table, line, message) in [
        (
            &b"a,b\r\n\"1\r\n\",2\r\n\r\n3\r\n"[..],
            "--csv --header -- echo {a}",
            "line 5: it has 1 column, and line 1 has 2",
        ),
        (b"a,b\n1,2\n3,4,5\n", "--csv -- echo", "line 3: it has 3 columns"),
        (b"a,b\n1,2\n", "--csv -- echo {3}", "line 1: it has 2 columns, and the command has {3}"),
        (b"a b\nc\n", "--colsep ' ' -- echo {2}", "line 2: it has 1 column, and the command has {2}"),
        (
            b"\na,b\n1,2\n",
            "--csv --header -- echo {c}",
            "line 2: the command has {c}, but the header has only [\"a\", \"b\"]",
        ),
        (b"a,a\n1,2\n", "--csv --header -- echo {a}", "2 columns are named \"a\""),
        (b"a,b:c\n1,2\n", "--csv --header -- echo {a} {b:c}", "pass {2} as an argument"),
        (b"a\n1\n", "--header -- awk 'BEGIN { print \"{a}\" }'", "would stay text"),
        (b"Report,\na,b\n1,2\n", "--csv --header -- echo {1}", "remove any title"),
        (b"a,b\n1,\"2\n3,4\n", "--csv -- echo", "line 2: a quote is not closed"),
        (b"a;1,5\nb;2,5\n", "--csv -- echo", "2 columns at commas, or 2 columns at semicolons"),
        (b"a,b\n\"1,5\",2\n", "--colsep , -- echo", "line 2: a cell in quotes would be cut apart; add --csv"),
        (b"a,b\nZo\xeb,1\n", "--csv -- echo", "line 2: it is not UTF-8"),
        (b"1\n2\n3\n", "--file piped -n 2 -- echo {2}", "the command needs 2 values, and \"3\" has 1"),
    ] {
        assert_eq!(shell(&cli, table, &format!("pgwake run {line}")).exits(1).says(message).stdout, "", "{line}");
    }
}

#[test]
fn lists_that_cannot_fill_the_command_are_wrong_usage() {
    let cli = Cli::new();
    for line in [
        "-- echo ::: a :::",
        "-- ::: a",
        "-- echo {3} ::: a ::: b",
        "-- echo {0} ::: a",
        "-n 2 -- echo {2} ::: a b c",
        "--header -- echo {b} ::: a 1",
        "-- echo ::: a :::+ b",
        "-- echo :::: file",
        "--csv -- echo ::: a",
        "--csv --colsep ab -- echo",
        "--colsep || -- echo",
        "-n 0 -- echo",
    ] {
        assert_eq!(cli.run(&format!("run {line}")).exits(2).stdout, "", "{line}");
    }
}

#[test]
fn a_sweep_of_more_combinations_than_any_memory_holds_starts_at_once() {
    let cli = Cli::new();
    let running = start(&mut cli.command(&format!("run -j 1 -- echo {}", "::: 0 1 2 3 4 5 6 7 8 9 ".repeat(25))));
    running.await_output(&format!("{}1 0\n", "0 ".repeat(23)));
    assert!(running.peak_mebibytes() < 100);
}

#[test]
fn a_job_has_the_same_number_after_a_resume() {
    let cli = Cli::new();
    let command = || {
        let mut command = cli.command("run -j 1 -- sh -c");
        command.arg("echo {#} $PGWAKE_SEQ {} >> ran; echo {}").stdin(Stdio::piped());
        command
    };
    cli.enqueue("takes-the-first-id");
    let mut interrupted = start(&mut command());
    interrupted.child.stdin.as_mut().unwrap().write_all(b"a\nb\n").unwrap();
    interrupted.await_output("b\n");
    interrupted.signal(Signal::INT);
    interrupted.finish().exits(5);
    let mut resumed = start(&mut command());
    resumed.child.stdin.take().unwrap().write_all(b"a\nb\nc\n").unwrap();
    resumed.finish().exits(0);
    assert_eq!(cli.await_file("ran"), "1 1 a\n2 2 b\n3 3 c\n");
}

#[test]
fn a_process_that_joins_needs_no_header_but_must_know_that_there_are_columns() {
    let cli = Cli::new();
    let command = "-- sh -c 'echo {1} >> ran; [ {1} != bad ]'";
    shell(
        &cli,
        b"a,b\nbad,1\nx=y,2\n",
        &format!("pgwake run --name t -j 1 --halt soon,fail=1 --csv --header {command}"),
    )
    .exits(5);
    shell(&cli, b"", &format!("pgwake run --name t --join {command}")).exits(1).says("table options");
    shell(&cli, b"", &format!("pgwake run --name t --join --header {command}")).says("1 done");
    assert_eq!(cli.await_file("ran"), "bad\nx=y\n");
}
