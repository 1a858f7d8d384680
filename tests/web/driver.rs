//! What a test does in a browser, whichever it is.

use serde_json::{Value, json};

use crate::support::eventually;

pub trait Driver {
    /// Returns the value of a script's last statement, or null if it failed, as it may while a page is loading.
    fn run(&mut self, script: &str) -> Value;

    fn navigate(&mut self, url: &str);

    fn click_at(&mut self, point: [i64; 2]);

    /// Clicks twice on a button that loads another page.
    fn double_click_at(&mut self, point: [i64; 2]);

    /// Presses a key for each character. `\r` is Enter.
    fn press(&mut self, keys: &str);

    fn eval(&mut self, expression: &str) -> Value {
        self.run(&format!("{{ const $ = (selector) => document.querySelector(selector); {expression} }}"))
    }

    #[track_caller]
    fn wait(&mut self, condition: &str) {
        eventually(condition, || {
            self.eval(&format!("document.readyState == 'complete' && Boolean({condition})")) == true
        });
    }

    #[track_caller]
    fn wait_for_text(&mut self, text: &str) {
        self.wait(&format!("document.body.innerText.includes({})", json!(text)));
    }

    fn open(&mut self, url: &str) {
        self.eval("window.isOld = true");
        self.navigate(url);
        self.wait("!window.isOld");
    }

    /// Clicks with the mouse, so an element that is hidden or covered does not get the click.
    #[track_caller]
    fn click(&mut self, selector: &str) {
        let point = self.point(selector);
        self.click_at(point);
    }

    /// Scrolls to an element, and returns its centre.
    #[track_caller]
    fn point(&mut self, selector: &str) -> [i64; 2] {
        let center = self.eval(&format!(
            "const element = $({}); element.scrollIntoView({{ block: 'center' }});
             const box = element.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2]",
            json!(selector)
        ));
        assert!(center.is_array(), "there is no {selector}");
        [0, 1].map(|axis| center[axis].as_f64().unwrap() as i64)
    }
}
