//! An order's logic, with no I/O: reserve, charge, then pack and label in parallel, ship once both are
//! done, and ask for a review after a while.

use std::time::Duration;

pub enum Command {
    /// Runs a step. Its name comes back as an event.
    Run(&'static str),
    /// Sends an event later.
    Timer(&'static str, Duration),
}

pub fn react(history: &[&str], event: &str) -> Vec<Command> {
    match event {
        "placed" => vec![Command::Run("reserve")],
        "reserve" => vec![Command::Run("charge")],
        "charge" => vec![Command::Run("pack"), Command::Run("label")],
        "pack" | "label" if history.contains(&"pack") || history.contains(&"label") => vec![Command::Run("ship")],
        "ship" => vec![Command::Timer("delivered", Duration::from_millis(300))],
        "delivered" => vec![Command::Run("ask for a review")],
        _ => Vec::new(),
    }
}
