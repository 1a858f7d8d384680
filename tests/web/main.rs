//! The dashboard, over HTTP and in browsers.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod actions;
mod bounds;
mod browser;
mod chromium;
mod command;
mod driver;
mod firefox;
mod metrics;
mod nginx;
mod numbers;
mod pages;
mod repair;
mod site;
mod steps;
mod trust;
