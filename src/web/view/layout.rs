//! The frame around every page.

use maud::{DOCTYPE, Markup, html};

use super::{Page, Section, assets, widgets};
use crate::web::context::Context;
use crate::web::http::Method;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::status::Status;

/// Each entry's section, route, label and shortcut.
const NAVIGATION: [(Section, &str, &str, &str); 7] = [
    (Section::Overview, "", "Overview", "1"),
    (Section::Tasks, "tasks", "Tasks", "2"),
    (Section::Failures, "failures", "Failures", "3"),
    (Section::Workers, "workers", "Workers", "4"),
    (Section::Schedules, "schedules", "Schedules", "5"),
    (Section::Groups, "groups", "Groups", "6"),
    (Section::Runs, "runs", "Runs", "7"),
];

pub(in crate::web) fn page(context: &Context<'_>, page: &Page, notice: Option<&str>) -> Markup {
    let body = html! {
        a .skip href="#main" { "Skip to the content" }
        header .top {
            .bar {
                (brand())
                nav #sections aria-label="Sections" {
                    @for (section, route, label, key) in NAVIGATION {
                        a href=(Url::to(route)) aria-current=[(section == page.section).then_some("page")] data-key=(key) { (label) }
                    }
                }
                .tools {
                    @if context.shared.is_read_only { (widgets::badge("neutral", "read-only")) }
                    form .jump action=(Url::to("task")) autocomplete="off" {
                        input name="id" inputmode="numeric" placeholder="Task id" aria-label="Go to a task by its id" required;
                    }
                    button #live type="button" aria-pressed="true" title="Pause or resume refreshing (p)" hidden { "Live" }
                }
            }
        }
        #stale .stale role="alert" hidden {}
        @if let Some(notice) = notice { #notice .notice role="status" { (notice) } }
        main #main tabindex="-1" data-refresh[page.refreshes] {
            @if let Some(report) = context.shared.bulk.report() {
                #bulk .banner.floating {
                    span { (report.text) }
                    @if report.is_running { (widgets::post_button(context, Url::to("stop-matching"), "Stop", "")) }
                }
            }
            (page.body)
        }
        footer {
            span { "pgwake " (env!("CARGO_PKG_VERSION")) " · " a href=(Url::to("metrics")) { "metrics" } }
            span .keys {
                kbd { "1" } "–" kbd { "7" } " pages " kbd { "/" } " search " kbd { "j" } kbd { "k" } " rows "
                kbd { "x" } " select " kbd { "p" } " pause refreshing"
            }
        }
    };
    document(&page.title, body)
}

pub(in crate::web) fn problem(context: &Context<'_>, problem: &Problem, method: Method) -> Markup {
    let retries = problem.status == Status::Unavailable && method != Method::Post;
    let body = html! {
        #problem .card.dialog.problem {
            h1 { (problem.title) }
            p .detail { (problem.detail) }
            @if retries {
                p .note { "This page tries again by itself." }
            } @else if method == Method::Post {
                a .button href=(context.here) data-back { "Go back" }
            } @else {
                a .button href=(Url::to("")) data-back { "Go back" }
            }
        }
    };
    page(context, &Page { title: problem.title.into(), section: Section::None, body, refreshes: retries }, None)
}

pub(in crate::web) fn sign_in(target: &Url, was_refused: bool) -> Markup {
    let body = html! {
        main #main {
            form .card.dialog.sign-in method="post" action=(target) {
                (brand())
                h1 { "Sign in" }
                p { "Open the link that " code { "pgwake web" } " printed, or enter the token." }
                label { "Token" input type="password" name="token" autocomplete="current-password" required autofocus; }
                @if was_refused { p .error role="alert" { "That is not the token." } }
                button .primary { "Sign in" }
            }
        }
    };
    document("Sign in", body)
}

fn brand() -> Markup {
    html! { a .brand href=(Url::to("")) { img src=(assets::url("icon.svg")) alt="" width="24" height="24"; "pgwake" } }
}

fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="color-scheme" content="light dark";
                title { (title) " · pgwake" }
                link rel="icon" href=(assets::url("icon.svg"));
                link rel="stylesheet" href=(assets::url("style.css"));
                script src=(assets::url("actions.js")) {}
                script src=(assets::url("app.js")) defer {}
            }
            body { (body) }
        }
    }
}
