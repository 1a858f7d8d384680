//! How long `LocalServer` takes to start, beside PostgreSQL's own programs with their defaults.

use pgwake::LocalServer;

use crate::common;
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
        [baseline, first, later, join, stop, common::seconds(|| drop(LocalServer::isolated_broker().unwrap()))]
    });
    let cases =
        ["initdb alone", "first start", "later start", "joining a running server", "stop", "an isolated broker"];
    common::table(cases, std::array::from_fn(|case| common::median(rounds.map(|round| round[case])) * 1e3), "ms");
}
