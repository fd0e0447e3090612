//! A number of tokens, fixed or drawn anew for each request.

use std::str::FromStr;

use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

/// A made-up prompt of this many words is about as large as a body may be.
pub const MAX_TOKENS: u32 = 4_000_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lengths {
    Fixed(u32),
    Uniform(u32, u32),
    Normal { mean: f64, deviation: f64 },
    LogNormal { mu: f64, sigma: f64 },
}

impl Lengths {
    pub fn draw(self, rng: &mut impl Rng) -> u32 {
        let tokens = match self {
            Self::Fixed(tokens) => return tokens,
            Self::Uniform(least, most) => return rng.random_range(least..=most),
            Self::Normal { mean, deviation } => {
                mean + deviation * rng.sample::<f64, _>(StandardNormal)
            }
            Self::LogNormal { mu, sigma } => {
                (mu + sigma * rng.sample::<f64, _>(StandardNormal)).exp()
            }
        };
        (tokens.round() as u32).clamp(1, MAX_TOKENS)
    }
}

impl FromStr for Lengths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = |text: &str| {
            text.trim()
                .parse()
                .ok()
                .filter(|count| (1..=MAX_TOKENS).contains(count))
        };
        let pair = |text: &str| {
            let number = |text: &str| {
                text.trim()
                    .parse()
                    .ok()
                    .filter(|&number: &f64| number >= 0.0)
            };
            text.split_once(',')
                .and_then(|(first, second)| number(first).zip(number(second)))
        };
        let longest = f64::from(MAX_TOKENS);
        let lengths = match text.to_lowercase().split_once([':', '-']) {
            None => count(text).map(Self::Fixed),
            Some(("normal", rest)) => pair(rest)
                .filter(|(m, d)| m + d <= longest)
                .map(|(mean, deviation)| Self::Normal { mean, deviation }),
            Some(("lognormal", rest)) => pair(rest)
                .filter(|(m, s)| m + s <= longest.ln())
                .map(|(mu, sigma)| Self::LogNormal { mu, sigma }),
            Some((least, most)) => count(least)
                .zip(count(most))
                .filter(|(a, b)| a <= b)
                .map(|(a, b)| Self::Uniform(a, b)),
        };
        lengths.ok_or_else(|| {
            format!(
                "write 1 to {MAX_TOKENS} tokens as 256, 100-500, normal:MEAN,SD or lognormal:MU,SIGMA (such as 5,1)"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;

    #[test]
    fn each_form_draws_around_its_mean() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        for (text, mean) in [
            ("7", 7.0),
            ("100-300", 200.0),
            ("Normal:500,50", 500.0),
            ("lognormal:5,1", 5.5f64.exp()),
        ] {
            let lengths: Lengths = text.parse().unwrap();
            let drawn = (0..20_000)
                .map(|_| f64::from(lengths.draw(&mut rng)))
                .sum::<f64>()
                / 20_000.0;
            assert!((drawn / mean - 1.0).abs() < 0.03, "{text}: {drawn}");
        }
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
