//! A handler that chooses another by each task's job name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::{Handler, catch_panic};
use super::failure::Failure;
#[cfg(feature = "json")]
use super::job::Job;
#[cfg(feature = "json")]
use super::per_thread::PerThread;
use crate::backoff::Backoff;
use crate::bounds::{MAX_NAME_BYTES, check_name, check_span};
use crate::broker::{Kind, Plain};
use crate::error::{Error, Result};
use crate::lease::Claim;
use crate::task::Message;
use crate::time::after;

/// A handler that passes each task to the route for its [job name](crate::NewTask::job_name).
///
/// A task with an unknown name, or with a payload that does not parse as its job, fails and is retried with
/// backoff. During a rolling deploy, a newer worker can therefore still run it.
///
/// On a keyed queue, the router passes a batch's messages to their routes one by one, and
/// [marks each as handled](Claim::mark_handled). The current one is the first of [`unhandled`](Claim::unhandled).
///
/// # Example
///
/// ```
/// use pgwake::{Handler, Router, Task};
///
/// let router = Router::new()
///     .raw("resize", |image: &[u8], _: &Task| Ok(println!("resizing {} bytes", image.len())))
///     .raw("ping", |_, task| Ok(task.set_result("pong")?));
///
/// let task = Task::detached_builder("").job_name("ping").build();
/// router.handle(&task).unwrap();
/// assert_eq!(task.result().unwrap(), b"pong");
/// ```
#[must_use]
pub struct Router<K: Kind = Plain> {
    routes: BTreeMap<String, Route<K>>,
    fallback: Option<Route<K>>,
    /// The first mistake in setting up the routes. A worker refuses to start with it.
    mistake: Option<Error>,
}

type RouteFn<K> = dyn Fn(&[u8], &Claim<K>) -> Result<(), Failure> + Send + Sync;

struct Route<K: Kind> {
    handler: Arc<RouteFn<K>>,
    timeout: Option<Duration>,
    backoff: Option<Backoff>,
}

impl<K: Kind> Router<K> {
    /// A router with no routes.
    pub fn new() -> Self {
        Self { routes: BTreeMap::new(), fallback: None, mistake: None }
    }

    /// Routes the tasks of one [`Job`] type to `handler`, under its name and its former names. `handler` gets the
    /// parsed payload. Needs the `json` feature.
    ///
    /// # Example
    ///
    /// ```
    /// use pgwake::{Job, Router, Task};
    ///
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct SendEmail { to: String }
    /// impl Job for SendEmail { const NAME: &'static str = "send_email"; }
    ///
    /// let jobs = Router::new().job(|email: SendEmail, task: &Task| Ok(println!("{}: {}", task.id(), email.to)));
    /// ```
    #[cfg(feature = "json")]
    pub fn job<J: Job + serde::de::DeserializeOwned>(
        self,
        handler: impl Fn(J, &Claim<K>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        let parsing = move |payload: &[u8], claim: &Claim<K>| match serde_json::from_slice(payload) {
            Ok(job) => handler(job, claim),
            Err(error) => Err(format!("this worker cannot parse the payload of job {:?}: {error}", J::NAME).into()),
        };
        let handler: Arc<RouteFn<K>> = Arc::new(parsing);
        std::iter::once(&J::NAME).chain(J::FORMER_NAMES).fold(self, |router, name| {
            router.route(name, Route { handler: handler.clone(), timeout: J::TIMEOUT, backoff: J::BACKOFF })
        })
    }

    /// As [`job`](Self::job), but also lends `handler` this thread's value of `state`. Needs the `json` feature.
    #[cfg(feature = "json")]
    pub fn job_with<J: Job + serde::de::DeserializeOwned, S: 'static>(
        self,
        state: &PerThread<S>,
        handler: impl Fn(J, &Claim<K>, &mut S) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        let state = state.clone();
        self.job(move |job, claim| state.with(|value| handler(job, claim, value)))
    }

    /// Routes the tasks whose job name is `name` to `handler`, which gets the payload as it is.
    pub fn raw(
        self,
        name: &str,
        handler: impl Fn(&[u8], &Claim<K>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.route(name, Route::plain(handler))
    }

    /// Routes to `handler` the tasks that have no job name, or a name with no route.
    pub fn fallback(self, handler: impl Fn(&[u8], &Claim<K>) -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        Self { fallback: Some(Route::plain(handler)), ..self }
    }

    fn route(mut self, name: &str, route: Route<K>) -> Self {
        let mut checked = check_name("a job's name", name, MAX_NAME_BYTES).and(route.check());
        if self.routes.insert(name.into(), route).is_some() {
            checked = Err(Error::invalid("it has two routes"));
        }
        self.mistake = self.mistake.or(checked.err().map(|error| error.context(format_args!("routing job {name:?}"))));
        self
    }

    fn route_for(&self, message: &Message) -> Result<&Route<K>, Failure> {
        message.job_name().and_then(|name| self.routes.get(name)).or(self.fallback.as_ref()).ok_or_else(|| {
            let known = Vec::from_iter(self.routes.keys());
            match message.job_name() {
                Some(name) => format!("this worker has no route for job {name:?}, only for {known:?}").into(),
                None => format!("the task has no job name, and this worker has routes only for {known:?}").into(),
            }
        })
    }
}

impl<K: Kind> Route<K> {
    fn plain(handler: impl Fn(&[u8], &Claim<K>) -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        Self { handler: Arc::new(handler), timeout: None, backoff: None }
    }

    fn check(&self) -> Result<()> {
        self.timeout.map_or(Ok(()), |timeout| check_span("TIMEOUT", timeout))?;
        self.backoff.map_or(Ok(()), |backoff| backoff.check("BACKOFF"))
    }

    fn run(&self, message: &Message, claim: &Claim<K>) -> Result<(), Failure> {
        let call = || (self.handler)(message.payload(), claim);
        let Some(backoff) = self.backoff else { return call() };
        // A panic is caught here, so that it gets the job's backoff too.
        catch_panic(call).map_err(|failure| match claim.lease().was_interrupted() {
            true => failure,
            false => failure.or_retry_after(backoff.delay(message.attempt().saturating_sub(1))),
        })
    }
}

impl<K: Kind> Handler<K> for Router<K> {
    fn handle(&self, claim: &Claim<K>) -> Result<(), Failure> {
        // A wrapper may have kept the worker from checking, and the wrong one of two routes must not run.
        self.check()?;
        let mut queue_timeout = None;
        for (index, message) in claim.all_messages().iter().enumerate() {
            claim.note_handled(index);
            let route = self.route_for(message)?;
            match (route.timeout, queue_timeout) {
                (Some(timeout), _) => {
                    queue_timeout.get_or_insert_with(|| claim.lease().timeout_at());
                    claim.lease().set_timeout(Some(after(Instant::now(), timeout)));
                }
                (None, Some(original)) => claim.lease().set_timeout(original),
                (None, None) => {}
            }
            route.run(message, claim)?;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        self.mistake.clone().map_or(Ok(()), Err)
    }
}

impl<K: Kind> Default for Router<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Kind> fmt::Debug for Router<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Router").field(&self.routes.keys()).finish()
    }
}
