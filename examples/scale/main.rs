//! Cost as the work grows, each figure beside its baseline from the same run: `scale [SECTION...]`.
//!
//! The sections are `backlog`, `payloads`, `keys`, `listing`, `hops`, `reply`, `doorbell` and `processes`,
//! which all run by default, and `steady` and `snapshot`, which take ten minutes each. `link PORT` runs
//! a proxy with 5 ms of delay in front of a local server, and prints its own port.

#[path = "../common/mod.rs"]
mod common;

mod drain;
mod lookup;
mod steady;
mod waking;

use common::support::ms;
use common::support::proxy::Proxy;
use common::support::server::Server;

type Section = (&'static str, fn(&Server));

const QUICK: [Section; 8] = [
    ("backlog", drain::backlog),
    ("payloads", drain::payloads),
    ("keys", lookup::keys),
    ("listing", lookup::listing),
    ("hops", waking::hops),
    ("reply", waking::reply),
    ("doorbell", waking::doorbell),
    ("processes", waking::processes),
];
const SLOW: [Section; 2] = [("steady", steady::with_vacuum), ("snapshot", steady::with_old_snapshot)];

/// Prints a figure, and its ratio to the baseline.
fn report(what: &str, figure: f64, baseline: f64, unit: &str) {
    println!("  {what:<52} {figure:>10.2} {unit:<12} {:>6.2}x", figure / baseline);
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--drain", url, schema, count] => drain::child(url, schema, count.parse().unwrap()),
        ["link", port] => {
            let proxy = Proxy::start(port.parse().unwrap());
            proxy.delay(ms(5));
            println!("{}", proxy.port());
            loop {
                std::thread::park();
            }
        }
        [] => QUICK.into_iter().for_each(run),
        ref names => names.iter().for_each(|name| {
            run(QUICK.into_iter().chain(SLOW).find(|section| section.0 == *name).expect("no such section"));
        }),
    }
}

fn run((name, section): Section) {
    println!("{name}");
    section(&common::server());
}
