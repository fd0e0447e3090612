//! What happened in each second of a load-test stage, for the charts and the peak throughput. A
//! stage is a period of the test at one level of load. A frame is one event of a streamed reply.

use std::time::Duration;

use super::sample::{RequestSample, SampleOutcome};

/// The timeline covers a week, which bounds its memory. Anything later counts in its last second.
const MAX_SECONDS: usize = 7 * 24 * 3600;
/// The shortest time that a reply's tokens are spread over, which avoids a division by zero.
const MIN_REPLY_SECONDS: f32 = 1e-6;

/// The totals of each second since the stage's start.
#[derive(Debug, Default)]
pub struct Timeline {
    seconds: Vec<Second>,
}

/// The totals of one second of a stage.
#[derive(Debug, Clone, Copy, Default)]
pub struct Second {
    pub output_tokens: f32,
    /// The number of requests that failed in this second.
    pub failed: f32,
    /// The mean number of open requests: the sum of the time that each was open in this second.
    pub open_requests: f32,
    /// The total wait for first output, in seconds, of the requests that were due in this second.
    pub wait_sum: f32,
    /// The number of requests in `wait_sum`.
    pub wait_count: f32,
}

impl Second {
    /// Returns the mean wait for first output of the requests that were due in this second.
    pub fn mean_wait_ms(&self) -> Option<f64> {
        (self.wait_count > 0.0).then(|| f64::from(self.wait_sum / self.wait_count) * 1e3)
    }
}

impl Timeline {
    pub fn seconds(&self) -> &[Second] {
        &self.seconds
    }

    /// Makes sure that the timeline reaches `offset`, a time since the stage's start.
    pub fn extend_to(&mut self, offset: Duration) {
        self.second_at(offset);
    }

    /// Adds a request that has ended. Its open time and tokens go to the seconds in which they
    /// happened, its wait to the second in which it was due, and a failure to the second of its
    /// end. A failed request adds no tokens and no wait.
    pub fn record(&mut self, sample: &RequestSample) {
        let due = sample.due_at - sample.stage_start;
        let sent = sample.sent_at - sample.stage_start;
        let ended = sample.ended_at - sample.stage_start;

        if let SampleOutcome::Failed(_) = sample.outcome {
            self.second_at(ended).failed += 1.0;
            self.add_open_time(sent, ended, 0.0);
            return;
        }

        let tokens = sample.output.tokens as f32;
        if sample.frame_times_us.is_empty() {
            // A reply that was not streamed does not show when its tokens were made, so they are
            // spread evenly over the time that it was open.
            let open_seconds = (ended - sent).as_secs_f32().max(MIN_REPLY_SECONDS);
            self.add_open_time(sent, ended, tokens / open_seconds);
        } else {
            self.add_open_time(sent, ended, 0.0);
            // A frame may hold several tokens, so each gets an equal share of the reply's count.
            let tokens_per_frame = tokens / sample.frame_times_us.len() as f32;
            for &micros in &sample.frame_times_us {
                let arrival = sent + Duration::from_micros(micros);
                self.second_at(arrival).output_tokens += tokens_per_frame;
            }
        }

        let wait = match sample.ttft() {
            Some(ttft) => ttft,
            None if sample.outcome == SampleOutcome::Completed => sample.end_to_end(),
            None => return,
        };
        let second = self.second_at(due);
        second.wait_sum += wait.as_secs_f32();
        second.wait_count += 1.0;
    }

    /// Counts a request as open from `sent` to `ended`, with output at `tokens_per_second`.
    fn add_open_time(&mut self, sent: Duration, ended: Duration, tokens_per_second: f32) {
        for index in sent.as_secs()..=ended.as_secs() {
            let second_start = Duration::from_secs(index);
            let second_end = second_start + Duration::from_secs(1);
            let overlap = (ended.min(second_end) - sent.max(second_start)).as_secs_f32();
            let second = self.second_at(second_start);
            second.open_requests += overlap;
            second.output_tokens += tokens_per_second * overlap;
        }
    }

    /// Returns the second that contains `offset`, and grows the timeline to it if need be.
    fn second_at(&mut self, offset: Duration) -> &mut Second {
        let index = (offset.as_secs() as usize).min(MAX_SECONDS);
        if self.seconds.len() <= index {
            self.seconds.resize(index + 1, Second::default());
        }
        &mut self.seconds[index]
    }
}
