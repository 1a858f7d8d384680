//! What `stats` says about limits and tenants.

use console::Alignment::{Left, Right};
use pgwake::{Broker, HeldBack, QueueInfo, TenantLoad};
use serde_json::{Value, json};

use crate::commands::limit::reason;
use crate::output::table::Table;
use crate::output::text;

/// How many of a queue's busiest tenants are listed.
const TENANTS: usize = 10;

/// A queue, with what holds its work back.
pub struct Limited {
    pub info: QueueInfo,
    held_back: Option<HeldBack>,
    /// These are read only for a queue that was asked for by name.
    tenants: Option<Vec<TenantLoad>>,
}

impl Limited {
    pub fn read(broker: &Broker, info: QueueInfo, with_tenants: bool) -> pgwake::Result<Self> {
        // A name that is not UTF-8 is listed with escapes, and may then be too long to open.
        let Ok(queue) = broker.queue(info.name()) else { return Ok(Self { info, held_back: None, tenants: None }) };
        let held_back = if info.stats().backlog() > 0 { queue.held_back()? } else { None };
        let tenants = with_tenants.then(|| queue.busiest_tenants(TENANTS)).transpose()?;
        Ok(Self { info, held_back, tenants })
    }

    /// Adds its fields to the queue's object.
    pub fn extend(&self, mut object: Value) -> Value {
        let tenant_object = |tenant: &TenantLoad| {
            json!({
                "tenant": tenant.name(),
                "backlog": tenant.backlog(),
                "running": tenant.running(),
                "exact": tenant.is_exact(),
                "held_back": tenant.held_back().map(|held_back| held_back.as_str()),
            })
        };
        object["held_back"] = self.held_back.map(|held_back| held_back.as_str()).into();
        object["tenants"] =
            self.tenants.as_ref().map_or(Value::Null, |tenants| tenants.iter().map(tenant_object).collect());
        object
    }

    /// The lines that follow the table of queues. For most queues there are none.
    pub fn notes(&self) -> String {
        let note = |held_back| format!("{}: held back by {}\n", text::line(self.info.name()), reason(held_back));
        let notes = self.held_back.map(note).unwrap_or_default();
        let Some(tenants) = self.tenants.as_ref().filter(|tenants| !tenants.is_empty()) else { return notes };
        let row = |tenant: &TenantLoad| {
            let held_back = tenant.held_back().map_or_else(|| "-".into(), reason);
            [
                text::line(tenant.name()),
                format!("{}{}", if tenant.is_exact() { "" } else { "~" }, text::count(tenant.backlog())),
                text::count(tenant.running()),
                held_back,
            ]
        };
        let mut table = Table::new([("TENANT", Left), ("BACKLOG", Right), ("RUNNING", Right), ("HELD BACK BY", Left)]);
        format!("{notes}\n{}", table.render(&Vec::from_iter(tenants.iter().map(row))))
    }
}
