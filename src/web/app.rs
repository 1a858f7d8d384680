//! Decides whether a request is allowed, and which code answers it.

use std::time::Duration;

use super::actions::{self, Action};
use super::auth::Secrets;
use super::bulk::BulkRunner;
use super::context::{Context, Shared};
use super::health::HealthCheck;
use super::http::{Method, Request, Response};
use super::memory::{Answers, Tickets};
use super::params::{Params, Url};
use super::permits::{Permit, Permits};
use super::problem::Problem;
use super::status::Status;
use super::view::{Page, assets, layout};
use super::{pages, prometheus};
use crate::Broker;

/// How many requests may read the database and render at once.
pub(super) const MAX_RUNNING: usize = 3;

/// How long a request waits for its turn before it is refused.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// Carries an action's result to the page that is shown next. In a URL, anyone could put words on the page.
const NOTICE_COOKIE: &str = "pgwake_notice";

pub(super) struct App {
    broker: Broker,
    shared: Shared,
    answers: Answers,
    health: HealthCheck,
    running: Permits,
    downloads: Permits,
}

impl App {
    pub fn new(broker: Broker, secrets: Secrets, is_read_only: bool) -> Self {
        let (running, downloads) = (Permits::new(MAX_RUNNING), Permits::new(2));
        let shared = Shared {
            bulk: BulkRunner::default(),
            counts: Tickets::default(),
            searches: Tickets::default(),
            failures: Tickets::default(),
            secrets,
            is_read_only,
        };
        Self { broker, shared, answers: Answers::new(), health: HealthCheck::default(), running, downloads }
    }

    pub fn respond(&self, request: &Request) -> Response {
        // A proxy may open these two to monitors by their prefix, so no page may be reached below them.
        if request.prefix.split('/').any(|part| matches!(part, "metrics" | "healthz")) {
            return Response::text(Status::NotFound, "there is no such page");
        }
        if let Some(asset) = assets::find(&request.route) {
            return asset;
        }
        if request.route == "healthz" {
            return self.health.respond(&self.broker);
        }
        let here = pages::url(&request.route, &request.params).unwrap_or_else(|| back(&request.params));
        let given_token = request.params.get("token");
        if given_token.is_some_and(|token| self.shared.secrets.is_token(token)) {
            // The redirect takes the token out of the address bar.
            return redirect(&here).header("Set-Cookie", self.shared.secrets.session_cookie(request));
        }
        if !self.shared.secrets.is_signed_in(request) {
            let page = layout::sign_in(&here, given_token.is_some());
            return html(Status::Unauthorized, page).header("WWW-Authenticate", "Bearer");
        }
        let context = Context {
            shared: &self.shared,
            broker: &self.broker,
            params: &request.params,
            here,
            once: self.answers.stamp(),
        };
        self.route(request, &context)
            .unwrap_or_else(|problem| html(problem.status, layout::problem(&context, &problem, request.method)))
    }

    fn route(&self, request: &Request, context: &Context<'_>) -> Result<Response, Problem> {
        let action = actions::find(&request.route);
        if request.method == Method::Post {
            return self.change(request, context, action);
        }
        if request.route == "payload" {
            let download = self.downloads.acquire(MAX_WAIT).ok_or_else(Problem::busy)?;
            let _turn = self.take_turn()?;
            return Ok(pages::download(context)?.holding(download));
        }
        let _turn = self.take_turn()?;
        let page = match (pages::find(&request.route), action) {
            (Some(render), _) => render(context)?,
            (None, Some(action)) => {
                self.check_writable()?;
                let only_post =
                    || Problem::new(Status::MethodNotAllowed, "Nothing was changed", "A change must be a POST.");
                action.confirm.ok_or_else(only_post)?(context)?
            }
            (None, None) if request.route == "metrics" => return Ok(prometheus::respond(&self.broker)),
            (None, None) => return Err(Problem::not_found("There is no such page.")),
        };
        Ok(show(request, context, &page))
    }

    fn change(&self, request: &Request, context: &Context<'_>, action: Option<&Action>) -> Result<Response, Problem> {
        self.check_writable()?;
        if !self.shared.secrets.may_change(request) {
            return Err(Problem::forbidden(
                "The request did not come from this dashboard. Reload the page and try again.",
            ));
        }
        let action = action.ok_or_else(|| Problem::not_found("There is no such action."))?;
        let _turn = self.take_turn()?;
        let notice = self.answers.once(&request.route, context.params, || (action.run)(context))?;
        // The limit keeps the cookie within the 4 KiB that browsers store.
        let encoded = Url::to("").with("text", format_args!("{notice:.300}")).query();
        let cookie = format!("{NOTICE_COOKIE}={encoded}; Max-Age=30; HttpOnly; SameSite=Lax");
        let response = Response::text(Status::SeeOther, &notice).header("Location", context.here.to_string());
        Ok(response.header("Set-Cookie", cookie))
    }

    fn check_writable(&self) -> Result<(), Problem> {
        if self.shared.is_read_only { Err(Problem::forbidden("This dashboard is read-only.")) } else { Ok(()) }
    }

    fn take_turn(&self) -> Result<Permit, Problem> {
        self.running.acquire(MAX_WAIT).ok_or_else(Problem::busy)
    }
}

/// Renders a page, with the last action's notice unless the page is only refreshing itself.
fn show(request: &Request, context: &Context<'_>, page: &Page) -> Response {
    let cookie = request.cookies(NOTICE_COOKIE).next().filter(|_| request.header("pgwake-refresh").is_none());
    let notice = cookie.map(|cookie| Params::parse(cookie.as_bytes()));
    let response = html(Status::Ok, layout::page(context, page, notice.as_ref().and_then(|notice| notice.get("text"))));
    match notice {
        Some(_) => response.header("Set-Cookie", format!("{NOTICE_COOKIE}=; Max-Age=0")),
        None => response,
    }
}

/// The page that the field `back` names, or the overview. It is rebuilt from its parts, so it cannot lead elsewhere.
fn back(params: &Params) -> Url {
    let given = params.get("back").unwrap_or_default().trim_start_matches("./");
    let (route, query) = given.split_once('?').unwrap_or((given, ""));
    pages::url(route, &Params::parse(query.as_bytes())).unwrap_or_else(|| Url::to(""))
}

fn redirect(to: &Url) -> Response {
    Response::text(Status::SeeOther, "signed in").header("Location", to.to_string())
}

fn html(status: Status, markup: maud::Markup) -> Response {
    Response::new(status, "text/html; charset=utf-8", markup.into_string())
}
