//! A slow link to a local server, for measuring other programs across it.

use crate::common;
use crate::support::ms;
use crate::support::proxy::Proxy;

/// Prints the proxy's port, and serves until the process is killed.
pub fn run() {
    let port = common::arguments().first().and_then(|port| port.parse().ok());
    let proxy = Proxy::start(port.expect("give the server's port"));
    proxy.delay(ms(5));
    println!("{}", proxy.port());
    loop {
        std::thread::park();
    }
}
