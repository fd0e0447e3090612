//! The timing of a GPU inference server with continuous batching, as pure arithmetic.
//!
//! Routing and scaling can be judged without a GPU only if the stand-in slows down as a real engine
//! does: with the size of its batch, and with the prompts that it has to prefill. The model has no
//! clock. It says how long each step takes, and the caller waits, in real or in virtual time.
//!
//! The engine works in steps, and a job is the work of one request. A step first fills the free
//! slots with waiting jobs, in order of arrival. It then prefills up to `prefill_chunk` uncached
//! prompt tokens, oldest job first (chunked prefill). At its end, every job whose prompt is fully
//! prefilled gets one output token. A step takes
//!
//! ```text
//! (step + per_request × running jobs + per_prefill_token × prefilled tokens) / speed
//! ```
//!
//! For example, a lone job with 3,000 uncached prompt tokens on [`Hardware::REFERENCE`] needs two
//! steps for its first token: 12 + 0.8 + 0.25 × 2,048 = 524.8 ms, and 12 + 0.8 + 0.25 × 952 = 250.8
//! ms. Each further token takes 12.8 ms, or 24.8 ms when all 16 slots are busy. The same prompt
//! sent again finds 2,992 tokens (187 whole blocks) in the prefix cache, and has its first token
//! after 12.8 + 0.25 × 8 = 14.8 ms.
//!
//! The reference constants are assumptions that the benchmarks share, and `benches/routing` varies
//! the times, the slots and the cache by a factor of four. `usher plan --speeds` fits the three
//! times to a real engine.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use hashlink::LinkedHashSet;

/// Tokens in one block of the prefix cache. Only whole blocks are cached.
pub const BLOCK_TOKENS: u32 = 16;

/// The speed and the size of a simulated engine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hardware {
    /// What the time of every step is divided by, so 2.0 is twice as fast.
    pub speed: f64,
    /// Requests that run at once.
    pub slots: u32,
    /// The fixed time of a step.
    pub step: Duration,
    /// The time that each running request adds to a step.
    pub per_request: Duration,
    /// The time that each prefilled prompt token adds to a step.
    pub per_prefill_token: Duration,
    /// The most prompt tokens that one step prefills, over all its requests.
    pub prefill_chunk: u32,
    /// The size of the prefix cache, in tokens.
    pub cache_tokens: u32,
}

impl Hardware {
    /// The engine that the benchmarks assume. Its cache holds twelve prefixes of 3,000 tokens.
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

/// The work that one request gives the engine.
#[derive(Debug, Clone)]
pub struct Job {
    /// Chosen by the caller, and repeated in each [`TokenEvent`].
    pub id: u64,
    pub prompt_tokens: u32,
    /// For each whole block of the prompt, a hash of the prompt up to that block's end.
    pub block_hashes: Vec<u64>,
    /// How many tokens the engine will generate.
    pub output_tokens: u32,
}

impl Job {
    /// Makes a job from the tokens of its prompt. The prompt and the output each count as at least
    /// one token.
    pub fn new<T: Hash>(id: u64, prompt: impl IntoIterator<Item = T>, output_tokens: u32) -> Self {
        let mut hasher = DefaultHasher::new();
        let mut block_hashes = Vec::new();
        let mut prompt_tokens = 0;
        for token in prompt {
            token.hash(&mut hasher);
            prompt_tokens += 1;
            if prompt_tokens % BLOCK_TOKENS == 0 {
                block_hashes.push(hasher.finish());
            }
        }
        Self {
            id,
            prompt_tokens: prompt_tokens.max(1),
            block_hashes,
            output_tokens: output_tokens.max(1),
        }
    }
}

/// Says that the engine has generated one more token for a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TokenEvent {
    /// The id of the job that got the token.
    pub job_id: u64,
    /// The job's output tokens so far, this token included.
    pub output_tokens: u32,
    /// How many of the job's prompt tokens were found in the prefix cache.
    pub cached_tokens: u32,
    /// Whether this token finishes the job.
    pub is_last: bool,
}

