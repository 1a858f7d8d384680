//! A worker among many, which shares its polls with the others. The tests play those others.

use fallible_iterator::FallibleIterator;
use pgwake::crossbeam_channel::{Receiver, unbounded};
use pgwake::{NewTask, Task, Worker};

use crate::support::db::Db;
use crate::support::proxy::Proxy;
use crate::support::{LONG, eventually, ms};

const REPORT: &str = "pg_notify($1, $2)";

struct Rival<'a> {
    db: &'a Db<'a>,
    proxy: Proxy,
    runs: Receiver<()>,
    _worker: Worker,
}

impl<'a> Rival<'a> {
    /// Starts a worker that finds this many others in the list of workers.
    fn among(db: &'a Db<'a>, others: usize) -> Self {
        db.execute(&format!(
            "INSERT INTO pgwake.heartbeat
             SELECT n, now(), now() + '1 hour', 1, 0, true, 'other', '', NULL, '{{q}}', '{{}}' FROM generate_series(1, {others}) n"
        ));
        let ((proxy, broker), (ran, runs)) = (db.behind_proxy(), unbounded());
        let _worker = Worker::builder(&broker.queue("q").unwrap()).start(move |_: &Task| Ok(ran.send(())?)).unwrap();
        eventually("it is listed", || db.count("workers WHERE name <> 'other'") == 1);
        proxy.await_quiet();
        Self { db, proxy, runs, _worker }
    }

    fn notify(&self, payload: &str) {
        self.db.execute(&format!("NOTIFY {}, '{payload}'", self.db.schema));
    }

    /// Announces a task that another worker has taken, and waits for the poll.
    fn lose(&self) {
        let before = self.proxy.count(".poll(");
        self.notify("plain:q");
        eventually("it polls", || self.proxy.count(".poll(") > before);
        self.proxy.await_quiet();
    }

    fn reports(&self) -> usize {
        self.proxy.count(REPORT)
    }

    /// A worker leaves standby for the poll that follows its report, and then returns to it. A slow report may be seen
    /// only together with that poll, and one more loss would then make the worker report and leave standby again.
    fn go_on_standby(&self) {
        eventually("its last poll follows a report", || {
            self.lose();
            let mut sent = self.proxy.statements();
            sent.retain(|sql| sql.contains(".poll(") || sql.contains(REPORT));
            matches!(&sent[..], [.., before, _] if before.contains(REPORT))
        });
    }
}

#[test]
fn a_worker_that_keeps_losing_tells_the_others_when_the_next_work_is_due() {
    let db = Db::new();
    db.queue().enqueue(NewTask::new("later").delay(100 * LONG)).unwrap();
    let (rival, mut client) = (Rival::among(&db, 20), db.client());
    client.batch_execute(&format!("LISTEN {}", db.schema)).unwrap();
    rival.go_on_standby();
    let mut notifications = client.notifications();
    let report =
        notifications.timeout_iter(LONG).find(|sent| Ok(sent.payload().starts_with("empty:"))).unwrap().unwrap();
    let millis = report.payload().trim_start_matches("empty:").strip_suffix(":plain:q").unwrap().parse().unwrap();
    assert!((98 * LONG..=100 * LONG).contains(&ms(millis)), "{millis}");
}

#[test]
fn a_worker_on_standby_takes_work_that_nobody_else_takes_and_adopts_the_due_time_of_a_report() {
    let db = Db::new();
    let rival = Rival::among(&db, 20);
    rival.go_on_standby();
    db.queue().enqueue("announced").unwrap();
    rival.runs.recv_timeout(LONG).unwrap();

    // Settling a task ends a standby.
    eventually("it is settled", || db.count("tasks") == 0);
    rival.go_on_standby();
    db.queue().enqueue(NewTask::new("silent").notify(false)).unwrap();
    // A report is ignored while a poll is in flight, so it is repeated.
    eventually("the task runs", || (rival.notify("empty:0:plain:q"), rival.runs.recv_timeout(ms(500)).is_ok()).1);
}

#[test]
fn a_worker_among_a_few_reports_nothing() {
    let db = Db::new();
    let rival = Rival::among(&db, 7);
    (0..6).for_each(|_| rival.lose());
    assert_eq!(rival.reports(), 0);
}
