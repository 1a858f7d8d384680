//! A schema of its own for each test.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use pgwake::postgres::types::FromSqlOwned;
use pgwake::postgres::{Client, GenericClient};
use pgwake::{Backoff, Broker, BrokerBuilder, Claim, KeyedQueue, Kind, Queue, WakeMode};

use super::proxy::Proxy;
use super::server::Server;
use super::{LONG, NEVER, eventually, ms};

/// A migrated schema, and a broker whose fallback polls are too slow to explain any wake-up.
pub struct Db<'a> {
    pub server: &'a Server,
    pub schema: String,
    pub broker: Broker,
    /// Connections for `execute` and `value`. A new one must compile the schema's functions, which is slow. They are
    /// kept only on the shared server, because tests stop the others.
    idle: Option<Mutex<Vec<Client>>>,
}

impl Db<'static> {
    pub fn new() -> Self {
        Self { idle: Some(Mutex::default()), ..Self::on(Server::shared()) }
    }
}

impl<'a> Db<'a> {
    pub fn on(server: &'a Server) -> Self {
        let db = Self::unmigrated(server);
        db.broker.migrate().unwrap();
        db
    }

    pub fn unmigrated(server: &'a Server) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let schema = format!("test_{}", COUNT.fetch_add(1, Relaxed));
        Self { broker: builder(&server.url(), &schema).connect_lazy().unwrap(), server, schema, idle: None }
    }

    /// Configures another broker like ours, which a test uses in place of another process.
    pub fn builder(&self) -> BrokerBuilder {
        self.builder_at(&self.server.url())
    }

    pub fn builder_at(&self, url: &str) -> BrokerBuilder {
        builder(url, &self.schema)
    }

    /// A recording proxy, and a broker that is listening through it.
    pub fn behind_proxy(&self) -> (Proxy, Broker) {
        let proxy = Proxy::start(self.server.port());
        let broker = self.builder_at(&proxy.url()).connect().unwrap();
        await_listening(&broker);
        proxy.record();
        // The listener receives its test notification before the statement that sent it has returned.
        proxy.await_quiet();
        (proxy, broker)
    }

    /// The plain queue `q`, which retries at once.
    pub fn queue(&self) -> Queue {
        self.broker.queue("q").unwrap().with_retry_backoff(Backoff::fixed(ms(1)))
    }

    /// The keyed queue `k`, which retries at once.
    pub fn keyed(&self) -> KeyedQueue {
        self.broker.keyed_queue("k").unwrap().with_retry_backoff(Backoff::fixed(ms(1)))
    }

    pub fn client(&self) -> Client {
        self.server.client()
    }

    /// Makes `pgwake.` stand for this schema.
    pub fn sql(&self, sql: &str) -> String {
        sql.replace("pgwake.", &format!("{}.", self.schema))
    }

    pub fn execute(&self, sql: &str) {
        self.with_client(|client| self.execute_in(client, sql));
    }

    fn with_client<T>(&self, run: impl FnOnce(&mut Client) -> T) -> T {
        let Some(idle) = &self.idle else { return run(&mut self.client()) };
        let kept = idle.lock().unwrap().pop();
        let mut client = kept.unwrap_or_else(|| self.client());
        let result = run(&mut client);
        client.batch_execute("RESET ROLE; RESET ALL").unwrap();
        idle.lock().unwrap().push(client);
        result
    }

    pub fn execute_in(&self, client: &mut impl GenericClient, sql: &str) {
        client.batch_execute(&self.sql(sql)).unwrap();
    }

