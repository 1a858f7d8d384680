//! A dashboard on a schema of its own, and a minimal HTTP client.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use pgwake::{Dashboard, DashboardBuilder, NewTask, State, TaskId};

use crate::support::LONG;
use crate::support::db::{Db, fetch};

pub const TOKEN: &str = "correct-horse";
pub const BEARER: &str = "Authorization: Bearer correct-horse\r\n";

/// Text that would run, or break out of an attribute or a URL, if it were not escaped.
pub const HOSTILE: &str = "\"'><img src=x onerror=alert(1)>/../a&b=#\\\né";

pub struct Site {
    pub db: Db<'static>,
    pub dashboard: Dashboard,
}

impl Site {
    pub fn new() -> Self {
        Self::with(|db| Dashboard::builder(db.builder()))
    }

    pub fn with(builder: impl FnOnce(&Db) -> DashboardBuilder) -> Self {
        let db = Db::new();
        Self { dashboard: builder(&db).listen("127.0.0.1:0").token(TOKEN).start().unwrap(), db }
    }

    pub fn send(&self, method: &str, target: &str, headers: &str, body: &str) -> Reply {
        send(self.dashboard.address(), method, target, headers, body)
    }

    pub fn get(&self, target: &str) -> Reply {
        self.send("GET", target, BEARER, "")
    }

    /// Gets a page, and follows its link for as long as it has not ended, as the script does.
    pub fn get_all(&self, target: &str) -> Reply {
        let mut reply = self.get(target).is(200);
        while let Some((_, rest)) = reply.body.split_once(r#"id="go-on" href="."#) {
            reply = self.get(&rest.split('"').next().unwrap().replace("&amp;", "&")).is(200);
        }
        reply
    }

    pub fn post(&self, target: &str, body: &str) -> Reply {
        self.send("POST", target, BEARER, body)
    }

    /// Makes a dead task in a queue that has no other ready one.
    pub fn dead(&self, queue: &str, task: impl Into<NewTask>, error: &str) -> TaskId {
        let queue = self.db.broker.queue(queue).unwrap();
        let id = queue.enqueue(task).unwrap().id();
        fetch(&queue).fail_permanently(error).unwrap();
        id
    }

    pub fn state(&self, id: TaskId) -> Option<State> {
        self.db.broker.task(id).unwrap().map(|task| task.state())
    }

    /// Leaves a run whose second job has failed. Its command, that input, its error and its output are all `text`.
    pub fn failed_run(&self, name: &str, text: &'static str) {
        use pgwake::runs::{EndedJob, NewInput, Role, Run, RunOptions};
        let mut options = RunOptions::new(name, Role::List);
        options.command = Some(text.into());
        let run = Run::open(&self.db.broker, options).unwrap().unwrap();
        run.list(&["good", text].map(|input| NewInput { bytes: input.as_bytes(), stamp: None }), true).unwrap();
        let recorder = run.clone();
        let handler = move |task: &pgwake::Task| {
            let number = recorder.number_of(task).unwrap();
            // The last stored part of this has only a few bytes, and a cut at 32 KiB splits a character.
            let stdout = format!("first words{}last words.", "é".repeat(540_665));
            let output = recorder.store_output(&mut stdout.as_bytes(), &mut text.as_bytes())?;
            let error = (number == 2).then(|| text.into());
            recorder.record(EndedJob {
                number,
                task: task.id(),
                error,
                stamp: None,
                written: Vec::new(),
                output,
                shown: None,
            });
            Ok(())
        };
        run.pool(&self.db.broker.queue(name).unwrap(), handler).run_until_empty().unwrap();
        run.leave();
    }
}

pub fn send(address: SocketAddr, method: &str, target: &str, headers: &str, body: &str) -> Reply {
    let request = format!("{method} {target} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    send_raw(address, request.as_bytes())
}

pub fn send_raw(address: SocketAddr, request: &[u8]) -> Reply {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(request).unwrap();
    Reply::read(stream)
}

pub fn encode(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        stream.set_read_timeout(Some(LONG)).unwrap();
        stream.read_to_end(&mut bytes).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.body);
        self
    }

    #[track_caller]
    pub fn has(self, text: &str) -> Self {
        assert!(self.body.contains(text), "{text:?} is missing from {}", self.body);
        self
    }

    #[track_caller]
    pub fn lacks(self, text: &str) -> Self {
        assert!(!self.body.contains(text), "{text:?} is in {}", self.body);
        self
    }

    pub fn header(&self, name: &str) -> &str {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap()
    }

    /// The target of a confirmation's form, and the body that its hidden fields make.
    #[track_caller]
    pub fn form(&self, start: &str) -> (String, String) {
        let versions = self.body.split(r#"name="version" value=""#).skip(1);
        let fields = versions.map(|rest| format!("version={}&", rest.split('"').next().unwrap()));
        (self.link(start), fields.collect())
    }

    /// The first link or form that leads to a URL which starts with `start`.
    #[track_caller]
    pub fn link(&self, start: &str) -> String {
        let rest =
            self.body.split_once(&format!("\".{start}")).unwrap_or_else(|| panic!("no {start}: {}", self.body)).1;
        format!("{start}{}", rest.split('"').next().unwrap().replace("&amp;", "&"))
    }
}
