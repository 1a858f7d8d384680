//! A database that release 0.1.0 installed, and clients of either release.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use pgwake::crossbeam_channel::{Receiver, Sender, unbounded};
use pgwake::postgres::types::FromSqlOwned;
use pgwake::postgres::{self, NoTls};
use pgwake::{Broker, BrokerBuilder};

use crate::client::{self, Link};
use crate::support::server::Server;
use crate::support::{LONG, eventually};

/// Returns a file that `./dev old-release` has put in the target directory.
fn old_release(file: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("release-0.1.0");
    let built_from = std::fs::read_to_string(directory.join("client.rs")).unwrap_or_default();
    assert!(built_from == include_str!("client.rs"), "release 0.1.0 is not built; run ./dev old-release");
    directory.join(file)
}

#[derive(Clone, Copy, Debug)]
pub enum Release {
    Old,
    New,
}

/// A database at format 1, with the roles and grants of release 0.1.0's manual.
pub struct Database {
    url: String,
}

impl Database {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let (name, mut admin) = (format!("upgrade_{}", COUNT.fetch_add(1, Relaxed)), Server::shared().client());
        // Roles belong to the server, where another test may have made them or be making them.
        let roles = "DO $$ BEGIN
            CREATE ROLE migrator LOGIN; CREATE ROLE producer LOGIN; CREATE ROLE worker LOGIN; CREATE ROLE operator LOGIN;
        EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$";
        admin.batch_execute(roles).unwrap();
        admin.batch_execute(&format!("CREATE DATABASE {name}")).unwrap();

