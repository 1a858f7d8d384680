//! Reads one HTTP/1 request and writes one response, each within a size and a time.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use super::params::Params;
use super::permits::Permit;
use super::status::Status;

/// A proxy's single sign-on can add tens of kilobytes of cookies.
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 100;

/// The largest form is a page's worth of task ids.
const MAX_BODY_BYTES: usize = 64 << 10;

const READ_TIME: Duration = Duration::from_secs(5);

/// Enough to download the largest payload at about 1 MB a second.
const WRITE_TIME: Duration = Duration::from_secs(60);

/// Pages may use only the dashboard's own files, and nothing inline.
const SECURITY_HEADERS: &str = "\
    Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'\r\n\
    X-Content-Type-Options: nosniff\r\n\
    Referrer-Policy: same-origin\r\n\
    Cross-Origin-Resource-Policy: same-origin\r\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Get,
    Head,
    Post,
}

pub(super) struct Request {
    pub method: Method,
    /// The path's last segment. What comes before it is a proxy's prefix, and all links are relative to that.
    pub route: String,
    /// What comes before the route, with its escapes decoded.
    pub prefix: String,
    /// The query's fields, followed by those of a posted form.
    pub params: Params,
    headers: Vec<(String, String)>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    /// Whether the browser reached the first proxy over TLS. Each further proxy may add its own scheme.
    pub fn is_https(&self) -> bool {
        let says_https = |(name, value): &(String, String)| match name.to_ascii_lowercase().as_str() {
            "x-forwarded-proto" => value.split(',').any(|scheme| scheme.trim().eq_ignore_ascii_case("https")),
            "forwarded" => value.to_ascii_lowercase().replace('"', "").contains("proto=https"),
            "origin" => value.trim().starts_with("https:"),
            _ => false,
        };
        self.headers.iter().any(says_https)
    }

    pub fn cookies<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let lists = self.headers.iter().filter(|(header, _)| header.eq_ignore_ascii_case("cookie"));
        let pairs = lists.flat_map(|(_, list)| list.split(';')).filter_map(|pair| pair.trim().split_once('='));
        pairs.filter(move |(other, _)| *other == name).map(|(_, value)| value)
    }

    /// Returns the request without its form, and the size of its head, or `None` if the head is incomplete.
    fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Response> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let size = match head.parse(bytes) {
            Ok(httparse::Status::Complete(size)) if size <= MAX_HEAD_BYTES => size,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
            Ok(_) | Err(httparse::Error::TooManyHeaders) => {
                return Err(Response::text(
                    Status::HeadersTooLarge,
                    "a request may have 100 headers and a head of 64 KiB",
                ));
            }
            Err(error) => return Err(Response::text(Status::BadRequest, &format!("not an HTTP request: {error}"))),
        };
        let method = match head.method {
            Some("GET") => Method::Get,
            Some("HEAD") => Method::Head,
            Some("POST") => Method::Post,
            _ => {
                let refusal = Response::text(Status::MethodNotAllowed, "the methods are GET, HEAD and POST");
                return Err(refusal.header("Allow", "GET, HEAD, POST"));
            }
        };
        let target = head.path.unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let headers =
            head.headers.iter().map(|header| (header.name.into(), String::from_utf8_lossy(header.value).into()));
        let (prefix, route) = path.rsplit_once('/').unwrap_or(("", path));
        let prefix = Params::parse(prefix.as_bytes()).iter().flat_map(|(name, value)| [name, value]).collect();
        let route = route.into();
        Ok(Some((
            Self { method, route, prefix, params: Params::parse(query.as_bytes()), headers: headers.collect() },
            size,
        )))
    }

    fn body_size(&self) -> Result<usize, Response> {
        if self.header("transfer-encoding").is_some() {
            return Err(Response::text(Status::LengthRequired, "send a body with Content-Length"));
        }
        match self.header("content-length").map_or(Ok(0), str::parse) {
            Ok(size) if size <= MAX_BODY_BYTES => Ok(size),
            Ok(_) => Err(Response::text(Status::ContentTooLarge, "a request's body may have at most 64 KiB")),
            Err(_) => Err(Response::text(Status::BadRequest, "Content-Length is not a number")),
        }
    }
}

