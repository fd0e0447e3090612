//! Encodes an HTTP/1.1 request, and decodes its reply. There is no I/O here.
//!
//! A reply arrives in reads of any size, which the caller appends to one buffer. It calls
//! [`take_head`] until the status line and headers are complete, and then [`Body::take`] after each
//! read. Both remove what they have decoded from the buffer, and leave the rest for the next call.
//!
//! httparse parses the lines, and the body's length is decided as in RFC 9112, section 6. An
//! unfinished body must never pass for a complete one, if it has a length or chunks to show that.
//!
//! For example, a chunked body may come as the reads `5\r\nhel` and `lo\r\n0\r\n\r\n`. The first
//! yields `hel`, and leaves the state `Chunk(2)`. The second yields `lo`, and goes through
//! `ChunkEnd`, `ChunkSize` and `Trailers` to `Over`.

use std::{borrow::Cow, collections::VecDeque, mem::MaybeUninit};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode,
    header::{self, ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING, USER_AGENT},
};
use httparse::Status;
use url::{Position, Url};

use crate::protocol::{AGENT, base_url::BaseUrl};

/// The size limit of a reply's head, and of each line between its chunks.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// The most headers in a reply. hyper has the same limit.
const MAX_HEADERS: usize = 100;
/// Bytes that are reserved for a request's head, so that a usual one needs a single allocation.
const REQUEST_HEAD_CAPACITY: usize = 768;

/// What is wrong with a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("its answer is not HTTP/1.1")]
    Head,
    #[error("its answer's length is unclear")]
    Length,
    #[error("a chunk of its answer is broken")]
    Chunk,
    #[error("its answer's headers are larger than the limit of 64 KiB")]
    TooLarge,
}

/// Returns the pieces of a request: its head, and the pieces of its body. `path` may end with a query.
///
/// `headers` replace the default headers of the same names, but cannot change the body's length.
pub fn encode_request(
    method: &Method,
    server: &BaseUrl,
    path: &str,
    headers: &HeaderMap,
    body: Vec<Bytes>,
) -> VecDeque<Bytes> {
    let (authority, base_path) = server.authority_and_path();
    let mut head = Vec::with_capacity(REQUEST_HEAD_CAPACITY);
    for part in [
        method.as_str(),
        " ",
        base_path,
        &escape_path(path),
        " HTTP/1.1\r\n",
    ] {
        head.extend_from_slice(part.as_bytes());
    }

    let defaults = [
        (HOST, authority),
        (USER_AGENT, AGENT),
        (ACCEPT, "*/*"),
        (CONTENT_TYPE, "application/json"),
    ];
    for (name, value) in &defaults {
        if !headers.contains_key(name) {
            write_header(&mut head, name, value.as_bytes());
        }
    }
    for (name, value) in headers {
        // An empty `Content-Type` stands for none, and only keeps the default away.
        let is_absent = name == CONTENT_TYPE && value.is_empty();
        if name != CONTENT_LENGTH && name != TRANSFER_ENCODING && !is_absent {
            write_header(&mut head, name, value.as_bytes());
        }
    }
    let length = HeaderValue::from(body.iter().map(Bytes::len).sum::<usize>());
    write_header(&mut head, &CONTENT_LENGTH, length.as_bytes());
    head.extend_from_slice(b"\r\n");

    let mut pieces = VecDeque::from(body);
    pieces.push_front(head.into());
    pieces
}

fn write_header(head: &mut Vec<u8>, name: &HeaderName, value: &[u8]) {
    head.extend_from_slice(name.as_ref());
    head.extend_from_slice(b": ");
    head.extend_from_slice(value);
    head.extend_from_slice(b"\r\n");
}

/// Makes a path safe for the request line. A path may hold a model's name, which is any text.
pub fn escape_path(path: &str) -> Cow<'_, str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_".contains(&byte);
    if path.starts_with('/') && path.bytes().all(is_plain) {
        return path.into();
    }
    let relative = path.strip_prefix('/').unwrap_or(path);
    match Url::parse(&format!("http://host/{relative}")) {
        Ok(url) => match path.split_once('?') {
            // A service's query is passed on as it came, since escapes may be part of a signature.
            Some((_, query)) if query.bytes().all(|byte| byte.is_ascii_graphic()) => {
                format!("{}?{query}", url.path()).into()
            }
            _ => url[Position::BeforePath..Position::AfterQuery]
                .to_owned()
                .into(),
        },
        Err(_) => "/".into(),
    }
}

