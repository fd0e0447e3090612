//! A batching GPU server as arithmetic. It has no clock: it says how long each step takes, and the caller waits.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use hashlink::LinkedHashSet;

/// Prompts are cached in blocks of this many tokens.
pub const BLOCK_TOKENS: u32 = 16;

/// What an engine is made of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hardware {
    /// Divides every time below.
    pub speed: f64,
    /// Requests that run at once.
    pub slots: u32,
    /// The fixed time of a step.
    pub step: Duration,
    /// What each running request adds to it.
    pub per_request: Duration,
    /// What each prompt token that it reads adds to it.
    pub per_prefill_token: Duration,
    /// The most prompt tokens that one step reads.
    pub prefill_chunk: u32,
    /// The size of the prefix cache.
    pub cache_tokens: u32,
}

impl Hardware {
    /// The engine that the benchmarks assume.
    pub const REFERENCE: Self = Self {
        speed: 1.0,
        slots: 16,
        step: Duration::from_millis(12),
        per_request: Duration::from_micros(800),
        per_prefill_token: Duration::from_micros(250),
        prefill_chunk: 2048,
        cache_tokens: 12 * 3000,
    };
}

#[derive(Debug, Clone)]
pub struct Job {
    pub id: u64,
    pub prompt_tokens: u32,
    /// A hash for each whole block of the prompt, covering all before it too.
    pub blocks: Vec<u64>,
    pub output_tokens: u32,
}

impl Job {
    pub fn new<T: Hash>(id: u64, prompt: impl IntoIterator<Item = T>, output_tokens: u32) -> Self {
        let (mut hasher, mut blocks, mut prompt_tokens) = (DefaultHasher::new(), Vec::new(), 0);
        for token in prompt {
            token.hash(&mut hasher);
            prompt_tokens += 1;
            blocks.extend((prompt_tokens % BLOCK_TOKENS == 0).then(|| hasher.finish()));
        }
        Self {
            id,
            prompt_tokens: prompt_tokens.max(1),
            blocks,
            output_tokens: output_tokens.max(1),
        }
    }
}

/// A job's new token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Output {
    /// The job's id.
    pub job: u64,
    /// Its tokens so far.
    pub written: u32,
    /// The part of its prompt that was cached.
    pub cached_tokens: u32,
    /// Whether that ends it.
    pub is_last: bool,
}

#[derive(Debug)]
pub struct Model {
    hardware: Hardware,
    waiting: VecDeque<Job>,
    running: Vec<Running>,
    cache: Cache,
}

#[derive(Debug)]
struct Running {
    job: Job,
    cached_tokens: u32,
    unread: u32,
    written: u32,
}

