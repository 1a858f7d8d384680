//! State that each handler thread owns.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::failure::Failure;
use crate::broker::Kind;
use crate::lease::Claim;

/// How long a client may take to answer after a handler has failed with it.
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// One thread's values. Each is a `Kept`, paired with the identity of the `PerThread` that made it.
type Values = Vec<(Weak<()>, Box<dyn Any>)>;

/// What one thread keeps of one `PerThread`.
struct Kept<S> {
    value: Option<S>,
    /// How many handlers in a row have failed with this thread's values.
    failures: u32,
}

thread_local! {
    /// This is `None` outside [`keep_values`]. The values must not be dropped by a thread-local's destructor:
    /// a `postgres::Client` uses other thread-locals when it is dropped, and aborts the process if they are gone.
    static VALUES: ManuallyDrop<RefCell<Option<Values>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Keeps this thread's values from one task to the next while `body` runs, and then drops them.
pub(crate) fn keep_values<T>(body: impl FnOnce() -> T) -> T {
    struct Owner;
    impl Drop for Owner {
        fn drop(&mut self) {
            drop(VALUES.with(|values| values.take()));
        }
    }
    let _owner = VALUES.with(|values| {
        let mut values = values.borrow_mut();
        values.is_none().then(|| {
            *values = Some(Values::new());
            Owner
        })
    });
    body()
}

/// A value of which each thread gets its own, such as a database client, lent mutably to handlers.
///
/// A handler thread makes its value when it first needs it, and drops it when it ends. Clones share the values, so
/// one `PerThread` can serve all the queues and jobs of a pool.
///
/// A value is dropped, and made anew for the next task, if a handler panics while it has the value, or if it is
/// [broken](Self::discard_if). A [`postgres::Client`] counts as broken once its connection is closed,
/// or if it does not answer after a handler has failed with it. Any other value may hold a dead connection that the
/// library cannot see. So unless you give `discard_if`, it is made anew after 2, 4, 8 and so on failures in a row.
///
/// # Example
///
/// ```no_run
/// use pgwake::{PerThread, Task, Worker};
/// # let broker = pgwake::Broker::connect("")?;
/// let signups = broker.queue("signups")?;
/// let clients = PerThread::new(move || broker.open_client());
/// let count = clients.handler(|task: &Task, client| {
///     task.ack_transaction(client, |transaction| {
///         transaction.execute("UPDATE totals SET signups = signups + 1", &[])?;
///         Ok(())
///     })
/// });
/// let worker = Worker::pool().queue(&signups, count).start()?;
/// # Ok::<(), pgwake::Error>(())
/// ```
pub struct PerThread<S> {
    identity: Arc<()>,
    make: Arc<dyn Fn() -> Result<S, Failure> + Send + Sync>,
    is_broken: Option<Arc<IsBroken<S>>>,
}

type IsBroken<S> = dyn Fn(&S) -> bool + Send + Sync;

impl<S: 'static> PerThread<S> {
    /// `make` is called on each thread that needs a value. Its error fails the task that needed the value, and
    /// the thread's next task calls it again.
    pub fn new<E: Into<Failure>>(make: impl Fn() -> Result<S, E> + Send + Sync + 'static) -> Self {
        Self { identity: Arc::new(()), make: Arc::new(move || make().map_err(Into::into)), is_broken: None }
    }

    /// Says how to recognise a value that must be made anew, such as a struct whose client is closed.
    #[must_use]
    pub fn discard_if(self, is_broken: impl Fn(&S) -> bool + Send + Sync + 'static) -> Self {
        Self { is_broken: Some(Arc::new(is_broken)), ..self }
    }

    /// Lends this thread's value to `body`. A nested call gets a second value.
    ///
    /// Values are kept on a worker's handler threads and during [`run_inline`](crate::Queue::run_inline). On any
    /// other thread, each call makes a new one.
    ///
    /// # Errors
    ///
    /// The failure of `body`, or of making the value.
    pub fn with<T>(&self, body: impl FnOnce(&mut S) -> Result<T, Failure>) -> Result<T, Failure> {
        // The value is moved out while it is lent, so a panic drops it.
        let mut kept = self.take().unwrap_or_else(|| Box::new(Kept { value: None, failures: 0 }));
        let mut value = match kept.value.take().filter(|value| !self.is_broken(value)) {
            Some(value) => value,
            None => (self.make)()?,
        };
        let result = body(&mut value);
        let has_failed = result.as_ref().is_err_and(|failure| failure.snoozed_for().is_none());
        kept.failures = if has_failed { kept.failures.saturating_add(1) } else { 0 };
        let is_suspect = match (&mut value as &mut dyn Any).downcast_mut::<postgres::Client>() {
            // A client does not count as closed until it is used again, which would fail the next task too.
            Some(client) => result.is_err() && client.is_valid(PING_TIMEOUT).is_err(),
            // The gaps grow, so that an outage elsewhere does not rebuild a costly value for every other task.
            None => self.is_broken.is_none() && kept.failures > 1 && kept.failures.is_power_of_two(),
        };
        kept.value = (!is_suspect).then_some(value);
        let entry = (Arc::downgrade(&self.identity), kept as Box<dyn Any>);
        let unwanted = VALUES.with(|values| match &mut *values.borrow_mut() {
            Some(values) => {
                values.push(entry);
                values.extract_if(.., |(identity, _)| identity.strong_count() == 0).collect()
            }
            None => vec![entry],
        });
        // Their `Drop` is user code, so it runs only after the borrow has ended.
        drop(unwanted);
        result
    }

    /// Makes a handler that is lent this thread's value.
    pub fn handler<K: Kind, F>(
        &self,
        handler: F,
    ) -> impl Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync + use<S, K, F>
    where
        F: Fn(&Claim<K>, &mut S) -> Result<(), Failure> + Send + Sync + 'static,
    {
        let values = self.clone();
        move |claim| values.with(|value| handler(claim, value))
    }

    fn is_broken(&self, value: &S) -> bool {
        match &self.is_broken {
            Some(is_broken) => is_broken(value),
            None => (value as &dyn Any).downcast_ref().is_some_and(postgres::Client::is_closed),
        }
    }

    fn take(&self) -> Option<Box<Kept<S>>> {
        let taken = VALUES.with(|values| {
            let mut values = values.borrow_mut();
            let values = values.as_mut()?;
            let index = values.iter().position(|(identity, _)| identity.as_ptr() == Arc::as_ptr(&self.identity))?;
            Some(values.swap_remove(index).1)
        });
        taken?.downcast().ok()
    }
}

impl<S> Clone for PerThread<S> {
    fn clone(&self) -> Self {
        Self { identity: self.identity.clone(), make: self.make.clone(), is_broken: self.is_broken.clone() }
    }
}

impl<S> fmt::Debug for PerThread<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PerThread<{}>", std::any::type_name::<S>())
    }
}
