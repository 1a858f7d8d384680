//! `pgwake web`: serves the dashboard until it is told to stop.

use std::env::{self, VarError};

use anyhow::{Context, Result, bail};
use pgwake::Dashboard;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::database::{self, Database};
use crate::exit::Exit;
use crate::output::{self, Format};

/// The token is no option, because other users can read a process's arguments.
const TOKEN_VARIABLE: &str = "PGWAKE_WEB_TOKEN";

const TOKEN_HELP: &str = "\
Access needs the token in PGWAKE_WEB_TOKEN, or else the random one in the link that is printed.
Programs send it as `Authorization: Bearer TOKEN`. Only /healthz needs none.";

#[derive(clap::Args)]
#[command(after_help = TOKEN_HELP)]
pub struct Args {
    /// Where to listen; port 0 takes any free one
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7878")]
    listen: String,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot handle signals")?;
    let builder = Dashboard::builder(database.builder()).listen(&args.listen).read_only(args.read_only);
    let (dashboard, url) = match env::var(TOKEN_VARIABLE) {
        // A token that the user chose is not printed, so that it stays out of logs.
        Ok(token) if !token.is_empty() => {
            let dashboard = builder.token(token).start()?;
            let url = format!("http://{}/", dashboard.address());
            (dashboard, url)
        }
        Err(VarError::NotUnicode(_)) => bail!("{TOKEN_VARIABLE} is not valid text"),
        _ => {
            let dashboard = builder.start()?;
            let url = dashboard.link();
            (dashboard, url)
        }
    };
    match format {
        Format::Text => output::write(format!("{url}\n"))?,
        Format::Json => output::json(&json!({ "url": url, "address": dashboard.address().to_string() }))?,
    }
    if !dashboard.address().ip().is_loopback() {
        output::say("warning: this is plain HTTP, so others on the network can read the token; put TLS in front of it");
    }
    if let Err(error) = database.open().and_then(|broker| database::check(&broker)) {
        output::say(format_args!("warning: {error:#}"));
    }
    signals.forever().next();
    Ok(Exit::Success)
}
