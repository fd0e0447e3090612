//! Where prompts come from.

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};

use crate::dialect::Tokens;

/// Common words, each of which is one token to the usual tokenizers when a space stands before it.
const WORDS: &str = "time year people way day man thing woman life child world school state family student group \
    country problem hand part place case week company system program question work night point home water room \
    mother area money story fact month lot right study book eye job word business issue side kind head house \
    service friend father power hour game line end member law car city name team minute idea body back parent face \
    level office door health person art war history party result change morning reason research girl moment air \
    teacher force good new first last long great little own other old big high small large next early young few \
    public bad same able make know take see come think look want give use find tell ask seem feel try leave call";

#[derive(Debug, Clone)]
pub enum Prompts {
    Fixed(String),
    /// Random words, so that no two prompts share a prefix that a cache could flatter.
    MadeUp {
        tokens: u32,
    },
}

pub struct Prompt {
    pub text: String,
    /// What to count if the engine does not.
    pub estimate: u32,
}

pub struct Source<'a> {
    prompts: &'a Prompts,
    words: Vec<&'static str>,
    rng: Xoshiro256PlusPlus,
}

impl Prompts {
    pub fn source(&self, seed: u64) -> Source<'_> {
        Source { prompts: self, words: WORDS.split(' ').collect(), rng: SeedableRng::seed_from_u64(seed) }
    }
}

impl Source<'_> {
    pub fn next(&mut self) -> Prompt {
        match *self.prompts {
            Prompts::Fixed(ref text) => Prompt { text: text.clone(), estimate: Tokens::guess(text.len()) },
            Prompts::MadeUp { tokens } => {
                let words: Vec<_> = (0..tokens).filter_map(|_| self.words.choose(&mut self.rng).copied()).collect();
                Prompt { text: words.join(" "), estimate: tokens }
            }
        }
    }
}
