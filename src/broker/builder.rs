//! A broker's options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::handle::Broker;
use crate::backoff::Backoff;
use crate::bounds::{check_count, check_span};
use crate::db::{Connector, Dialer, Pool, StuckThreads, Target};
use crate::error::Result;
use crate::store::{Schema, Store};
use crate::task::{EnqueueHook, Envelope};
use crate::wake::{Notifier, NotifierOptions};

/// The options of a [`Broker`]. They are checked by [`connect`](Self::connect).
///
/// # Example
///
/// ```no_run
/// let broker = pgwake::Broker::builder("postgres://pooler:6432/app")
///     .listener_url("postgres://primary:5432/app")
///     .schema("jobs")
///     .connect()?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct BrokerBuilder {
    url: String,
    listener_url: Option<String>,
    connector: Option<Connector>,
    enqueue_hooks: Vec<EnqueueHook>,
    schema: String,
    listen: bool,
    poll_backoff: Backoff,
    safety_poll: Duration,
    listener_check: Duration,
    max_connections: usize,
    idle_timeout: Duration,
    timeout: Duration,
    grace: Duration,
}

impl Broker {
    /// Connects with the default options. See [`BrokerBuilder::connect`].
    ///
    /// `url` is what `psql` takes: a URL or `key=value` pairs, completed by the `PG*` variables.
    ///
    /// # Errors
    ///
    /// A bad connection string, or a server that refuses for good, as for a wrong password.
    pub fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect()
    }

    /// Returns a builder, for a broker with other options.
    pub fn builder(url: &str) -> BrokerBuilder {
        BrokerBuilder {
            url: url.into(),
            listener_url: None,
            connector: None,
            enqueue_hooks: Vec::new(),
            schema: "pgwake".into(),
            listen: true,
            poll_backoff: Backoff::default(),
            safety_poll: Duration::from_secs(30),
            listener_check: Duration::from_secs(20),
            max_connections: 8,
            idle_timeout: Duration::from_secs(60),
            timeout: Duration::from_secs(30),
            grace: Duration::from_secs(1),
        }
    }
}

impl BrokerBuilder {
    /// The schema that holds the queues, which should hold nothing else. The default is `pgwake`.
    ///
    /// Its name has 1 to 63 bytes. The parameter `schema` of a Prisma URL does not set it.
    pub fn schema(self, schema: &str) -> Self {
        Self { schema: schema.into(), ..self }
    }

    /// A direct connection for the listener, when the main URL leads to a transaction pooler.
    pub fn listener_url(self, url: &str) -> Self {
        Self { listener_url: Some(url.into()), ..self }
    }

    /// Whether to listen for notifications, or only to poll. The default is `true`.
    pub fn listen(self, listen: bool) -> Self {
        Self { listen, ..self }
    }

    /// How to poll while not listening. The default goes from 200 ms to 2 s.
    pub fn poll_backoff(self, poll_backoff: Backoff) -> Self {
        Self { poll_backoff, ..self }
    }

    /// How often to poll while listening, for work that came with no notification. The default is 30 s.
    pub fn safety_poll(self, interval: Duration) -> Self {
        Self { safety_poll: interval, ..self }
    }

    /// How often to check that notifications still reach the listener. The default is 20 s, and a check takes
    /// up to 6 s to fail.
    pub fn listener_check(self, interval: Duration) -> Self {
        Self { listener_check: interval, ..self }
    }

    /// The most connections for statements. The default is 8. The listener has one more.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// When the last idle connection closes. The default is 60 s. The others close after at most 10 s.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// The timeout of the calls that take none, retries included. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a call may run past its timeout, for a statement in flight. The default is 1 s.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Opens connections with this closure, for your own TLS or for passwords that rotate.
    ///
    /// It is given the settings for one host at a time, on a thread of ours. The driver's errors are
    /// classified as usual, and any other counts as transient. Checking certificates is then its job.
    ///
    /// # Example
    ///
    /// ```no_run
    /// use pgwake::postgres::NoTls;
    ///
    /// let broker = pgwake::Broker::builder("postgres://app@localhost/app")
    ///     .connector(|config| Ok(config.clone().password(std::fs::read("/run/secrets/db")?).connect(NoTls)?))
    ///     .connect()?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn connector<F>(self, connector: F) -> Self
    where
        F: Fn(&postgres::Config) -> Result<postgres::Client, Box<dyn std::error::Error + Send + Sync>>,
        F: Send + Sync + 'static,
    {
        Self { connector: Some(Arc::new(connector)), ..self }
    }

