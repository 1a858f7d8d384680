//! Runs a test in a process of its own, where the environment, the log and the threads are all its own.

use std::process::Command;

use parking_lot::Mutex;

use super::server::Server;

const PORT: &str = "PGWAKE_TEST_PORT";

/// Runs `body`, a closure written directly in a test, in a new process. It is given the shared server's port.
pub fn alone(body: impl FnOnce(u16)) {
    alone_with(|_| Server::shared().port(), body);
}

/// The same, after `prepare` has set up the process and chosen the port.
pub fn alone_with<F: FnOnce(u16)>(prepare: impl FnOnce(&mut Command) -> u16, body: F) {
    if let Ok(port) = std::env::var(PORT) {
        log::set_logger(&LOG).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        return body(port.parse().unwrap());
    }
    let test = std::any::type_name::<F>().split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    let mut command = Command::new(std::env::current_exe().unwrap());
    let port = prepare(&mut command);
    let output = command.args(["--exact", test]).env(PORT, port.to_string()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{text}{}", String::from_utf8_lossy(&output.stderr));
}

/// The library's log lines at exactly `level`.
pub fn logged(level: log::Level) -> Vec<String> {
    let lines = LOG.0.lock();
    let ours = lines.iter().filter(|line| line.level == level && line.is_ours);
    ours.map(|line| line.text.clone()).collect()
}

/// Everything that was logged, by the driver too.
pub fn whole_log() -> String {
    LOG.0.lock().iter().map(|line| format!("{}\n", line.text)).collect()
}

static LOG: Log = Log(Mutex::new(Vec::new()));

struct Log(Mutex<Vec<Line>>);

struct Line {
    level: log::Level,
    is_ours: bool,
    text: String,
}

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let is_ours = record.target().starts_with("pgwake");
        self.0.lock().push(Line { level: record.level(), is_ours, text: record.args().to_string() });
    }

    fn flush(&self) {}
}
