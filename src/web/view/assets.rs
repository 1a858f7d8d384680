//! The files that are built into the binary. They hold no data, so they need no token.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use crate::web::http::Response;
use crate::web::params::Url;
use crate::web::status::Status;

const ASSETS: [(&str, &str, &str); 4] = [
    ("style.css", "text/css; charset=utf-8", include_str!("../assets/style.css")),
    ("app.js", "text/javascript; charset=utf-8", include_str!("../assets/app.js")),
    ("actions.js", "text/javascript; charset=utf-8", include_str!("../assets/actions.js")),
    ("icon.svg", "image/svg+xml", include_str!("../assets/icon.svg")),
];

static VERSION: LazyLock<u64> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    ASSETS.hash(&mut hasher);
    hasher.finish()
});

pub(in crate::web) fn find(route: &str) -> Option<Response> {
    let (_, content_type, text) = ASSETS.into_iter().find(|(name, ..)| *name == route)?;
    Some(Response::new(Status::Ok, content_type, text).header("Cache-Control", "max-age=86400"))
}

/// The URL changes with the contents, so a browser never pairs a new page with an old file from its cache.
pub(super) fn url(name: &'static str) -> Url {
    Url::to(name).with("v", format_args!("{:x}", *VERSION))
}
