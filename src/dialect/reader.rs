//! Follows one reply from its first byte to a verdict, and counts its tokens.

use http::{HeaderMap, header::CONTENT_TYPE};

use super::{Dialect, Finish, Frame, Framing, ReplyError, Usage, framing::Splitter};

/// A number of tokens, and whether the engine stands behind it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tokens {
    pub count: u32,
    pub estimated: bool,
}

impl Tokens {
    /// English text runs to about four bytes a token.
    pub fn guess(bytes: usize) -> u32 {
        u32::try_from(bytes.div_ceil(4)).unwrap_or(u32::MAX)
    }

    fn counted_or(counted: Option<u32>, estimate: u32) -> Self {
        Self { count: counted.unwrap_or(estimate), estimated: counted.is_none() }
    }
}

pub struct Reader {
    dialect: &'static dyn Dialect,
    splitter: Splitter,
    streamed: bool,
    usage: Usage,
    output_frames: u32,
    text_bytes: usize,
    finish: Option<Finish>,
    ended: bool,
}

impl Reader {
    /// `stream` is what was asked for. A server that ignores it gives itself away by its content type.
    pub fn new(dialect: &'static dyn Dialect, stream: bool, headers: &HeaderMap, max_event: usize) -> Self {
        let plain_json = headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
        let framing = match dialect.framing() {
            Framing::Sse if plain_json => Framing::Whole,
            framing if stream => framing,
            _ => Framing::Whole,
        };
        Self {
            dialect,
            splitter: Splitter::new(framing, max_event),
            streamed: framing != Framing::Whole,
            usage: dialect.usage_in_headers(headers),
            output_frames: 0,
            text_bytes: 0,
            finish: None,
            ended: false,
        }
    }

    /// Takes the next read, or `None` at the end of the body. Call [`Self::next_frame`] until it is empty after each.
    pub fn feed(&mut self, bytes: Option<&[u8]>) {
        match bytes {
            Some(bytes) => self.splitter.feed(bytes),
            None => self.splitter.close(),
        }
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame>, ReplyError> {
        let Some(bytes) = self.splitter.next()? else { return Ok(None) };
        let frame = if self.streamed { self.dialect.decode(&bytes) } else { self.dialect.decode_whole(&bytes) };
        let frame = frame.map_err(|error| match error {
            ReplyError::Malformed(_) if self.splitter.ran_out() => ReplyError::Unfinished,
            error => error,
        })?;
        self.usage = Usage {
            prompt: frame.usage.prompt.or(self.usage.prompt),
            cached: frame.usage.cached.or(self.usage.cached),
            output: frame.usage.output.or(self.usage.output),
        };
        self.output_frames = self.output_frames.saturating_add(frame.has_output().into());
        self.text_bytes += frame.text.len();
        self.finish = frame.finish.or(self.finish);
        self.ended |= frame.last || !self.streamed;
        Ok(Some(frame))
    }

    pub fn is_streamed(&self) -> bool {
        self.streamed
    }

    /// Whether the end marker has come.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Once the body is over and no frame has failed: whether the reply was whole.
    pub fn verdict(&self) -> Result<(), ReplyError> {
        let needs_marker = !self.streamed || self.dialect.marks_its_end();
        if self.ended || !needs_marker { Ok(()) } else { Err(ReplyError::Unfinished) }
    }

    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    pub fn prompt_tokens(&self, estimate: u32) -> Tokens {
        Tokens::counted_or(self.usage.prompt, estimate)
    }

    pub fn cached_tokens(&self) -> Option<u32> {
        self.usage.cached
    }

    pub fn output_tokens(&self) -> Tokens {
        let estimate = if self.streamed { self.output_frames } else { Tokens::guess(self.text_bytes) };
        Tokens::counted_or(self.usage.output, estimate)
    }
}