        let database = Self { url: format!("{}?dbname={name}", Server::shared().url()) };
        let manual = std::fs::read_to_string(old_release("source/docs/operations.md")).unwrap();
        let statements = |start: &str| String::from_iter(manual.lines().filter(|line| line.starts_with(start)));
        database.execute(&statements("CREATE SCHEMA pgwake"));
        database.start(Release::Old, "migrate").finish();
        database.execute(&statements("GRANT "));
        assert_eq!(database.format(), 1);
        database
    }

    pub fn url(&self, role: &str) -> String {
        format!("{}&user={role}", self.url)
    }

    pub fn client(&self, role: &str) -> postgres::Client {
        postgres::Client::connect(&self.url(role), NoTls).unwrap()
    }

    /// Configures a broker of today's library.
    pub fn builder(&self, role: &str) -> BrokerBuilder {
        Broker::builder(&self.url(role))
    }

    pub fn migrate(&self) {
        self.builder("migrator").connect().unwrap().migrate().unwrap();
        assert!(self.format() > 1);
    }

    /// Migrates in a transaction that commits only once statements with all these texts are waiting for its locks.
    pub fn migrate_while_calls_wait(&self, start_calls: impl FnOnce(), statements: &[&str]) {
        let mut client = self.client("migrator");
        let mut transaction = client.transaction().unwrap();
        transaction.batch_execute(&self.builder("migrator").connect_lazy().unwrap().migration_sql()).unwrap();
        start_calls();
        let mut admin = self.client("postgres");
        let sql = "SELECT bool_and(EXISTS (
                       SELECT FROM pg_stat_activity
                       WHERE datname = current_database() AND wait_event_type = 'Lock' AND strpos(query, text) > 0))
                   FROM unnest($1::text[]) text";
        eventually("the calls wait", || admin.query_one(sql, &[&statements]).unwrap().get(0));
        transaction.commit().unwrap();
        assert!(self.format() > 1);
    }

    pub fn format(&self) -> i32 {
        self.value("SELECT version FROM pgwake.schema_version()")
    }

    pub fn execute(&self, sql: &str) {
        self.client("postgres").batch_execute(sql).unwrap();
    }

    pub fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.client("postgres").query_one(sql, &[]).unwrap().get(0)
    }

    /// Runs release 0.1.0's command, and returns its standard output. It must succeed.
    pub fn old_command(&self, role: &str, arguments: &str) -> String {
        let mut command = Command::new(old_release("pgwake"));
        command.env_clear().env("PATH", "/usr/bin:/bin").env("DATABASE_URL", self.url(role));
        let output = command.args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Starts one of the actions of `client.rs`.
    pub fn start(&self, release: Release, action: &'static str) -> Action {
        self.start_with(release, action, 0)
    }

    pub fn start_with(&self, release: Release, action: &'static str, number: usize) -> Action {
        let (output, lines) = unbounded();
        let runner = match release {
            Release::Old => {
                let mut command = Command::new(old_release("client"));
                command.args([action, &self.url, &number.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
                let mut child = command.spawn().unwrap();
                let stdout = BufReader::new(child.stdout.take().unwrap());
                std::thread::spawn(move || stdout.lines().try_for_each(|line| output.send(line.unwrap())));
                Runner::Process(child)
            }
            Release::New => {
                let (open, input) = unbounded();
                let link = Link { url: self.url.clone(), output, input };
                Runner::Thread(Some(open), std::thread::spawn(move || client::run(action, number, link)))
            }
        };
        Action { name: format!("{action} ({release:?})"), runner, lines, report: Report::default() }
    }
}

/// An action of `client.rs` that is under way. It ends by itself if the test's process does.
pub struct Action {
    name: String,
    runner: Runner,
    lines: Receiver<String>,
    report: Report,
}

enum Runner {
    Process(Child),
    Thread(Option<Sender<()>>, JoinHandle<anyhow::Result<()>>),
}

impl Action {
    /// Waits until the action reports `word` another `times` times from now, and returns the last value.
    pub fn await_more(&mut self, word: &str, times: usize) -> i64 {
        self.report.0.extend(self.lines.try_iter());
        self.await_total(word, self.report.values(word).len() + times)
    }

    /// Waits until the action has reported `word` this many times in all, and returns the last value.
    pub fn await_total(&mut self, word: &str, times: usize) -> i64 {
        let mut seen = self.report.values(word).len();
        while seen < times {
            let line = self.lines.recv_timeout(LONG).unwrap_or_else(|_| panic!("{} reports no {word}", self.name));
            seen += usize::from(line.split(' ').next() == Some(word));
            self.report.0.push(line);
        }
        self.report.values(word)[times - 1]
    }

    /// Tells the action to go on, or to stop if it has no end of its own.
    pub fn proceed(&mut self) {
        match &mut self.runner {
            Runner::Process(child) => child.stdin = None,
            Runner::Thread(open, _) => *open = None,
        }
    }

    /// Waits for the action's end. It must succeed.
    pub fn finish(mut self) -> Report {
        self.proceed();
        match self.runner {
            Runner::Process(mut child) => assert!(child.wait().unwrap().success(), "{} failed", self.name),
            Runner::Thread(_, thread) => thread.join().unwrap().expect(&self.name),
        }
        self.report.0.extend(self.lines);
        self.report
    }
}

/// The lines that actions reported. Each is a word and a number.
#[derive(Default)]
pub struct Report(Vec<String>);

impl Report {
    pub fn add(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Returns the numbers that were reported with `word`, in order of arrival.
    pub fn values(&self, word: &str) -> Vec<i64> {
        self.0.iter().filter_map(|line| line.strip_prefix(word)?.strip_prefix(' ')?.parse().ok()).collect()
    }

    pub fn max(&self, word: &str) -> i64 {
        self.values(word).into_iter().max().unwrap()
    }

    #[track_caller]
    pub fn assert_each_sent_task_ran_once(&self) {
        let [sent, ran] = ["sent", "ran"].map(|word| {
            let mut ids = self.values(word);
            ids.sort_unstable();
            ids
        });
        let first_difference = sent.iter().zip(&ran).find(|(sent, ran)| sent != ran);
        assert!(
            sent == ran,
            "{} were sent and {} ran; they first differ at {first_difference:?}",
            sent.len(),
            ran.len()
        );
    }
}
