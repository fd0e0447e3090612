//! Follows one reply from its first byte to a verdict, and counts its tokens.

use crate::protocol::backend::StreamText;
use http::{HeaderMap, header::CONTENT_TYPE};

use super::{
    Dialect, Finish, Frame, Framing, ReplyError, Usage, framing::Splitter, stencil::Stencil,
};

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
        Self {
            count: counted.unwrap_or(estimate),
            estimated: counted.is_none(),
        }
    }
}

/// What a reader needs to know of the request.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    /// What was asked for. A server that ignores it gives itself away by its content type.
    pub stream: bool,
    pub prompt_bytes: usize,
    /// For a server that was set to another mode than its dialect's usual one.
    pub text: Option<StreamText>,
    /// The largest frame.
    pub limit: usize,
}

pub struct Reader {
    echo_bytes: usize,
    /// For a cumulative stream: its latest text, and how much of that has been handed out.
    cumulative: Option<(String, usize)>,
    dialect: &'static dyn Dialect,
    splitter: Splitter,
    stencil: Stencil,
    streamed: bool,
    usage: Usage,
    output_frames: u32,
    text_bytes: usize,
    finish: Option<Finish>,
    has_frames: bool,
    ended: bool,
}

impl Reader {
    pub fn new(
        dialect: &'static dyn Dialect,
        Reading {
            stream,
            prompt_bytes,
            text,
            limit,
        }: Reading,
        headers: &HeaderMap,
    ) -> Self {
        let comes_as = |kind: &[u8]| {
            headers
                .get(CONTENT_TYPE)
                .is_some_and(|given| given.as_bytes().starts_with(kind))
        };
        let framing = match dialect.framing() {
            Framing::Sse if comes_as(b"application/json") => Framing::Whole,
            Framing::Sse if comes_as(b"text/event-stream") => Framing::Sse,
            framing if stream => framing,
            _ => Framing::Whole,
        };
        Self {
            dialect,
            echo_bytes: if dialect.echoes_prompt() {
                prompt_bytes
            } else {
                0
            },
            cumulative: (text.unwrap_or(dialect.stream_text()) == StreamText::Cumulative
                && framing != Framing::Whole)
                .then(Default::default),
            splitter: Splitter::new(framing, limit),
            stencil: Stencil::default(),
            streamed: framing != Framing::Whole,
            usage: dialect.usage_in_headers(headers),
            output_frames: 0,
            text_bytes: 0,
            finish: None,
            has_frames: false,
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
        let Some(bytes) = self.splitter.next()? else {
            return Ok(None);
        };
        let frame = if self.streamed {
            self.stencil.decode(self.dialect, bytes)
        } else {
            self.dialect.decode_whole(bytes)
        };
        // A server that gives no length and then dies leaves no other sign.
        let is_half = !self.streamed && frame.is_err() && is_half_of_json(bytes);
        let mut frame = frame.map_err(|error| match error {
            ReplyError::Malformed(_) if is_half || self.splitter.ran_out() => {
                ReplyError::Unfinished
            }
            error => error,
        })?;
        frame
            .text
            .drain(..frame.text.floor_char_boundary(self.echo_bytes));
        self.keep_only_news(&mut frame);
        self.usage = Usage {
            prompt: frame.usage.prompt.or(self.usage.prompt),
            cached: frame.usage.cached.or(self.usage.cached),
            output: frame.usage.output.or(self.usage.output),
        };
        self.output_frames = self.output_frames.saturating_add(frame.has_output().into());
        self.text_bytes += frame.text.len();
        self.finish = frame.finish.or(self.finish);
        self.has_frames = true;
        self.ended |= frame.last || !self.streamed;
        Ok(Some(frame))
    }

    /// A frame need not extend the one before: a stop word gets trimmed, and half a character gets completed.
    fn keep_only_news(&mut self, frame: &mut Frame) {
        let is_bare_marker = frame.last && frame.text.is_empty() && frame.finish.is_none();
        let Some((latest, handed_out)) = self.cumulative.as_mut().filter(|_| !is_bare_marker)
        else {
            return;
        };
        let text = std::mem::take(&mut frame.text);
        let settled = if frame.last {
            &text
        } else {
            text.trim_end_matches(char::REPLACEMENT_CHARACTER)
        };
        frame.text = settled[settled.floor_char_boundary(*handed_out)..].into();
        frame.aside = frame.text.is_empty() && text != *latest && text.len() >= latest.len();
        *handed_out = settled.len().max(*handed_out);
        *latest = text;
    }

    /// The whole text of a cumulative stream. Its last frame is the answer, whatever the pieces add up to.
    pub fn revised_text(&self) -> Option<&str> {
        self.cumulative.as_ref().map(|(latest, _)| latest.as_str())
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
        // Even without a marker, a body with no frame at all is not an answer.
        let needs_marker = !self.streamed || self.dialect.marks_its_end() || !self.has_frames;
        if self.ended || !needs_marker {
            Ok(())
        } else {
            Err(ReplyError::Unfinished)
        }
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
        let estimate = if self.streamed {
            self.output_frames
        } else {
            Tokens::guess(self.text_bytes)
        };
        Tokens::counted_or(self.usage.output, estimate)
    }
}

fn is_half_of_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(bytes).is_err_and(|error| error.is_eof())
}
