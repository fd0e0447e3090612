//! Keeps the rows that a run can use, within a bound, and counts the rest.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Content, Dataset, DatasetError, Format, Row, TextTurn, Trace, Wants};
use crate::dialect::Tokens;

const MAX_TEXT_BYTES: usize = 64 << 20;
/// What a kept turn costs beside its text.
const TURN_OVERHEAD: usize = 160;
const MAX_TRACE_ROWS: usize = 20_000_000;
const MAX_TRACE_BLOCKS: usize = 50_000_000;

pub struct Collector<'a> {
    wants: Wants<'a>,
    format: Option<Format>,
    rows: u64,
    skipped: BTreeMap<&'static str, (u64, u64)>,
    /// By their place in the file or, for conversations, by a random lot. The lowest are kept, so these are a fair sample in random order.
    texts: BTreeMap<u64, Vec<TextTurn>>,
    text_bytes: usize,
    /// The lowest lot that has been dropped for want of room.
    cutoff: u64,
    rng: Xoshiro256PlusPlus,
    trace: Trace,
}

impl<'a> Collector<'a> {
    pub fn new(wants: Wants<'a>) -> Self {
        let (skipped, texts, trace) = Default::default();
        let rng = SeedableRng::seed_from_u64(wants.seed);
        Self {
            wants,
            format: None,
            rows: 0,
            skipped,
            texts,
            text_bytes: 0,
            cutoff: u64::MAX,
            rng,
            trace,
        }
    }

    pub fn skip(&mut self, line: u64, why: &'static str) {
        self.skipped.entry(why).or_insert((0, line)).0 += 1;
    }

    pub fn take(
        &mut self,
        line: u64,
        row: Result<(Format, Row), String>,
    ) -> Result<(), DatasetError> {
        self.rows += 1;
        let row =
            row.and_then(
                |(format, row)| match *self.format.get_or_insert(format) == format {
                    true => Ok(row),
                    false => Err("it is of another kind than the rows before it".into()),
                },
            );
        let kept = match row {
            Err(_) if self.wants.skip_bad_rows => Err("are malformed"),
            Err(why) => return Err(DatasetError::BadRow(line, why)),
            Ok(Row::Conversation(said)) => self.keep_conversation(said),
            Ok(Row::Prompt { text, .. }) if text.trim().is_empty() => Err("have an empty prompt"),
            Ok(Row::Prompt {
                max_tokens: Some(0),
                ..
            }) if !self.wants.fixed_output => Err("have no output"),
            Ok(Row::Prompt { text, max_tokens }) => {
                let tokens = Tokens::guess(text.len());
                self.keep_text(
                    self.rows,
                    vec![TextTurn {
                        text,
                        tokens,
                        max_tokens,
                    }],
                );
                Ok(())
            }
            // In BurstGPT, these are requests that failed.
            Ok(Row::Arrival { output: 0, .. }) => Err("have no output"),
            Ok(Row::Arrival {
                at,
                input,
                output,
                blocks,
            }) => {
                if self.trace.rows.len() == MAX_TRACE_ROWS
                    || self.trace.block_count() > MAX_TRACE_BLOCKS
                {
                    let limit = "the trace is past the limit of 20 million rows or 50 million blocks; cut it with `head`";
                    return Err(DatasetError::Unusable(format!("line {line}: {limit}")));
                }
                self.trace.push(at, input, output, &blocks);
                Ok(())
            }
        };
        kept.unwrap_or_else(|why| self.skip(line, why));
        Ok(())
    }

    pub fn finish(mut self) -> Result<Dataset, DatasetError> {
        let is_empty = self.texts.is_empty() && self.trace.rows.is_empty();
        let Some(format) = self.format.filter(|_| !is_empty) else {
            let skipped = self
                .skipped
                .iter()
                .map(|(why, (count, _))| format!("; {count} {why}"));
            return Err(DatasetError::Unusable(format!(
                "it has no row that can be used{}",
                skipped.collect::<String>()
            )));
        };
        self.trace.normalise();
        let content = if self.texts.is_empty() {
            Content::Trace(self.trace)
        } else {
            Content::Texts(self.texts.into_values().collect())
        };
        Ok(Dataset {
            format,
            content,
            rows: self.rows,
            skipped: self.skipped,
        })
    }

    /// As `vllm bench serve` does: turn 0 is the prompt, whoever spoke, and turn 1's length is the output limit.
    fn keep_conversation(&mut self, said: Vec<String>) -> Result<(), &'static str> {
        if said.len() < 2 {
            return Err("have fewer than two turns");
        }
        let lot = self.rng.random();
        // Tokenizing takes a hundred times longer than reading, so it is spent only on rows that would be kept.
        let tokenizer = self.wants.tokenizer;
        if tokenizer.is_some() && lot >= self.cutoff {
            return Ok(());
        }
        let count = |text: &str| {
            tokenizer
                .and_then(|tokenizer| tokenizer.count(text))
                .unwrap_or(Tokens::guess(text.len()))
        };
        let turn = |[text, reply]: &[String; 2]| TextTurn {
            text: text.clone(),
            tokens: count(text),
            max_tokens: Some(count(reply).max(1)),
        };
        let mut turns = said
            .as_chunks()
            .0
            .iter()
            .take(self.wants.turns as usize)
            .map(turn)
            .peekable();
        let fits = turns.peek().is_some_and(|first| {
            let output = first.max_tokens.filter(|_| !self.wants.fixed_output);
            (4..=1024).contains(&first.tokens)
                && output.is_none_or(|output| output >= 4 && first.tokens + output <= 2048)
        });
        if !fits {
            return Err(match tokenizer {
                Some(_) => {
                    "were drawn but are outside vLLM's filter (prompt 4 to 1,024, output from 4, sum to 2,048)"
                }
                None => {
                    "are outside vLLM's filter (prompt 4 to 1,024, output from 4, sum to 2,048) at four bytes a token"
                }
            });
        }
        let turns = turns.collect();
        self.keep_text(lot, turns);
        Ok(())
    }

    fn keep_text(&mut self, lot: u64, turns: Vec<TextTurn>) {
        let size = |turns: &[TextTurn]| {
            turns
                .iter()
                .map(|turn| turn.text.len() + TURN_OVERHEAD)
                .sum::<usize>()
        };
        if lot >= self.cutoff {
            return;
        }
        self.text_bytes += size(&turns);
        self.texts.insert(lot, turns);
        while (self.texts.len() > self.wants.rows || self.text_bytes > MAX_TEXT_BYTES)
            && let Some((lot, dropped)) = self.texts.pop_last()
        {
            self.text_bytes -= size(&dropped);
            self.cutoff = lot;
        }
    }
}