    /// Adds the headers that `hook` returns to every task of this broker, such as the current trace context.
    /// [`around`](crate::PoolBuilder::around) is its twin for handlers.
    ///
    /// It runs on the calling thread when a task is addressed to a queue: in every enqueue, and in
    /// [`envelope`](crate::Queue::envelope) for a follow-up or a group's member. A header that the task has, or got from
    /// an earlier hook, stays. The ticks of a stored schedule are made by the database, and get no such headers.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # fn current_trace() -> Option<String> { None }
    /// let broker = pgwake::Broker::builder("postgres://localhost/app")
    ///     .on_enqueue(|_| current_trace().map(|trace| ("traceparent", trace)))
    ///     .connect()?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn on_enqueue<H, N, V>(mut self, hook: impl Fn(&Envelope) -> H + Send + Sync + 'static) -> Self
    where
        H: IntoIterator<Item = (N, V)>,
        N: Into<String>,
        V: Into<String>,
    {
        let owned =
            move |task: &Envelope| hook(task).into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        self.enqueue_hooks.push(Arc::new(owned));
        self
    }

    /// Makes the broker, and tries the server once, for at most the [grace](Self::grace).
    ///
    /// A server that is down is no error, so a service can start before its database: there is a
    /// warning in the log, and each later call tries again. [`Broker::health`] fails if the server is down.
    ///
    /// # Errors
    ///
    /// A bad option or connection string, or a server that refuses for good, as for a wrong password.
    pub fn connect(self) -> Result<Broker> {
        let broker = self.connect_lazy()?;
        broker.try_server()?;
        Ok(broker)
    }

    /// Makes the broker without touching the network.
    ///
    /// # Errors
    ///
    /// A bad option or connection string.
    pub fn connect_lazy(self) -> Result<Broker> {
        let schema = Schema::new(&self.schema)?;
        self.poll_backoff.check("poll_backoff")?;
        check_count("max_connections", self.max_connections, 1000)?;
        check_span("safety_poll", self.safety_poll)?;
        check_span("listener_check", self.listener_check)?;
        check_span("idle_timeout", self.idle_timeout)?;
        check_span("timeout", self.timeout)?;
        check_span("grace", self.grace)?;

        let stuck = Arc::new(StuckThreads::default());
        let dialer = |field: &str, url: &str| {
            let dialer =
                Target::parse(url).and_then(|target| Dialer::new(target, self.connector.clone(), stuck.clone()));
            dialer.map_err(|error| error.context(format_args!("cannot use {field}")))
        };
        let main = dialer("the connection string", &self.url)?;
        let listener =
            self.listener_url.as_ref().map_or_else(|| Ok(main.clone()), |url| dialer("listener_url", url))?;
        let pool = Arc::new(Pool::new(main, self.max_connections, self.idle_timeout));
        let notifier = Notifier::new(NotifierOptions {
            channel: schema.name.to_string(),
            dialer: self.listen.then_some(listener),
            pool: pool.clone(),
            check_every: self.listener_check,
            safety_poll: self.safety_poll,
        });
        let store = Store::new(schema, pool, self.enqueue_hooks, self.timeout, self.grace);
        Ok(Broker::new(Context::new(store, notifier, self.poll_backoff)))
    }
}

/// Leaves out the connection strings, which may hold passwords.
impl fmt::Debug for BrokerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerBuilder")
            .field("schema", &self.schema)
            .field("listen", &self.listen)
            .finish_non_exhaustive()
    }
}
