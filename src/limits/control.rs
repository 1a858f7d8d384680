//! Changing a queue's limits, holds and tenants' pauses. These act on its name, so a plain and a keyed queue
//! of the same name share them.

use std::time::Duration;

use super::settings::{Limits, TenantLimits};
use super::statement::Replaces;
use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::broker::{Kind, Queue};
use crate::error::Result;

impl<K: Kind> Queue<K> {
    /// Replaces the queue's limits, for all processes. [`Limits::new`] alone removes them.
    ///
    /// Every claim after this returns obeys them. Nothing that is running is interrupted, but it counts against
    /// a concurrency limit. To find those leases, setting one reads all of the queue's unfinished tasks.
    ///
    /// # Errors
    ///
    /// A limit that is zero or out of range, in which case nothing has changed.
    pub fn set_limits(&self, limits: Limits) -> Result<()> {
        self.store_limits(limits, Replaces::All)
    }

    /// As [`set_limits`](Self::set_limits), but the limits that `limits` does not name stay as they are. So two
    /// changes of different limits at the same time both take effect.
    pub fn change_limits(&self, limits: Limits) -> Result<()> {
        self.store_limits(limits, Replaces::Named)
    }

    /// Sets or removes only the limits in which `new` differs from `seen`. Use it to save what someone has edited.
    ///
    /// # Errors
    ///
    /// Also [`InvalidInput`](crate::ErrorKind::InvalidInput) if one of those is no longer as in `seen`.
    #[cfg(feature = "web")]
    pub(crate) fn swap_limits(&self, seen: Limits, new: Limits) -> Result<()> {
        self.store_limits(new, Replaces::Differing(seen))
    }

    fn store_limits(&self, limits: Limits, replaces: Replaces<Limits>) -> Result<()> {
        limits
            .check()
            .and_then(|()| self.store().set_limits(self.name(), limits, replaces))
            .map_err(self.doing("limiting"))
    }

    /// The queue's limits.
    pub fn limits(&self) -> Result<Limits> {
        self.store().limits(self.name()).map_err(self.doing("reading the limits of"))
    }

    /// Replaces one tenant's overrides. [`TenantLimits::new`] alone removes them.
    ///
    /// # Errors
    ///
    /// A bad name, or a limit that is zero or out of range.
    pub fn set_tenant_limits(&self, tenant: &str, limits: TenantLimits) -> Result<()> {
        self.store_tenant_limits(tenant, limits, Replaces::All)
    }

    /// As [`set_tenant_limits`](Self::set_tenant_limits), but the overrides that `limits` does not name stay as they are.
    pub fn change_tenant_limits(&self, tenant: &str, limits: TenantLimits) -> Result<()> {
        self.store_tenant_limits(tenant, limits, Replaces::Named)
    }

    /// As [`swap_limits`](Self::swap_limits), for one tenant's overrides.
    #[cfg(feature = "web")]
    pub(crate) fn swap_tenant_limits(&self, tenant: &str, seen: TenantLimits, new: TenantLimits) -> Result<()> {
        self.store_tenant_limits(tenant, new, Replaces::Differing(seen))
    }

    fn store_tenant_limits(&self, tenant: &str, limits: TenantLimits, replaces: Replaces<TenantLimits>) -> Result<()> {
        check_tenant(tenant)
            .and_then(|()| limits.check())
            .and_then(|()| self.store().set_tenant_limits(self.name(), tenant, limits, replaces))
            .map_err(self.doing("limiting a tenant of"))
    }

    /// Stops all processes from claiming one tenant's tasks. Enqueues go on, and tasks that were claimed finish.
    pub fn pause_tenant(&self, tenant: &str) -> Result<()> {
        check_tenant(tenant)
            .and_then(|()| self.store().pause_tenant(self.name(), tenant))
            .map_err(self.doing("pausing a tenant of"))
    }

    /// Ends a tenant's pause and its hold, and wakes the waiters.
    pub fn resume_tenant(&self, tenant: &str) -> Result<()> {
        check_tenant(tenant)
            .and_then(|()| self.store().resume_scope(self.name(), Some(tenant)))
            .map_err(self.doing("resuming a tenant of"))
    }

    /// Stops all processes from claiming for `time`. A hold that already lasts longer stays as it is.
    ///
    /// # Example
    ///
    /// A handler that was told to retry after 30 s:
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # let emails = pgwake::Broker::connect("")?.queue("emails")?;
    /// # let task = emails.fetch_blocking(Duration::ZERO)?.unwrap();
    /// emails.hold(Duration::from_secs(30))?;
    /// task.release(Duration::ZERO)?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn hold(&self, time: Duration) -> Result<()> {
        self.store().hold_scope(self.name(), None, time).map_err(self.doing("holding"))
    }

    /// As [`hold`](Self::hold), for one tenant's tasks.
    pub fn hold_tenant(&self, tenant: &str, time: Duration) -> Result<()> {
        check_tenant(tenant)
            .and_then(|()| self.store().hold_scope(self.name(), Some(tenant), time))
            .map_err(self.doing("holding a tenant of"))
    }

    /// Ends the queue's [hold](Self::hold) early, and wakes the waiters.
    pub fn end_hold(&self) -> Result<()> {
        self.store().resume_scope(self.name(), None).map_err(self.doing("ending the hold of"))
    }
}

fn check_tenant(tenant: &str) -> Result<()> {
    check_name("tenant", tenant, MAX_NAME_BYTES)
}