/// Returns `None` if the client left, or sent nothing, as a browser does on a spare connection.
pub(super) fn read_request(stream: &TcpStream) -> Result<Option<Request>, Response> {
    let mut stream = Timed::new(stream, READ_TIME);
    let too_slow = || Response::text(Status::RequestTimeout, "a request must arrive within 5 s");
    let (mut bytes, mut chunk) = (Vec::new(), [0; 8192]);
    let (mut request, head_size) = loop {
        match stream.read(&mut chunk) {
            Ok(0) => return Ok(None),
            Ok(size) => bytes.extend_from_slice(&chunk[..size]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(_) if bytes.is_empty() => return Ok(None),
            Err(_) => return Err(too_slow()),
        }
        if let Some(parsed) = Request::parse(&bytes)? {
            break parsed;
        }
    };
    let mut body = vec![0; request.body_size()?];
    if request.header("expect").is_some_and(|expected| expected.eq_ignore_ascii_case("100-continue")) {
        stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").map_err(|_| too_slow())?;
    }
    bytes[head_size..].chain(stream).read_exact(&mut body).map_err(|_| too_slow())?;
    if request.method == Method::Post {
        request.params.append(Params::parse(&body));
    }
    Ok(Some(request))
}

/// Closing a socket that has unread input resets the connection, and the client would lose the refusal.
pub(super) fn discard_input(stream: &TcpStream) {
    drop(stream.shutdown(Shutdown::Write));
    drop(io::copy(&mut Timed::new(stream, Duration::from_secs(1)).take(16 << 20), &mut io::sink()));
}

pub(super) struct Response {
    status: Status,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    is_head_only: bool,
    permit: Option<Box<Permit>>,
}

impl Response {
    pub fn new(status: Status, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        let headers = vec![("Content-Type", content_type.into())];
        Self { status, headers, body: body.into(), is_head_only: false, permit: None }
    }

    pub fn text(status: Status, line: &str) -> Self {
        Self::new(status, "text/plain; charset=utf-8", format!("{line}\n"))
    }

    /// `value` must be a constant or percent-encoded.
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Holds `permit` until the response has been sent, which bounds how many large ones are in memory.
    pub fn holding(self, permit: Permit) -> Self {
        Self { permit: Some(Box::new(permit)), ..self }
    }

    pub fn for_method(self, method: Method) -> Self {
        Self { is_head_only: method == Method::Head, ..self }
    }

    pub fn write(self, stream: &TcpStream) -> io::Result<()> {
        let (status, size) = (self.status.line(), self.body.len());
        let mut head =
            format!("HTTP/1.1 {status}\r\nContent-Length: {size}\r\nConnection: close\r\n{SECURITY_HEADERS}");
        if !self.headers.iter().any(|(name, _)| *name == "Cache-Control") {
            head += "Cache-Control: no-store\r\n";
        }
        head.extend(self.headers.iter().flat_map(|(name, value)| [*name, ": ", value, "\r\n"]).chain(["\r\n"]));
        stream.set_nodelay(true)?;
        let mut stream = Timed::new(stream, WRITE_TIME);
        stream.write_all(head.as_bytes())?;
        let written = if self.is_head_only { Ok(()) } else { stream.write_all(&self.body) };
        drop(self.permit);
        written
    }
}

/// A stream with one deadline for all its reads and writes. A socket's own timeout starts again with every byte.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    fn new(stream: &'a TcpStream, time: Duration) -> Self {
        Self { stream, deadline: Instant::now() + time }
    }

    fn time_left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.time_left()?)?;
        self.stream.read(buffer)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.time_left()?)?;
        self.stream.write(buffer)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
