//! What is sent: prompts, their output limits and, for a trace, their times.

mod lengths;
mod template;
mod tokenizer;
mod trace;
mod words;

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

pub use self::{
    lengths::{Lengths, MAX_TOKENS},
    template::Template,
    tokenizer::Tokenizer,
    trace::{Trace, TraceRow},
    words::Words,
};
pub use super::dataset::TextTurn;

const DEFAULT_MAX_TOKENS: u32 = 64;

pub struct Workload {
    pub prompts: Prompts,
    /// `None` takes each row's own, or else a default.
    pub max_tokens: Option<Lengths>,
    /// Requests in a conversation. Each repeats all that was said before it.
    pub turns: u32,
    pub words: Words,
}

pub enum Prompts {
    Fixed(String),
    /// Random words, so that no two prompts share a start that a cache could flatter, except as asked.
    MadeUp {
        lengths: Lengths,
        prefixes: u32,
        prefix_tokens: u32,
    },
    /// Used in order, and again from the start when they run out.
    Texts(Vec<Vec<TextTurn>>),
    /// `scale` multiplies prompt lengths and the block size together, so that the sharing survives.
    Trace {
        trace: Trace,
        scale: f64,
    },
}

pub struct Conversation {
    /// When a trace has it.
    pub at: Option<Duration>,
    /// Never empty.
    pub turns: Vec<Turn>,
}

pub struct Turn {
    pub text: String,
    /// What to count if nobody else does.
    pub tokens: u32,
    pub max_tokens: u32,
}

impl Workload {
    pub fn new(prompts: Prompts, max_tokens: Option<Lengths>) -> Self {
        Self {
            prompts,
            max_tokens,
            turns: 1,
            words: Words::default(),
        }
    }

    pub fn source(&self, seed: u64, lane: u64) -> Source<'_> {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed ^ lane.rotate_right(16));
        Source {
            workload: self,
            shared_text: rng.random(),
            rng,
            row: 0,
            ends: false,
        }
    }
}

pub struct Source<'a> {
    workload: &'a Workload,
    rng: Xoshiro256PlusPlus,
    /// Seeds the text of prefixes and blocks.
    shared_text: u64,
    row: usize,
    /// Whether a trace's end is the stage's.
    ends: bool,
}

