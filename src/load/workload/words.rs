//! The words that made-up prompts consist of.

use rand::{Rng, seq::IndexedRandom};

use super::Tokenizer;

/// Common words, each of which is one token to the usual tokenizers when a space stands before it.
const WORDS: &str = "time year people way day man thing woman life child world school state family student group \
    country problem hand part place case week company system program question work night point home water room \
    mother area money story fact month lot right study book eye job word business issue side kind head house \
    service friend father power hour game line end member law car city name team minute idea body back parent face \
    level office door health person art war history party result change morning reason research girl moment air \
    teacher force good new first last long great little own other old big high small large next early young few \
    public bad same able make know take see come think look want give use find tell ask seem feel try leave call";

pub struct Words(Vec<&'static str>);

impl Default for Words {
    fn default() -> Self {
        Self(WORDS.split(' ').collect())
    }
}

impl Words {
    /// Those that are one token to this tokenizer, if there are enough for prompts to differ.
    pub fn fitted_to(tokenizer: &Tokenizer) -> Self {
        let Self(mut words) = Self::default();
        words.retain(|word| tokenizer.count(&format!("{word} {word}")) == Some(2));
        if words.len() >= 20 {
            Self(words)
        } else {
            Self::default()
        }
    }

    pub fn write(&self, text: &mut String, count: u32, rng: &mut impl Rng) {
        for word in (0..count).filter_map(|_| self.0.choose(rng)) {
            if !text.is_empty() {
                text.push(' ');
            }
            text.push_str(word);
        }
    }
}
