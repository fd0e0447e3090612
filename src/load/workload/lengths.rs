//! The lengths of prompts and replies in tokens: their upper bound, how a text's length is counted,
//! and the distributions from which a length is drawn.

use std::str::FromStr;

use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

/// The largest length that is parsed or drawn. It does not bound a text or a conversation. A
/// generated prompt of this many words is about as large as a request body may be.
pub const MAX_LENGTH_TOKENS: u32 = 4_000_000;

/// Counts the tokens of a text. The dataset reader takes this trait, so that `tests/fuzz` can
/// compile it without the tokenizer library.
pub trait CountTokens {
    /// Returns `None` if the text cannot be tokenized.
    fn count(&self, text: &str) -> Option<u32>;
}

/// A distribution of lengths in tokens.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lengths {
    Fixed(u32),
    /// Any length from the first to the second, inclusive, with equal chance.
    Uniform(u32, u32),
    /// `deviation` is the standard deviation.
    Normal {
        mean: f64,
        deviation: f64,
    },
    /// `mu` and `sigma` are the mean and standard deviation of the length's natural logarithm.
    LogNormal {
        mu: f64,
        sigma: f64,
    },
}

impl Lengths {
    /// Draws one length, from 1 to [`MAX_LENGTH_TOKENS`].
    pub fn draw(self, rng: &mut impl Rng) -> u32 {
        let tokens = match self {
            Self::Fixed(tokens) => return tokens,
            Self::Uniform(min, max) => return rng.random_range(min..=max),
            Self::Normal { mean, deviation } => {
                mean + deviation * rng.sample::<f64, _>(StandardNormal)
            }
            Self::LogNormal { mu, sigma } => {
                (mu + sigma * rng.sample::<f64, _>(StandardNormal)).exp()
            }
        };
        (tokens.round() as u32).clamp(1, MAX_LENGTH_TOKENS)
    }

    /// Parses lower-case text. A distribution is refused if one standard deviation above its centre
    /// is past [`MAX_LENGTH_TOKENS`].
    fn parse(text: &str) -> Option<Self> {
        let longest = f64::from(MAX_LENGTH_TOKENS);
        match text.split_once([':', '-']) {
            None => parse_count(text).map(Self::Fixed),
            Some(("normal", parameters)) => {
                let (mean, deviation) = parse_parameters(parameters)?;
                (mean + deviation <= longest).then_some(Self::Normal { mean, deviation })
            }
            Some(("lognormal", parameters)) => {
                let (mu, sigma) = parse_parameters(parameters)?;
                (mu + sigma <= longest.ln()).then_some(Self::LogNormal { mu, sigma })
            }
            Some((min, max)) => {
                let min = parse_count(min)?;
                let max = parse_count(max)?;
                (min <= max).then_some(Self::Uniform(min, max))
            }
        }
    }
}

impl FromStr for Lengths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(&text.to_lowercase()).ok_or_else(|| {
            format!(
                "write 1 to {MAX_LENGTH_TOKENS} tokens as 256, 100-500, normal:MEAN,SD or \
                 lognormal:MU,SIGMA (such as 5,1)"
            )
        })
    }
}

/// Parses a whole number from 1 to [`MAX_LENGTH_TOKENS`].
fn parse_count(text: &str) -> Option<u32> {
    let count = text.trim().parse().ok()?;
    (1..=MAX_LENGTH_TOKENS).contains(&count).then_some(count)
}

/// Parses two numbers that are not negative, with a comma between them.
fn parse_parameters(text: &str) -> Option<(f64, f64)> {
    let (first, second) = text.split_once(',')?;
    let first: f64 = first.trim().parse().ok()?;
    let second: f64 = second.trim().parse().ok()?;
    (first >= 0.0 && second >= 0.0).then_some((first, second))
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;

    #[test]
    fn each_distribution_has_its_expected_mean() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        for (text, expected_mean) in [
            ("7", 7.0),
            ("100-300", 200.0),
            ("Normal:500,50", 500.0),
            // A log-normal distribution's mean is exp(mu + sigma² / 2).
            ("lognormal:5,1", 5.5f64.exp()),
        ] {
            let lengths: Lengths = text.parse().unwrap();
            let total: f64 = (0..20_000).map(|_| f64::from(lengths.draw(&mut rng))).sum();
            let mean = total / 20_000.0;
            assert!((mean / expected_mean - 1.0).abs() < 0.03, "{text}: {mean}");
        }
    }

    #[test]
    fn malformed_or_out_of_range_lengths_are_refused() {
        for text in [
            "0",
            "-5",
            "9-3",
            "normal:5",
            "normal:nan,1",
            "lognormal:500,100",
            "1e3",
        ] {
            assert!(text.parse::<Lengths>().is_err(), "{text}");
        }
    }
}