impl TokenEvent {
    /// Returns whether this is the job's first output token.
    pub fn is_first(&self) -> bool {
        self.output_tokens == 1
    }
}

/// One engine's queue, batch and prefix cache. Call [`Self::begin_step`], let the time that it
/// returns pass, and then call [`Self::end_step`].
#[derive(Debug)]
pub struct TimingModel {
    hardware: Hardware,
    waiting: VecDeque<Job>,
    running: Vec<RunningJob>,
    cache: BlockCache,
}

/// A job that has a slot.
#[derive(Debug)]
struct RunningJob {
    job: Job,
    /// Prompt tokens that were in the prefix cache when the job got its slot.
    cached_tokens: u32,
    /// Prompt tokens that are still to be prefilled.
    prefill_left: u32,
    /// Output tokens so far.
    generated: u32,
}

impl TimingModel {
    pub fn new(hardware: Hardware) -> Self {
        let cache = BlockCache {
            capacity: (hardware.cache_tokens / BLOCK_TOKENS) as usize,
            blocks: LinkedHashSet::new(),
        };
        Self {
            hardware,
            waiting: VecDeque::new(),
            running: Vec::new(),
            cache,
        }
    }

    /// Returns the number of jobs that have a slot.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Returns the number of jobs that wait for a slot.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Queues a job. It can get a slot when the next step begins.
    pub fn submit(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    /// Drops a job, whether it is waiting or running.
    pub fn abort(&mut self, id: u64) {
        self.waiting.retain(|job| job.id != id);
        self.running.retain(|running| running.job.id != id);
    }

    /// Starts a step and returns how long it takes, or `None` if there is nothing to do.
    pub fn begin_step(&mut self) -> Option<Duration> {
        self.fill_slots();
        if self.running.is_empty() {
            return None;
        }
        let prefill_time = self.hardware.per_prefill_token * self.prefill_one_chunk();
        let batch_time = self.hardware.per_request * self.running.len() as u32;
        Some((self.hardware.step + batch_time + prefill_time).div_f64(self.hardware.speed))
    }

    fn fill_slots(&mut self) {
        while self.running.len() < self.hardware.slots as usize
            && let Some(job) = self.waiting.pop_front()
        {
            let matched_tokens = self.cache.matching_blocks(&job.block_hashes) * BLOCK_TOKENS;
            // The prompt's last token is always prefilled, since that yields the first output.
            let cached_tokens = matched_tokens.min(job.prompt_tokens - 1);
            self.running.push(RunningJob {
                cached_tokens,
                prefill_left: job.prompt_tokens - cached_tokens,
                generated: 0,
                job,
            });
        }
    }

    /// Spends one step's prefill budget on the oldest jobs, and returns the tokens prefilled.
    fn prefill_one_chunk(&mut self) -> u32 {
        let mut prefilled = 0;
        for running in &mut self.running {
            let budget_left = self.hardware.prefill_chunk - prefilled;
            let tokens = running.prefill_left.min(budget_left);
            running.prefill_left -= tokens;
            prefilled += tokens;
        }
        prefilled
    }

    /// Ends the step. Calls `on_token` for every job whose prompt is fully prefilled, and frees the
    /// slots of the jobs that have finished.
    pub fn end_step(&mut self, mut on_token: impl FnMut(TokenEvent)) {
        self.running.retain_mut(|running| {
            if running.prefill_left > 0 {
                return true;
            }
            if running.generated == 0 {
                self.cache.store(&running.job.block_hashes);
            }
            running.generated += 1;
            let is_last = running.generated == running.job.output_tokens;
            on_token(TokenEvent {
                job_id: running.job.id,
                output_tokens: running.generated,
                cached_tokens: running.cached_tokens,
                is_last,
            });
            !is_last
        });
    }
}

/// The engine's prefix cache: an LRU set of block hashes.
#[derive(Debug)]
struct BlockCache {
    /// The most blocks that the cache holds.
    capacity: usize,
    /// The least recently used block comes first.
    blocks: LinkedHashSet<u64>,
}

impl BlockCache {
    /// Returns how many blocks at the start of a prompt are cached.
    fn matching_blocks(&self, block_hashes: &[u64]) -> u32 {
        block_hashes
            .iter()
            .take_while(|hash| self.blocks.contains(*hash))
            .count() as u32
    }