    pub fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.with_client(|client| client.query_one(&self.sql(sql), &[]).unwrap().get(0))
    }

    /// The rows of a table or view, perhaps with a WHERE clause.
    pub fn count(&self, from: &str) -> i64 {
        self.value(&format!("SELECT count(*) FROM pgwake.{from}"))
    }

    /// Ends every lease now, as if its time had passed.
    pub fn expire_leases(&self) {
        self.execute(
            "UPDATE pgwake.work SET lease_until = pgwake.clock(), scan_at = least(scan_at, pgwake.clock()) WHERE token IS NOT NULL;
             UPDATE pgwake.turn SET at = pgwake.clock() WHERE leases IS NOT NULL OR is_blocked",
        );
    }

    /// Moves the schema's clock by an SQL interval, which may be negative. Nobody who sleeps is woken.
    pub fn move_clock(&self, by: &str) {
        if self.value("SELECT to_regclass('pgwake.test_clock') IS NULL") {
            self.execute(
                "CREATE TABLE pgwake.test_clock AS SELECT interval '0' AS shift;
                 CREATE OR REPLACE FUNCTION pgwake.clock() RETURNS timestamptz LANGUAGE plpgsql SECURITY DEFINER
                     AS 'BEGIN RETURN clock_timestamp() + (SELECT shift FROM pgwake.test_clock); END';
                 CREATE OR REPLACE FUNCTION pgwake.statement_clock() RETURNS timestamptz LANGUAGE plpgsql STABLE SECURITY DEFINER
                     AS 'BEGIN RETURN statement_timestamp() + (SELECT shift FROM pgwake.test_clock); END'",
            );
        }
        self.execute(&format!("UPDATE pgwake.test_clock SET shift = shift + interval '{by}'"));
    }

    /// Waits until some session is waiting for a lock that `holder` has.
    pub fn await_blocked_by(&self, holder: &mut impl GenericClient) {
        let pid: i32 = holder.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
        let sql = format!("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE {pid} = ANY (pg_blocking_pids(pid)))");
        let mut client = self.client();
        eventually("a session is blocked", || client.query_one(&sql, &[]).unwrap().get(0));
    }
}

fn builder(url: &str, schema: &str) -> BrokerBuilder {
    // The grace is long, so that a busy test machine does not fail a call that has no time to spare.
    Broker::builder(url).schema(schema).poll_backoff(Backoff::fixed(NEVER)).safety_poll(NEVER).grace(LONG)
}

pub fn await_listening(broker: &Broker) {
    eventually("the broker listens", || broker.wake_mode() == WakeMode::Listening);
}

/// Claims a task that is ready or soon will be, and fails if no wake-up announced it.
#[track_caller]
pub fn fetch<K: Kind>(queue: &Queue<K>) -> Claim<K> {
    let start = std::time::Instant::now();
    let Some(claim) = queue.fetch_blocking(LONG).unwrap() else { panic!("no work came: {:?}", queue.info()) };
    assert!(start.elapsed() < LONG, "only the last claim before the deadline found the work");
    claim
}

pub fn is_empty<K: Kind>(queue: &Queue<K>) -> bool {
    queue.fetch_blocking(Duration::ZERO).unwrap().is_none()
}

/// Starts `count` fetches, and returns once each one's thread is running.
pub fn fetchers<K: Kind>(queue: &Queue<K>, count: usize) -> Vec<JoinHandle<Claim<K>>> {
    let (started, starts) = crossbeam_channel::unbounded();
    let start = |_| {
        let (queue, started) = (queue.clone(), started.clone());
        std::thread::spawn(move || (started.send(()), fetch(&queue)).1)
    };
    let threads = (0..count).map(start).collect();
    starts.iter().take(count).for_each(drop);
    threads
}

/// Starts a fetch on another thread, and returns once `proxy` has seen its first claim and no further statement.
pub fn sleeper<K: Kind>(proxy: &Proxy, queue: &Queue<K>) -> JoinHandle<Claim<K>> {
    sleepers(proxy, queue, 1).remove(0)
}

pub fn sleepers<K: Kind>(proxy: &Proxy, queue: &Queue<K>, count: usize) -> Vec<JoinHandle<Claim<K>>> {
    let before = proxy.count(".poll(");
    let threads = fetchers(queue, count);
    eventually("a fetch claims", || proxy.count(".poll(") > before);
    proxy.await_quiet();
    threads
}

/// Waits until a listening broker's waiters on an empty queue sleep. Only then does a brief fetch send no claim.
pub fn await_asleep<K: Kind>(proxy: &Proxy, queue: &Queue<K>) {
    eventually("the waiters sleep", || {
        let before = proxy.count(".poll(");
        assert!(queue.fetch_blocking(ms(1)).unwrap().is_none());
        proxy.count(".poll(") == before
    });
}
