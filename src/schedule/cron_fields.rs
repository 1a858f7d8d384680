//! A cron expression in the form that the database stores.

/// The values of a cron expression's fields, from which SQL finds its ticks. See the SQL type `tick_rule`.
#[derive(Default)]
pub(crate) struct CronFields {
    pub fixed_time: bool,
    pub seconds: Vec<i32>,
    pub minutes: Vec<i32>,
    pub hours: Vec<i32>,
    pub days: Vec<i32>,
    pub months: Vec<i32>,
    pub years: Option<Vec<i32>>,
}