/// A reply's status line and headers.
#[derive(Debug, PartialEq)]
pub struct Head {
    pub status: StatusCode,
    /// The headers, without those that describe the connection, the body's length or the server.
    pub headers: HeaderMap,
    /// Whether the connection may carry another request after this reply.
    pub keep_alive: bool,
    /// The state in which decoding of the body starts.
    pub body: Body,
}

/// Removes a reply's head from the start of `unread`, or returns `None` if it is not complete yet.
/// Interim (1xx) replies are skipped.
///
/// The first `already_seen` bytes were there at the last call. Parsing is tried only if a line has
/// ended since, so a head that trickles in is parsed once for each header and not for each byte.
pub fn take_head(unread: &mut Vec<u8>, mut already_seen: usize) -> Result<Option<Head>, Malformed> {
    loop {
        // A head starts with "HTTP". httparse would skip any number of empty lines before it.
        if unread.first().is_some_and(|&byte| byte != b'H') {
            return Err(Malformed::Head);
        }
        let Some(last_line_end) = memchr::memrchr(b'\n', &unread[already_seen..]) else {
            return incomplete_head(unread);
        };
        let whole_lines = &unread[..=already_seen + last_line_end];

        let mut header_storage = [MaybeUninit::uninit(); MAX_HEADERS];
        let mut response = httparse::Response::new(&mut []);
        let parsed = httparse::ParserConfig::default()
            .parse_response_with_uninit_headers(&mut response, whole_lines, &mut header_storage)
            .map_err(|_| Malformed::Head)?;
        let Status::Complete(size) = parsed else {
            return incomplete_head(unread);
        };
        if size > MAX_HEAD_BYTES {
            return Err(Malformed::TooLarge);
        }
        let head = Head::from_parsed(&response)?;
        unread.drain(..size);
        already_seen = 0;
        if !head.status.is_informational() {
            return Ok(Some(head));
        }
    }
}

/// Asks for more bytes, unless the incomplete head in `unread` is too large already.
fn incomplete_head(unread: &[u8]) -> Result<Option<Head>, Malformed> {
    if unread.len() > MAX_HEAD_BYTES {
        return Err(Malformed::TooLarge);
    }
    Ok(None)
}

impl Head {
    fn from_parsed(response: &httparse::Response) -> Result<Self, Malformed> {
        let code = response.code.ok_or(Malformed::Head)?;
        let status = StatusCode::from_u16(code).map_err(|_| Malformed::Head)?;
        let mut headers = HeaderMap::new();
        // This is the minor version: only HTTP/1.1 keeps a connection open by default.
        let mut keep_alive = response.version == Some(1);
        let mut length = None;
        let mut encoding = None;

        for &httparse::Header { name, value } in &*response.headers {
            let mut items = value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
            match HeaderName::from_bytes(name.as_bytes()).map_err(|_| Malformed::Head)? {
                header::CONNECTION => {
                    if items.any(|item| item.eq_ignore_ascii_case(b"close")) {
                        keep_alive = false;
                    }
                }
                // Only the last encoding in the list decides how the body ends.
                TRANSFER_ENCODING => encoding = items.next_back(),
                // A length may be repeated, but every copy must be the same.
                CONTENT_LENGTH => {
                    for item in items {
                        let this_length = parse_length(item).ok_or(Malformed::Length)?;
                        if length.is_some_and(|earlier| earlier != this_length) {
                            return Err(Malformed::Length);
                        }
                        length = Some(this_length);
                    }
                }
                header::DATE | header::SERVER | header::TRAILER | header::UPGRADE => {}
                name if name == "keep-alive" => {}
                name => {
                    let value = HeaderValue::from_bytes(value).map_err(|_| Malformed::Head)?;
                    headers.append(name, value);
                }
            }
        }

        // The request did not ask to switch protocols.
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return Err(Malformed::Head);
        }
        // The encoding wins over a length. The server may have meant the length, though, and what
        // is then left on the connection must not pass for the next reply.
        if encoding.is_some() && length.is_some() {
            keep_alive = false;
        }
        let body = Body::initial(status, encoding, length);
        Ok(Self {
            status,
            headers,
            keep_alive,
            body,
        })
    }
}

