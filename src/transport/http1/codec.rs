//! The bytes of an HTTP/1.1 exchange, as a client sees them. httparse reads the lines, and this follows RFC 9112 §6.

use std::{borrow::Cow, collections::VecDeque, mem::MaybeUninit};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{self, ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING, USER_AGENT},
};
use httparse::Status;

use crate::protocol::{AGENT, base_url::BaseUrl};

/// For a reply's head, and for each line between its chunks.
const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 100;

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

/// A request in pieces. `headers` replace the usual ones of the same names.
pub fn post(
    server: &BaseUrl,
    path: &str,
    headers: &HeaderMap,
    body: Vec<Bytes>,
) -> VecDeque<Bytes> {
    let (authority, root) = server.authority_and_path();
    let mut head = Vec::with_capacity(768);
    let mut write = |parts: &[&[u8]]| parts.iter().for_each(|part| head.extend_from_slice(part));
    write(&[
        b"POST ",
        root.as_bytes(),
        escaped(path).as_bytes(),
        b" HTTP/1.1\r\n",
    ]);

    let length = HeaderValue::from(body.iter().map(Bytes::len).sum::<usize>());
    let usual = [
        (HOST, authority),
        (USER_AGENT, AGENT),
        (ACCEPT, "*/*"),
        (CONTENT_TYPE, "application/json"),
    ];
    let usual = usual
        .iter()
        .filter(|(name, _)| !headers.contains_key(name))
        .map(|(name, text)| (name, text.as_bytes()));
    let given = headers
        .iter()
        .filter(|(name, _)| **name != CONTENT_LENGTH && **name != TRANSFER_ENCODING);
    for (name, value) in usual.chain(given.map(|(name, value)| (name, value.as_bytes()))) {
        write(&[name.as_ref(), b": ", value, b"\r\n"]);
    }
    write(&[b"content-length: ", length.as_bytes(), b"\r\n\r\n"]);

    let mut pieces = VecDeque::from(body);
    pieces.push_front(head.into());
    pieces
}

/// A path may hold a model's name, which is any text.
fn escaped(path: &str) -> Cow<'_, str> {
    if path.starts_with('/')
        && path
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"/-_".contains(&byte))
    {
        return path.into();
    }
    let url = url::Url::parse(&format!(
        "http://host/{}",
        path.strip_prefix('/').unwrap_or(path)
    ));
    url.map_or("/".into(), |url| url.path().to_owned().into())
}

#[derive(Debug, PartialEq)]
pub struct Head {
    pub status: StatusCode,
    /// Without those that describe the connection or the server.
    pub headers: HeaderMap,
    pub keeps_alive: bool,
    pub body: Body,
}

/// Takes a reply's head off the start of `unread`, once it is whole. Interim replies are passed over.
///
/// The first `seen` bytes were there at the last call. Only a new line's end is worth another parse, so a head that
/// trickles in is parsed once for each header and not for each byte.
pub fn take_head(unread: &mut Vec<u8>, mut seen: usize) -> Result<Option<Head>, Malformed> {
    loop {
        // httparse would pass over any number of empty lines.
        if unread.first().is_some_and(|&byte| byte != b'H') {
            return Err(Malformed::Head);
        }
        let Some(end) = memchr::memrchr(b'\n', &unread[seen..]).map(|at| seen + at) else {
            return if unread.len() <= MAX_HEAD {
                Ok(None)
            } else {
                Err(Malformed::TooLarge)
            };
        };
        let (mut lines, mut reply) = (
            [MaybeUninit::uninit(); MAX_HEADERS],
            httparse::Response::new(&mut []),
        );
        let parsed = httparse::ParserConfig::default().parse_response_with_uninit_headers(
            &mut reply,
            &unread[..=end],
            &mut lines,
        );
        let (size, head) = match parsed.map_err(|_| Malformed::Head)? {
            Status::Complete(size) if size <= MAX_HEAD => (size, Head::of(&reply)?),
            Status::Partial if unread.len() <= MAX_HEAD => return Ok(None),
            _ => return Err(Malformed::TooLarge),
        };
        unread.drain(..size);
        seen = 0;
        if !head.status.is_informational() {
            return Ok(Some(head));
        }
    }
}

