//! Drives a headless Chromium through the DevTools protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crossbeam_channel::Receiver;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::driver::Driver;

/// Chromium reads commands from descriptor 3 and answers on 4. Its sandbox does not start as root or in most
/// containers, and it loads only our own pages. It resolves no names, so that it cannot call home.
const LAUNCH: &str = r#"exec chromium --headless --remote-debugging-pipe --no-sandbox --disable-gpu --no-first-run \
    --disable-dev-shm-usage --disable-background-networking --disable-component-update --no-proxy-server \
    --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' --user-data-dir="$0" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;

/// Starting takes long on a busy machine.
const REPLY_TIME: Duration = Duration::from_secs(120);

pub struct Browser {
    child: Child,
    messages: Receiver<Value>,
    last_id: u64,
    session: Option<Value>,
    /// Uncaught exceptions, dialogs and violations of the content security policy.
    pub faults: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let profile = TempDir::new().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", LAUNCH]).arg(profile.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (output, (sender, messages)) =
            (BufReader::new(child.stdout.take().unwrap()), crossbeam_channel::unbounded());
        std::thread::spawn(move || {
            output
                .split(0)
                .map_while(Result::ok)
                .try_for_each(|bytes| sender.send(serde_json::from_slice(&bytes).unwrap()))
        });
        let mut browser = Self { child, messages, last_id: 0, session: None, faults: Vec::new(), _profile: profile };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({ "targetId": target, "flatten": true }));
        browser.session = Some(attached["sessionId"].take());
        for domain in ["Page", "Runtime", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Emulation.setFocusEmulationEnabled", json!({ "enabled": true }));
        browser.resize(1280, 700);
        browser
    }

    /// Returns null if the command failed, as it may while a page is loading.
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({ "id": self.last_id, "method": method, "params": params });
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        let missing = "chromium is missing or has crashed; ./dev test installs it";
        self.child.stdin.as_ref().unwrap().write_all(format!("{command}\0").as_bytes()).expect(missing);
        loop {
            let mut message = self.messages.recv_timeout(REPLY_TIME).expect(missing);
            if message["id"] == self.last_id {
                return message["result"].take();
            }
            let is_fault =
                matches!(message["method"].as_str(), Some("Runtime.exceptionThrown" | "Page.javascriptDialogOpening"));
            if is_fault || message["params"]["entry"]["source"] == "security" {
                self.faults.push(message);
            }
        }
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let metrics = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", metrics);
    }

    fn send_click(&mut self, [x, y]: [i64; 2], count: u32) {
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": count });
            self.call("Input.dispatchMouseEvent", event);
        }
    }
}

impl Driver for Browser {
    fn run(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }))["result"]["value"].take()
    }

    fn navigate(&mut self, url: &str) {
        self.call("Page.navigate", json!({ "url": url }));
    }

    fn click_at(&mut self, point: [i64; 2]) {
        self.send_click(point, 1);
    }

    /// The second click waits for the page that the first loads, since that is where it could do harm.
    fn double_click_at(&mut self, point: [i64; 2]) {
        self.eval("window.isOld = true");
        self.send_click(point, 1);
        self.wait("!window.isOld");
        self.eval("addEventListener('click', (event) => (window.wasIgnored = event.defaultPrevented))");
        self.send_click(point, 2);
        self.wait("window.wasIgnored");
    }

    fn press(&mut self, keys: &str) {
        for text in keys.chars().map(String::from) {
            let (key, code) = if text == "\r" { ("Enter", 13) } else { (&*text, 0) };
            for kind in ["keyDown", "keyUp"] {
                self.call(
                    "Input.dispatchKeyEvent",
                    json!({ "type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code }),
                );
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium shuts down when its pipe closes, and takes its helper processes with it.
        drop(self.child.stdin.take());
        while self.messages.recv_timeout(Duration::from_secs(10)).is_ok() {}
        drop((self.child.kill(), self.child.wait()));
    }
}
