//! Numbers a statement's parameters, so that its parts can be written separately.

use postgres::types::{ToSql, Type};

/// A parameter has its type, so that a statement can be sent without being prepared first.
pub(crate) type Param<'a> = (&'a (dyn ToSql + Sync), Type);

#[derive(Default)]
pub(crate) struct Params<'a>(Vec<(Box<dyn ToSql + Sync + 'a>, Type)>);

impl<'a> Params<'a> {
    /// Adds a parameter and returns its placeholder, such as `$3`.
    pub fn add(&mut self, value: impl ToSql + Sync + 'a, sql_type: Type) -> String {
        self.0.push((Box::new(value), sql_type));
        format!("${}", self.0.len())
    }

    /// The parameters in the form that a query takes.
    pub fn list(&self) -> Vec<Param<'_>> {
        self.0.iter().map(|(value, sql_type)| (&**value as _, sql_type.clone())).collect()
    }
}