impl Source<'_> {
    /// A trace starts over, in new words, so that a stage finds nothing of the one before in a cache.
    pub fn begin_stage(&mut self, replays: bool) {
        if let Prompts::Trace { .. } = self.workload.prompts {
            (self.row, self.shared_text, self.ends) = (0, self.rng.random(), replays);
        }
    }

    pub fn seed_for_arrivals(&mut self) -> u64 {
        self.rng.random()
    }

    pub fn next(&mut self) -> Option<Conversation> {
        let Workload {
            prompts,
            turns,
            words,
            ..
        } = self.workload;
        let turns = 0..*turns;
        let turns = match prompts {
            Prompts::Fixed(text) => turns
                .map(|_| {
                    self.turn(
                        text.clone(),
                        crate::dialect::Tokens::guess(text.len()),
                        None,
                    )
                })
                .collect(),
            &Prompts::MadeUp {
                lengths,
                prefixes,
                prefix_tokens,
            } => turns
                .map(|turn| {
                    let (mut text, mut tokens) = (String::new(), lengths.draw(&mut self.rng));
                    if turn == 0 && prefixes > 0 {
                        let prefix = self.rng.random_range(0..prefixes);
                        words.write(
                            &mut text,
                            prefix_tokens,
                            &mut self.shared_rng(prefix.into()),
                        );
                    }
                    words.write(&mut text, tokens, &mut self.rng);
                    tokens += if turn == 0 && prefixes > 0 {
                        prefix_tokens
                    } else {
                        0
                    };
                    self.turn(text, tokens, None)
                })
                .collect(),
            Prompts::Texts(rows) => {
                let row = rows.get(self.row.checked_rem(rows.len())?)?;
                self.row += 1;
                row.iter()
                    .map(|turn| self.turn(turn.text.clone(), turn.tokens, turn.max_tokens))
                    .collect()
            }
            Prompts::Trace { trace, scale } => {
                let row = self.next_row(trace)?;
                return Some(Conversation {
                    at: Some(row.at()),
                    turns: vec![self.traced_turn(trace, row, *scale)],
                });
            }
        };
        Some(Conversation { at: None, turns })
    }

    /// Passes over a conversation without making it, and returns its `at`.
    pub fn skip(&mut self) -> Option<Option<Duration>> {
        match &self.workload.prompts {
            Prompts::Trace { trace, .. } => self.next_row(trace).map(|row| Some(row.at())),
            _ => Some(None),
        }
    }

    fn next_row(&mut self, trace: &Trace) -> Option<TraceRow> {
        if self.row == trace.rows.len() && !self.ends {
            self.begin_stage(false);
        }
        self.row += 1;
        trace.rows.get(self.row - 1).copied()
    }

    fn traced_turn(&mut self, trace: &Trace, row: TraceRow, scale: f64) -> Turn {
        let scaled = |tokens: f64| (tokens * scale).round().clamp(1.0, MAX_TOKENS.into()) as u32;
        let (words, tokens, mut text) = (
            &self.workload.words,
            scaled(row.input.into()),
            String::new(),
        );
        let mut left = tokens;
        for &block in trace.blocks(row) {
            let share = left.min(scaled(Trace::BLOCK_TOKENS.into()));
            words.write(&mut text, share, &mut self.shared_rng(block));
            left -= share;
        }
        words.write(&mut text, left, &mut self.rng);
        self.turn(text, tokens, Some(row.output))
    }

    fn shared_rng(&self, id: u64) -> Xoshiro256PlusPlus {
        SeedableRng::seed_from_u64(self.shared_text ^ id)
    }

    fn turn(&mut self, text: String, tokens: u32, own_limit: Option<u32>) -> Turn {
        let asked = self
            .workload
            .max_tokens
            .map(|lengths| lengths.draw(&mut self.rng));
        Turn {
            text,
            tokens,
            max_tokens: asked.or(own_limit).unwrap_or(DEFAULT_MAX_TOKENS),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn texts(source: &mut Source, count: usize) -> Vec<Vec<String>> {
        let words = |turn: Turn| turn.text.split(' ').map(String::from).collect();
        (0..count)
            .filter_map(|_| source.next())
            .map(|mut conversation| words(conversation.turns.remove(0)))
            .collect()
    }

    #[test]
    fn made_up_prompts_share_exactly_the_prefixes_asked_for() {
        let workload = Workload::new(
            Prompts::MadeUp {
                lengths: Lengths::Fixed(10),
                prefixes: 3,
                prefix_tokens: 20,
            },
            None,
        );
        let prompts = texts(&mut workload.source(1, 0), 100);
        let distinct = |words: usize| {
            prompts
                .iter()
                .map(|prompt| &prompt[..words])
                .collect::<HashSet<_>>()
                .len()
        };
        assert_eq!((prompts[0].len(), distinct(20), distinct(30)), (30, 3, 100));
        assert_eq!(texts(&mut workload.source(1, 0), 100), prompts);
        assert_ne!(texts(&mut workload.source(1, 1), 1)[0], prompts[0]);
    }

    #[test]
    fn equal_blocks_are_equal_text_within_a_stage_at_any_scale() {
        let mut trace = Trace::default();
        trace.push(Duration::ZERO, 1200, 5, &[0, 1, 2]);
        trace.push(Duration::ZERO, 1100, 5, &[0, 1, 3]);
        let workload = Workload::new(
            Prompts::Trace {
                trace,
                scale: 0.125,
            },
            None,
        );
        let mut source = workload.source(1, 0);
        source.begin_stage(true);
        let prompts = texts(&mut source, 3);
        assert_eq!(prompts.iter().map(Vec::len).collect::<Vec<_>>(), [150, 138]);
        assert!(
            prompts[0][..128] == prompts[1][..128] && prompts[0][128..138] != prompts[1][128..]
        );
        source.begin_stage(true);
        assert_ne!(texts(&mut source, 1)[0][..8], prompts[0][..8]);
    }
}
