//! What can be read about a queue's tenants.

use std::time::Duration;

use super::held_back::HeldBack;
use super::settings::TenantLimits;
use crate::bounds::{MAX_NAME_BYTES, check_count, check_name};
use crate::broker::{Kind, Queue};
use crate::error::Result;

/// The most tenants that one call lists.
const MAX_LISTED: usize = 10_000;

/// What is set for one tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantSettings {
    pub(crate) name: String,
    pub(crate) limits: TenantLimits,
    pub(crate) paused: bool,
    pub(crate) held_for: Option<Duration>,
}

impl TenantSettings {
    /// The tenant's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its overrides.
    pub fn limits(&self) -> TenantLimits {
        self.limits
    }

    /// Whether it is [paused](Queue::pause_tenant).
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// What is left of its [hold](Queue::hold_tenant).
    pub fn held_for(&self) -> Option<Duration> {
        self.held_for
    }
}

/// How much work one tenant has, from [`Queue::busiest_tenants`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantLoad {
    pub(crate) name: String,
    pub(crate) backlog: u64,
    pub(crate) running: u64,
    pub(crate) is_exact: bool,
    pub(crate) held_back: Option<HeldBack>,
}

impl TenantLoad {
    /// The tenant's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its tasks that are ready.
    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    /// Whether the [backlog](Self::backlog) was counted. If not, it comes from a sample.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    /// Its tasks that are running.
    pub fn running(&self) -> u64 {
        self.running
    }

    /// The rule, its own or the queue's, that keeps its backlog from starting now.
    pub fn held_back(&self) -> Option<HeldBack> {
        self.held_back
    }
}

impl<K: Kind> Queue<K> {
    /// Up to `count` tenants with the most ready and running tasks, the busiest first.
    ///
    /// The cost is bounded however long the queue is. So beyond 10,000 unfinished tasks, large backlogs are
    /// [estimates](TenantLoad::is_exact), and if there are more than `count` tenants, a sample chooses them.
    ///
    /// # Errors
    ///
    /// A `count` that is not between 1 and 10,000.
    pub fn busiest_tenants(&self, count: usize) -> Result<Vec<TenantLoad>> {
        check_count("count", count, MAX_LISTED)
            .and_then(|()| self.store().busiest_tenants(self.name(), count))
            .map_err(self.doing("listing the tenants of"))
    }

    /// What is set for one tenant. For most tenants that is nothing.
    pub fn tenant_settings(&self, tenant: &str) -> Result<TenantSettings> {
        let listed = check_name("tenant", tenant, MAX_NAME_BYTES)
            .and_then(|()| self.store().tenant_settings(self.name(), tenant, 1))
            .map_err(self.doing("reading the limits of"))?;
        let unset =
            || TenantSettings { name: tenant.into(), limits: TenantLimits::new(), paused: false, held_for: None };
        Ok(listed.into_iter().find(|settings| settings.name == tenant).unwrap_or_else(unset))
    }

    /// Up to `count` of the tenants that have overrides, a pause or a hold, in the order of their names. To
    /// get the next ones, pass the last name as `after`.
    ///
    /// # Errors
    ///
    /// A `count` that is not between 1 and 10,000.
    pub fn configured_tenants(&self, count: usize, after: Option<&str>) -> Result<Vec<TenantSettings>> {
        // Names are compared as bytes and cannot contain NUL, so this is the first possible one after `after`.
        let from = format!("{}\u{1}", after.unwrap_or_default());
        check_count("count", count, MAX_LISTED)
            .and_then(|()| after.map_or(Ok(()), |after| check_name("after", after, MAX_NAME_BYTES)))
            .and_then(|()| self.store().tenant_settings(self.name(), &from, count))
            .map_err(self.doing("reading the limits of"))
    }
}