impl Head {
    fn of(reply: &httparse::Response) -> Result<Self, Malformed> {
        let status = reply
            .code
            .and_then(|code| StatusCode::from_u16(code).ok())
            .ok_or(Malformed::Head)?;
        let (mut headers, mut keeps_alive) = (HeaderMap::new(), reply.version == Some(1));
        let (mut length, mut is_chunked) = (None, None);
        for &httparse::Header { name, value } in &*reply.headers {
            let mut words = value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
            match HeaderName::from_bytes(name.as_bytes()).map_err(|_| Malformed::Head)? {
                header::CONNECTION => {
                    keeps_alive &= !words.any(|word| word.eq_ignore_ascii_case(b"close"))
                }
                TRANSFER_ENCODING => {
                    is_chunked = words
                        .next_back()
                        .map(|last| last.eq_ignore_ascii_case(b"chunked"))
                }
                CONTENT_LENGTH => {
                    for word in words {
                        length = Some(
                            decimal(word)
                                .filter(|&new| length.is_none_or(|old| old == new))
                                .ok_or(Malformed::Length)?,
                        );
                    }
                }
                header::DATE | header::SERVER | header::TRAILER | header::UPGRADE => {}
                name if name == "keep-alive" => {}
                name => {
                    _ = headers.append(
                        name,
                        HeaderValue::from_bytes(value).map_err(|_| Malformed::Head)?,
                    )
                }
            }
        }
        let body = match (status.as_u16(), is_chunked, length) {
            (101, ..) => return Err(Malformed::Head),
            (204 | 304, ..) | (_, None, Some(0)) => Body::Over,
            (_, Some(true), _) => Body::ChunkSize,
            (_, None, Some(length)) => Body::Rest(length),
            _ => Body::UntilClose,
        };
        // A server that gives two lengths may have meant the other.
        keeps_alive &= is_chunked.is_none() || length.is_none();
        Ok(Self {
            status,
            headers,
            keeps_alive,
            body,
        })
    }
}

fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits)
        .ok()
        .filter(|text| !text.starts_with('+'))?
        .parse()
        .ok()
}

/// What comes next of a reply's body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body {
    Rest(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Over,
}

impl Body {
    /// Takes the content out of `unread`, whose memory it keeps. Half a line, or what follows the body, is left there.
    ///
    /// Content that precedes a fault is returned first, and the fault by the next call.
    pub fn take(&mut self, unread: &mut Vec<u8>) -> Result<Vec<u8>, Malformed> {
        let (mut read, mut kept) = (0, 0);
        while read < unread.len() {
            let is_content = matches!(self, Self::Rest(_) | Self::UntilClose | Self::Chunk(_));
            let size = match self.step(&unread[read..]) {
                Ok(Some(size)) => size,
                Err(fault) if kept == 0 => return Err(fault),
                Ok(None) | Err(_) => break,
            };
            if is_content {
                unread.copy_within(read..read + size, kept);
                kept += size;
            }
            read += size;
        }
        let left = unread.split_off(read);
        unread.truncate(kept);
        Ok(std::mem::replace(unread, left))
    }

    /// Moves past the next part, and returns its size. `None` if it needs more bytes, or wants none.
    fn step(&mut self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        let available = bytes.len() as u64;
        let (size, next) = match *self {
            Self::Over => return Ok(None),
            Self::UntilClose => (bytes.len(), Self::UntilClose),
            Self::Rest(left) if left > available => (bytes.len(), Self::Rest(left - available)),
            Self::Rest(left) => (left as usize, Self::Over),
            Self::Chunk(left) if left > available => (bytes.len(), Self::Chunk(left - available)),
            Self::Chunk(left) => (left as usize, Self::ChunkEnd),
            Self::ChunkSize | Self::ChunkEnd | Self::Trailers => {
                let Some(end) = memchr::memchr(b'\n', &bytes[..bytes.len().min(MAX_HEAD)]) else {
                    return if bytes.len() < MAX_HEAD {
                        Ok(None)
                    } else {
                        Err(Malformed::Chunk)
                    };
                };
                (
                    end + 1,
                    self.after_line(&bytes[..=end]).ok_or(Malformed::Chunk)?,
                )
            }
        };
        *self = next;
        Ok(Some(size))
    }

    fn after_line(self, line: &[u8]) -> Option<Self> {
        match (self, line) {
            (Self::ChunkEnd, b"\r\n") => Some(Self::ChunkSize),
            (Self::Trailers, b"\r\n") => Some(Self::Over),
            (Self::Trailers, _) => Some(Self::Trailers),
            // httparse would read an empty line as 0, which would pass a broken body off as a whole one.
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