/// Parses a `Content-Length`. Rust's parser allows a leading `+`, which HTTP does not.
fn parse_length(digits: &[u8]) -> Option<u64> {
    if digits.starts_with(b"+") {
        return None;
    }
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The state of decoding a reply's body: what is expected next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body {
    /// This many more bytes of a body with a `Content-Length`.
    Remaining(u64),
    /// Content until the server closes the connection.
    UntilClose,
    /// The line that gives the next chunk's size.
    ChunkSize,
    /// This many more bytes of the current chunk.
    Chunk(u64),
    /// The line break after a chunk.
    ChunkEnd,
    /// Header lines after the last chunk, up to an empty line. They are ignored.
    Trailers,
    /// Nothing: the body has ended.
    Over,
}

impl Body {
    /// Returns the first state, given the last `Transfer-Encoding` and the `Content-Length`.
    fn initial(status: StatusCode, encoding: Option<&[u8]>, length: Option<u64>) -> Self {
        if matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
            return Self::Over;
        }
        match (encoding, length) {
            (Some(encoding), _) if encoding.eq_ignore_ascii_case(b"chunked") => Self::ChunkSize,
            (None, Some(0)) => Self::Over,
            (None, Some(length)) => Self::Remaining(length),
            _ => Self::UntilClose,
        }
    }

    /// Decodes `unread`, and returns the content in it. An unfinished line, or whatever follows the
    /// body, stays in `unread`.
    ///
    /// The content is moved to the front of the buffer and returned in that same allocation. If an
    /// error follows some content, the content is returned first, and the error by the next call.
    pub fn take(&mut self, unread: &mut Vec<u8>) -> Result<Vec<u8>, Malformed> {
        let mut consumed = 0;
        let mut content_length = 0;
        while consumed < unread.len() {
            let is_content = matches!(self, Self::Remaining(_) | Self::UntilClose | Self::Chunk(_));
            let size = match self.advance(&unread[consumed..]) {
                Ok(Some(size)) => size,
                Err(error) if content_length == 0 => return Err(error),
                Ok(None) | Err(_) => break,
            };
            if is_content {
                unread.copy_within(consumed..consumed + size, content_length);
                content_length += size;
            }
            consumed += size;
        }
        let leftover = unread.split_off(consumed);
        let mut content = std::mem::replace(unread, leftover);
        content.truncate(content_length);
        Ok(content)
    }

    /// Moves past the next line or run of content in `bytes`, and returns its size. Returns `None`
    /// if a line is unfinished, or the body has ended.
    fn advance(&mut self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        let available = bytes.len() as u64;
        let (size, next_state) = match *self {
            Self::Over => return Ok(None),
            Self::UntilClose => (bytes.len(), Self::UntilClose),
            Self::Remaining(left) if left > available => {
                (bytes.len(), Self::Remaining(left - available))
            }
            Self::Remaining(left) => (left as usize, Self::Over),
            Self::Chunk(left) if left > available => (bytes.len(), Self::Chunk(left - available)),
            Self::Chunk(left) => (left as usize, Self::ChunkEnd),
            Self::ChunkSize | Self::ChunkEnd | Self::Trailers => {
                let Some(line) = first_line(bytes)? else {
                    return Ok(None);
                };
                (line.len(), self.after_line(line).ok_or(Malformed::Chunk)?)
            }
        };
        *self = next_state;
        Ok(Some(size))
    }

    /// Returns the state that follows `line`, or `None` if that line may not come here.
    fn after_line(self, line: &[u8]) -> Option<Self> {
        match (self, line) {
            (Self::ChunkEnd, b"\r\n") => Some(Self::ChunkSize),
            (Self::Trailers, b"\r\n") => Some(Self::Over),
            (Self::Trailers, _) => Some(Self::Trailers),
            // httparse would read an empty line as size 0, and a broken body would pass for whole.
            (Self::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(line) {
                    Ok(Status::Complete((_, 0))) => Some(Self::Trailers),
                    Ok(Status::Complete((_, size))) => Some(Self::Chunk(size)),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

/// Returns the first line of `bytes` with its line break, or `None` if it is unfinished.
fn first_line(bytes: &[u8]) -> Result<Option<&[u8]>, Malformed> {
    let searched = &bytes[..bytes.len().min(MAX_HEAD_BYTES)];
    match memchr::memchr(b'\n', searched) {
        Some(end) => Ok(Some(&bytes[..=end])),
        None if bytes.len() < MAX_HEAD_BYTES => Ok(None),
        None => Err(Malformed::Chunk),
    }
}
