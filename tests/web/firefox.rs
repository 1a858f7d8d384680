//! Drives a headless Firefox through its Marionette protocol on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::driver::Driver;

/// Firefox takes a free port. It resolves no names, so that it cannot call home.
const PREFERENCES: &str = r#"
    user_pref("marionette.port", 0);
    user_pref("network.dns.disabled", true);
    user_pref("network.proxy.type", 0);
    user_pref("network.captive-portal-service.enabled", false);
    user_pref("network.connectivity-service.enabled", false);"#;

/// Starting takes long on a busy machine.
const REPLY_TIME: Duration = Duration::from_secs(120);

pub struct Firefox {
    child: Child,
    stream: BufReader<TcpStream>,
    _profile: TempDir,
}

impl Firefox {
    pub fn start() -> Self {
        let profile = TempDir::new().unwrap();
        std::fs::write(profile.path().join("user.js"), PREFERENCES).unwrap();
        let mut command = Command::new("firefox-esr");
        command.args(["--headless", "--marionette", "--no-remote", "--profile"]).arg(profile.path());
        command.env("HOME", profile.path()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().expect("firefox-esr is missing; ./dev browsers installs it");
        let (port_file, start) = (profile.path().join("MarionetteActivePort"), Instant::now());
        let port: u16 = loop {
            if let Some(port) = std::fs::read_to_string(&port_file).ok().and_then(|text| text.trim().parse().ok()) {
                break port;
            } else if start.elapsed() > REPLY_TIME {
                drop((child.kill(), child.wait()));
                panic!("Firefox did not start");
            }
            std::thread::sleep(Duration::from_millis(50));
        };
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(REPLY_TIME)).unwrap();
        let mut firefox = Self { child, stream: BufReader::new(stream), _profile: profile };
        firefox.receive();
        // The test's own nginx has a self-signed certificate.
        firefox.call("NewSession", json!({ "acceptInsecureCerts": true }));
        firefox
    }

    /// Returns null if the command failed.
    pub fn call(&mut self, command: &str, params: Value) -> Value {
        let message = json!([0, 1, format!("WebDriver:{command}"), params]).to_string();
        self.stream.get_ref().write_all(format!("{}:{message}", message.len()).as_bytes()).unwrap();
        self.receive()[3].take()
    }

    fn receive(&mut self) -> Value {
        let mut size = Vec::new();
        self.stream.read_until(b':', &mut size).unwrap();
        let mut message = vec![0; String::from_utf8(size).unwrap().trim_end_matches(':').parse().unwrap()];
        self.stream.read_exact(&mut message).unwrap();
        serde_json::from_slice(&message).unwrap()
    }

    fn click_times(&mut self, [x, y]: [i64; 2], count: usize) {
        let mut actions = vec![json!({ "type": "pointerMove", "x": x, "y": y })];
        for _ in 0..count {
            actions.extend(["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 })));
            actions.push(json!({ "type": "pause", "duration": 150 }));
        }
        self.call("PerformActions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": actions }] }));
        self.call("ReleaseActions", json!({}));
    }
}

impl Driver for Firefox {
    /// The script has a sandbox of its own, since the pages' policy forbids `eval`.
    fn run(&mut self, script: &str) -> Value {
        let script = script.replace("window.isOld", "document.documentElement.dataset.isOld");
        let params =
            json!({ "script": "return eval(arguments[0])", "args": [script], "sandbox": "test", "newSandbox": true });
        self.call("ExecuteScript", params)["value"].take()
    }

    fn navigate(&mut self, url: &str) {
        self.call("Navigate", json!({ "url": url }));
    }

    fn click_at(&mut self, point: [i64; 2]) {
        self.click_times(point, 1);
    }

    fn double_click_at(&mut self, point: [i64; 2]) {
        self.click_times(point, 2);
    }

    fn press(&mut self, keys: &str) {
        let keys = keys.replace('\r', "\u{e007}");
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.call(
            "PerformActions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": Value::from_iter(strokes) }] }),
        );
    }
}

impl Drop for Firefox {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}
