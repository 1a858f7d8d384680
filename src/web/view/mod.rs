//! What the pages share: the layout, small components and charts.
//!
//! All HTML comes from `maud`, which escapes every value. Nothing here marks stored text as already escaped.

pub(super) mod assets;
pub(super) mod charts;
pub(super) mod layout;
pub(super) mod payload;
pub(super) mod task_table;
pub(super) mod widgets;

use maud::Markup;

/// The entry of the navigation bar that a page belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    None,
    Overview,
    Tasks,
    Failures,
    Workers,
    Schedules,
    Groups,
    Runs,
}

/// A page without its layout.
pub(super) struct Page {
    title: String,
    section: Section,
    body: Markup,
    refreshes: bool,
}

impl Page {
    pub fn new(title: impl Into<String>, section: Section, body: Markup) -> Self {
        Self { title: title.into(), section, body, refreshes: true }
    }

    pub fn without_refresh(self) -> Self {
        Self { refreshes: false, ..self }
    }
}
