//! Passes a stream's events on to its client, and records what it takes to continue the stream.
//!
//! Only whole events pass, so that another worker's events can follow at any time. The event with
//! which a worker says that it has failed is held back, until it is known whether the stream goes
//! on elsewhere. The first worker's bytes pass unchanged. A later worker's go through a [`Seam`].

use bytes::Bytes;

use super::{
    Interruption, Obstacle, ResumableApi, api_for,
    events::{EventBuffer, data_of, split_events},
    plan::{Continuation, NextEngine, Planner, check_reasoning},
    seam::Seam,
    transcript::Transcript,
};
use crate::{
    dialect::{ReplyError, stencil::Stencil},
    json::Object,
    protocol::backend::Backend,
};

/// Follows one stream, over all the workers that write a part of it.
pub struct Recorder {
    api: &'static dyn ResumableApi,
    backend: Backend,
    /// What it takes to continue the stream, or the reason why that is no longer possible.
    record: Result<Record, Obstacle>,
    buffer: EventBuffer,
    /// The most bytes of an unfinished event that are held back.
    max_event_bytes: usize,
    stencil: Stencil,
    /// Set while the events come from a continuation.
    seam: Option<Seam>,
    /// Whether a continuation has failed to fit the output.
    has_mismatched: bool,
    /// The worker's error event and the whole events after it, which the client has not been sent.
    held_error: Bytes,
    /// Whether the client has been sent the end marker or an error. Any later bytes pass unread.
    is_over: bool,
}

struct Record {
    /// The client's request.
    body: Object,
    transcript: Transcript,
}

/// What becomes of one event.
enum Verdict {
    Pass,
    /// The event is the last that is read. It is passed on.
    End,
    Hold,
}

impl Recorder {
    /// Starts to follow the stream with which an engine of this backend answers a request.
    pub fn new(
        route: &str,
        body: Object,
        backend: Backend,
        max_event_bytes: usize,
    ) -> Result<Self, Obstacle> {
        Ok(Self {
            api: api_for(route, &body, backend)?,
            backend,
            record: Ok(Record {
                body,
                transcript: Transcript::default(),
            }),
            buffer: EventBuffer::default(),
            max_event_bytes,
            stencil: Stencil::default(),
            seam: None,
            has_mismatched: false,
            held_error: Bytes::new(),
            is_over: false,
        })
    }

    /// Takes a worker's next bytes, and returns those for the client. After an interruption, call
    /// [`Self::switch_to`] or [`Self::finish`].
    pub fn push(&mut self, chunk: Bytes) -> (Bytes, Option<Interruption>) {
        if self.is_over {
            return (chunk, None);
        }
        let mut events = self.buffer.push(chunk);
        let mut interruption = None;
        if let Some(seam) = &mut self.seam {
            (events, interruption) = seam.rewrite(&events);
            self.has_mismatched |= interruption.is_some();
        }

        let mut passed_bytes = 0;
        for event in split_events(&events) {
            match self.read_event(event) {
                Verdict::Pass => passed_bytes += event.len(),
                Verdict::End => return (self.end_with(events.clone()), None),
                Verdict::Hold => {
                    self.held_error = events.slice(passed_bytes..);
                    return (
                        events.slice(..passed_bytes),
                        Some(Interruption::WorkerError),
                    );
                }
            }
        }
        if interruption.is_none() && self.buffer.held_bytes() > self.max_event_bytes {
            return (self.end_with(events), None);
        }
        (events, interruption)
    }

    /// Tells whether the client has been sent the stream's end marker, or an error event.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Tells whether a continuation has yet to show that it fits the output so far.
    pub fn is_joining(&self) -> bool {
        self.seam.as_ref().is_some_and(|seam| !seam.has_joined())
    }

    /// Returns the memory that the output so far takes, or `None` if nothing is kept any more.
    pub fn recorded_bytes(&self) -> Option<usize> {
        let record = self.record.as_ref().ok()?;
        Some(record.transcript.allocated_bytes())
    }

    /// Frees the record, since the stream will not be resumed.
    pub fn stop_recording(&mut self, obstacle: Obstacle) {
        if self.record.is_ok() {
            self.record = Err(obstacle);
        }
    }

    /// Fails if the request or the output so far rules a continuation out, on any engine.
    pub fn check(&self) -> Result<(), Obstacle> {
        let record = self.record.as_ref().map_err(|obstacle| *obstacle)?;
        let request = self.api.read_request(&record.body, self.backend)?;
        check_reasoning(&request, &record.transcript.output, self.backend)?;
        self.api.splicer(&record.body, &record.transcript)?;
        Ok(())
    }

    /// Tests whether `engine` can continue the stream, and writes the request that makes it do so.
    pub async fn plan<E: NextEngine>(&self, engine: &E) -> Result<Continuation, E::Error> {
        let record = self.record.as_ref().map_err(|obstacle| *obstacle)?;
        let planner = Planner {
            api: self.api,
            backend: self.backend,
            body: &record.body,
            transcript: &record.transcript,
            has_mismatched: self.has_mismatched,
            engine,
        };
        planner.plan().await
    }

    /// Drops what is held of the broken stream. The next bytes are those of `continuation`.
    pub fn switch_to(&mut self, continuation: Continuation) {
        self.buffer = EventBuffer::default();
        self.held_error = Bytes::new();
        self.seam = Some(continuation.seam);
    }

    /// Stops reading a stream that has ended or is not resumed, and returns the bytes held back.
    pub fn finish(&mut self) -> Bytes {
        let held_error = std::mem::take(&mut self.held_error);
        self.end_with(held_error)
    }

    /// Stops reading the stream, and returns `events` with all that the buffer holds.
    fn end_with(&mut self, events: Bytes) -> Bytes {
        self.is_over = true;
        match self.buffer.take() {
            rest if rest.is_empty() => events,
            rest => [events, rest].concat().into(),
        }
    }

    fn read_event(&mut self, event: &[u8]) -> Verdict {
        let Some(data) = data_of(event) else {
            return Verdict::Pass;
        };
        let recorded = match self.stencil.decode(self.api.dialect(), &data) {
            Ok(frame) if frame.is_last => return Verdict::End,
            Ok(frame) => match &mut self.record {
                Ok(record) => record.transcript.record(&data, &frame),
                Err(_) => Ok(()),
            },
            Err(error) if error.is_workers_fault() => return Verdict::Hold,
            Err(ReplyError::Engine(_) | ReplyError::Aborted(_)) => return Verdict::End,
            Err(_) => Err(Obstacle::Unreadable),
        };
        if let Err(obstacle) = recorded {
            self.stop_recording(obstacle);
        }
        Verdict::Pass
    }
}
