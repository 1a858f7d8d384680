//! The dashboard, over HTTP and in Chromium.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod actions;
mod bounds;
mod browser;
mod chromium;
mod command;
mod metrics;
mod pages;
mod site;
mod steps;
