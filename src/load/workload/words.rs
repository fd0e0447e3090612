//! The vocabulary of generated prompts. Each word is one token to the usual tokenizers, so a prompt
//! of n words is known to have about n tokens without counting them.

use rand::{Rng, seq::IndexedRandom};

use super::tokenizer::Tokenizer;

/// Common English words. The usual tokenizers read each as one token when it follows a space.
const COMMON_WORDS: &str = "\
    time year people way day man thing woman life child world school state family student group \
    country problem hand part place case week company system program question work night point \
    home water room mother area money story fact month lot right study book eye job word \
    business issue side kind head house service friend father power hour game line end member \
    law car city name team minute idea body back parent face level office door health person art \
    war history party result change morning reason research girl moment air teacher force good \
    new first last long great little own other old big high small large next early young few \
    public bad same able make know take see come think look want give use find tell ask seem \
    feel try leave call";

/// With fewer words than this, random prompts would too often share a cached prefix by chance.
const MIN_WORDS: usize = 20;

pub struct Words(Vec<&'static str>);

impl Default for Words {
    fn default() -> Self {
        Self(COMMON_WORDS.split(' ').collect())
    }
}

impl Words {
    /// Returns the words that are one token to `tokenizer`, or all words if too few of them are.
    pub fn fitted_to(tokenizer: &Tokenizer) -> Self {
        let Self(mut words) = Self::default();
        // Doubling the word tests it both at the start of a text and after a space.
        words.retain(|word| tokenizer.count(&format!("{word} {word}")) == Some(2));
        if words.len() >= MIN_WORDS {
            Self(words)
        } else {
            Self::default()
        }
    }

    /// Appends `count` random words to `text`, with spaces between them.
    pub fn append(&self, text: &mut String, count: u32, rng: &mut impl Rng) {
        for _ in 0..count {
            let Some(word) = self.0.choose(rng) else {
                return;
            };
            if !text.is_empty() {
                text.push(' ');
            }
            text.push_str(word);
        }
    }
}