impl Model {
    pub fn new(hardware: Hardware) -> Self {
        let cache = Cache {
            capacity: (hardware.cache_tokens / BLOCK_TOKENS) as usize,
            ..Cache::default()
        };
        Self {
            hardware,
            waiting: VecDeque::new(),
            running: Vec::new(),
            cache,
        }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn submit(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub fn abort(&mut self, id: u64) {
        self.waiting.retain(|job| job.id != id);
        self.running.retain(|running| running.job.id != id);
    }

    /// Starts a step and says how long it takes, or `None` if there is nothing to do.
    pub fn begin_step(&mut self) -> Option<Duration> {
        let Hardware {
            speed,
            slots,
            step,
            per_request,
            per_prefill_token,
            prefill_chunk,
            ..
        } = self.hardware;
        while let Some(job) = self
            .waiting
            .pop_front_if(|_| self.running.len() < slots as usize)
        {
            // The last token is always read, since it is what yields the first output.
            let cached_tokens =
                (self.cache.warm_blocks(&job.blocks) * BLOCK_TOKENS).min(job.prompt_tokens - 1);
            self.running.push(Running {
                cached_tokens,
                unread: job.prompt_tokens - cached_tokens,
                written: 0,
                job,
            });
        }
        let mut read = 0;
        for running in &mut self.running {
            let share = running.unread.min(prefill_chunk - read);
            running.unread -= share;
            read += share;
        }
        let batch = self.running.len() as u32;
        (batch > 0).then(|| (step + per_request * batch + per_prefill_token * read).div_f64(speed))
    }

    /// Ends the step: every job whose prompt has been read gets a token.
    pub fn end_step(&mut self, mut emit: impl FnMut(Output)) {
        self.running.retain_mut(
            |Running {
                 job,
                 cached_tokens,
                 unread,
                 written,
             }| {
                if *unread > 0 {
                    return true;
                }
                if *written == 0 {
                    self.cache.store(&job.blocks);
                }
                *written += 1;
                let is_last = *written == job.output_tokens;
                emit(Output {
                    job: job.id,
                    written: *written,
                    cached_tokens: *cached_tokens,
                    is_last,
                });
                !is_last
            },
        );
    }
}

/// Keeps the blocks that were used last.
#[derive(Debug, Default)]
struct Cache {
    capacity: usize,
    /// The least recently used comes first.
    blocks: LinkedHashSet<u64>,
}

impl Cache {
    fn warm_blocks(&self, blocks: &[u64]) -> u32 {
        blocks
            .iter()
            .take_while(|block| self.blocks.contains(*block))
            .count() as u32
    }

    fn store(&mut self, blocks: &[u64]) {
        // Back to front, so that a prompt loses its end first: a block is of no use without those before it.
        for &block in blocks.iter().take(self.capacity).rev() {
            self.blocks.insert(block);
        }
        while self.blocks.len() > self.capacity {
            self.blocks.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the jobs to their end, and returns the microsecond of each output.
    fn run(model: &mut Model, jobs: impl IntoIterator<Item = Job>) -> Vec<(u128, Output)> {
        jobs.into_iter().for_each(|job| model.submit(job));
        let (mut now, mut outputs) = (Duration::ZERO, Vec::new());
        while let Some(step) = model.begin_step() {
            now += step;
            model.end_step(|output| outputs.push((now.as_micros(), output)));
        }
        outputs
    }

    fn times(hardware: Hardware, jobs: impl IntoIterator<Item = Job>) -> Vec<u128> {
        run(&mut Model::new(hardware), jobs)
            .into_iter()
            .map(|(time, _)| time)
            .collect()
    }

    #[test]
    fn the_prompt_is_read_in_chunks_before_the_first_token() {
        let job = || [Job::new(1, 0..3000, 2)];
        assert_eq!(
            times(Hardware::REFERENCE, job()),
            [2 * 12_800 + 750_000, 3 * 12_800 + 750_000]
        );
        assert_eq!(
            times(
                Hardware {
                    speed: 2.0,
                    ..Hardware::REFERENCE
                },
                job()
            )[0],
            12_800 + 375_000
        );
    }

    #[test]
    fn a_batch_slows_each_step_and_the_rest_wait_for_a_slot() {
        let jobs = (0..3).map(|id| Job::new(id, [id], 1));
        assert_eq!(
            times(
                Hardware {
                    slots: 2,
                    ..Hardware::REFERENCE
                },
                jobs
            ),
            [14_100, 14_100, 14_100 + 13_050]
        );
    }

    #[test]
    fn twelve_long_prefixes_stay_warm_and_a_thirteenth_evicts_the_oldest() {
        let mut model = Model::new(Hardware::REFERENCE);
        let mut cached = |prefix: u32| {
            run(&mut model, [Job::new(0, (0..3000).map(|i| (prefix, i)), 1)])[0]
                .1
                .cached_tokens
        };
        assert!((0..12).all(|prefix| cached(prefix) == 0));
        assert!((0..12).all(|prefix| cached(prefix) == 2992));
        assert_eq!((cached(12), cached(1)), (0, 2992));
        assert!(cached(0) < 200);
    }

    #[test]
    fn an_aborted_job_makes_no_more_tokens() {
        let mut model = Model::new(Hardware::REFERENCE);
        model.submit(Job::new(1, ["hi"], 100));
        model.begin_step();
        model.abort(1);
        model.end_step(|output| panic!("{output:?}"));
        assert_eq!(model.begin_step(), None);
    }
}
