//! Upgrades from the real release 0.1.0, which `./dev old-release` builds from its commit.
//!
//! Every call is made under one of the roles of that release's manual, with only the grants that it lists.

#[path = "../support/mod.rs"]
mod support;

mod client;
mod harness;
mod new_rules;
mod old_clients;
mod under_load;
