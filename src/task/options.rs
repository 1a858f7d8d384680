//! The options that most tasks do without.

use std::time::{Duration, SystemTime};

use super::headers::Headers;
use super::id::GroupId;
use super::outgoing::{Expiry, GroupRecord, NewTask, OnDuplicate, Options};
use crate::bounds::{MAX_NAME_BYTES, check_name, check_time};
use crate::error::{Error, Result};

static NO_OPTIONS: Options = Options {
    job: None,
    headers: Headers::new(),
    hook_headers: Vec::new(),
    only_queue: None,
    tenant: None,
    on_duplicate: OnDuplicate::Keep,
    max_delay: None,
    expiry: None,
    group: None,
    after_group: None,
    require_success: None,
    new_group: None,
    on_dead: None,
};

impl NewTask {
    /// Names the kind of job, by which a router chooses the handler and operators filter and count tasks.
    pub fn job_name(self, name: impl Into<String>) -> Self {
        self.with(|options| options.job = Some(name.into()))
    }

    /// Sets a header, such as a trace context. Headers travel beside the payload, and survive retries.
    ///
    /// Names are case-sensitive. A task has at most [`MAX_HEADERS`](crate::MAX_HEADERS), of
    /// [`MAX_HEADER_BYTES`](crate::MAX_HEADER_BYTES) in all.
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.with(|options| options.headers.insert(name.into(), value.into()))
    }

    /// Says whose task it is. Within a priority, tenants take turns, and each can have limits of its own.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        self.with(|options| options.tenant = Some(tenant.into()))
    }

    /// What to do if the [dedup key](Self::dedup_key) is taken. The default is to keep the old task.
    ///
    /// `Replace` cannot be combined with a keyed queue, a dedup window or a group.
    ///
    /// # Example
    ///
    /// This reindexes a document 5 s after its last edit, and within a minute while the edits go on.
    ///
    /// ```
    /// use std::time::Duration;
    /// use pgwake::{NewTask, OnDuplicate};
    ///
    /// let reindex = NewTask::new("document 17, version 4")
    ///     .dedup_key("document 17")
    ///     .on_duplicate(OnDuplicate::Replace)
    ///     .delay(Duration::from_secs(5))
    ///     .max_delay(Duration::from_secs(60));
    /// ```
    pub fn on_duplicate(self, action: OnDuplicate) -> Self {
        self.with(|options| options.on_duplicate = action)
    }

    /// Bounds how far a replacement puts off the task that it replaces: that task is due at most this long
    /// after it was first enqueued.
    pub fn max_delay(self, time: Duration) -> Self {
        self.with(|options| options.max_delay = Some(time))
    }

    /// No attempt starts later than this long after the enqueue. The task then ends as cancelled, with the
    /// error `expired`. An attempt that is running goes on. Replaces `expires_at`.
    ///
    /// An expired task is never claimed and holds no dedup key, but it shows as waiting until a consumer of its queue
    /// has cancelled it. In a keyed queue, the messages behind it go on.
    pub fn expires_in(self, time: Duration) -> Self {
        self.with(|options| options.expiry = Some(Expiry::In(time)))
    }

    /// Like [`expires_in`](Self::expires_in), with a time on the database's clock. Replaces `expires_in`.
    pub fn expires_at(self, time: impl Into<SystemTime>) -> Self {
        self.with(|options| options.expiry = Some(Expiry::At(time.into().max(SystemTime::UNIX_EPOCH))))
    }

    /// Makes the task a member of a [group](crate::Group) that is open, or that has a running member.
    ///
    /// A task that is dropped for its dedup key does not become a member.
    ///
    /// An enqueue does not say who sends it, so a closed group takes members from anyone while one is running, or while
    /// more than 1,000 are unfinished.
    pub fn group(self, group: GroupId) -> Self {
        self.with(|options| options.group = Some(group))
    }

    /// Holds the task back until a group is closed and all its members are done.
    ///
    /// Until then it shows as scheduled. In a keyed queue it holds back no other message, and joins the end of its key
    /// when it is released. To wait for two groups, give each a follower that is a member of a third. An enqueue that
    /// would close a cycle is refused.
    pub fn after_group(self, group: GroupId) -> Self {
        self.with(|options| options.after_group = Some(group))
    }

    /// Whether a task that [follows a group](Self::after_group) runs only once every member is done. The default is `true`.
    ///
    /// It then waits for the retry of a dead member, and is cancelled if the group is cancelled or a member is cancelled,
    /// expires or is purged. With `false` it runs however the members ended.
    pub fn require_success(self, required: bool) -> Self {
        self.with(|options| options.require_success = Some(required))
    }

    pub(crate) fn creating_group(self, record: GroupRecord) -> Self {
        self.with(|options| options.new_group = Some(Box::new(record)))
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(self.options.get_or_insert_with(|| Box::new(NO_OPTIONS.clone())));
        self
    }

    pub(crate) fn options(&self) -> &Options {
        self.options.as_deref().unwrap_or(&NO_OPTIONS)
    }

    pub(super) fn check_options(&self) -> Result<()> {
        let Some(options) = &self.options else { return Ok(()) };
        for (field, name) in [("job", &options.job), ("tenant", &options.tenant)] {
            name.as_ref().map_or(Ok(()), |name| check_name(field, name, MAX_NAME_BYTES))?;
        }
        options.headers.check()?;
        if let Some(Expiry::At(time)) = options.expiry {
            check_time("expires_at", time)?;
        }
        let problem = match options.on_duplicate {
            OnDuplicate::Keep if options.max_delay.is_some() => "max_delay needs on_duplicate Replace",
            OnDuplicate::Replace if self.dedup_key.is_none() => "on_duplicate Replace needs a dedup_key",
            OnDuplicate::Replace if self.dedup_window.is_some() => {
                "on_duplicate Replace cannot be combined with dedup_window"
            }
            OnDuplicate::Replace if options.group.or(options.after_group).is_some() => {
                "on_duplicate Replace cannot be combined with group or after_group"
            }
            _ if options.require_success == Some(true) && options.after_group.is_none() => {
                "require_success needs an after_group"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(problem))
    }
}
