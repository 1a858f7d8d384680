//! Periodic tasks: schedules that are declared in code, and schedules that are stored in the database.

mod admin;
#[cfg(feature = "cron")]
mod cron;
mod cron_fields;
mod info;
mod periodic;
mod rule;
mod statement;

pub use info::ScheduleInfo;
pub use periodic::Periodic;
pub use rule::{MissedTicks, Schedule};