    /// Caches a prompt's blocks, and evicts the least recently used blocks to make room.
    fn store(&mut self, block_hashes: &[u64]) {
        // Inserting back to front makes a prompt lose its end first. A block is of no use without
        // the blocks before it.
        for &hash in block_hashes.iter().take(self.capacity).rev() {
            self.blocks.insert(hash);
        }
        while self.blocks.len() > self.capacity {
            self.blocks.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the jobs to their end, and returns each token with its time in microseconds.
    fn run(
        model: &mut TimingModel,
        jobs: impl IntoIterator<Item = Job>,
    ) -> Vec<(u128, TokenEvent)> {
        for job in jobs {
            model.submit(job);
        }
        let mut now = Duration::ZERO;
        let mut tokens = Vec::new();
        while let Some(step_time) = model.begin_step() {
            now += step_time;
            model.end_step(|token| tokens.push((now.as_micros(), token)));
        }
        tokens
    }

    /// Runs the jobs on a new engine, and returns the time of each token in microseconds.
    fn token_times(hardware: Hardware, jobs: impl IntoIterator<Item = Job>) -> Vec<u128> {
        run(&mut TimingModel::new(hardware), jobs)
            .into_iter()
            .map(|(micros, _)| micros)
            .collect()
    }

    #[test]
    fn the_prompt_is_prefilled_in_chunks_before_the_first_token() {
        let job = || [Job::new(1, 0..3000, 2)];
        // A step with one job takes 12.8 ms, and the prefill takes 3,000 × 0.25 ms over two steps.
        assert_eq!(
            token_times(Hardware::REFERENCE, job()),
            [2 * 12_800 + 750_000, 3 * 12_800 + 750_000]
        );
        let twice_as_fast = Hardware {
            speed: 2.0,
            ..Hardware::REFERENCE
        };
        assert_eq!(token_times(twice_as_fast, job())[0], 12_800 + 375_000);
    }

    #[test]
    fn a_batch_slows_each_step_and_the_rest_wait_for_a_slot() {
        let two_slots = Hardware {
            slots: 2,
            ..Hardware::REFERENCE
        };
        let jobs = (0..3).map(|id| Job::new(id, [id], 1));
        // Each job adds 0.8 ms, and 0.25 ms for its one prompt token, to a step of 12 ms.
        assert_eq!(
            token_times(two_slots, jobs),
            [14_100, 14_100, 14_100 + 13_050]
        );
    }

    #[test]
    fn twelve_long_prefixes_stay_cached_and_a_thirteenth_evicts_the_oldest() {
        let mut model = TimingModel::new(Hardware::REFERENCE);
        let mut cached_tokens = |prefix: u32| {
            let prompt = (0..3000).map(|position| (prefix, position));
            let (_, first_token) = run(&mut model, [Job::new(0, prompt, 1)])[0];
            first_token.cached_tokens
        };
        assert!((0..12).all(|prefix| cached_tokens(prefix) == 0));
        assert!((0..12).all(|prefix| cached_tokens(prefix) == 2992));
        assert_eq!(cached_tokens(12), 0);
        assert_eq!(cached_tokens(1), 2992);
        assert!(cached_tokens(0) < 200);
    }

    #[test]
    fn an_aborted_job_makes_no_more_tokens() {
        let mut model = TimingModel::new(Hardware::REFERENCE);
        model.submit(Job::new(1, ["hi"], 100));
        model.begin_step();
        model.abort(1);
        model.end_step(|token| panic!("{token:?}"));
        assert_eq!(model.begin_step(), None);
    }
}
