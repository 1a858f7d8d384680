//! How long `LocalServer` takes to start, beside PostgreSQL's own programs with their defaults.

use pgwake::LocalServer;

use crate::common;
use crate::support::ms;
use crate::support::server::{as_server_user, give_to_server_user, programs};

pub fn run() {
    let rounds = [0; 5].map(|_| {
        let directory = tempfile::tempdir().unwrap();
        give_to_server_user(directory.path());
        let mut initdb = as_server_user(programs().join("initdb"));
        initdb.args(["-D", "plain"]).current_dir(&directory);
        let baseline = common::seconds(|| assert!(initdb.output().unwrap().status.success()));

        let mut servers = Vec::new();
        let start = |servers: &mut Vec<LocalServer>| {
            common::seconds(|| servers.push(LocalServer::start(directory.path().join("local")).unwrap()))
        };
        let (first, join) = (start(&mut servers), start(&mut servers));
        let stop = common::seconds(|| servers.clear());
        let later = start(&mut servers);
        [baseline, first, later, join, stop]
    });
    let cases = ["initdb alone", "first start", "later start", "joining a running server", "stop"];
    common::table(cases, std::array::from_fn(|case| common::median(rounds.map(|round| round[case])) * 1e3), "ms");

    let isolated = |pause| {
        std::thread::sleep(pause);
        common::seconds(|| drop(LocalServer::isolated_broker().unwrap())) * 1e3
    };
    let times = [ms(200), ms(0)].map(|pause| [0; 20].map(|_| isolated(pause)));
    let figures = [times[1].iter().sum::<f64>() / 20.0, common::median(times[0])];
    common::table(
        ["an isolated broker, the mean of calls with no pause", "the median after a test of 0.2 s"],
        figures,
        "ms",
    );
}
