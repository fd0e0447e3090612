//! The dialect (API) of LoRAX, which is TGI's with another set of options. `tgi` reads its replies.

use super::{options::Feature::*, tgi::Tgi};

pub const LORAX: Tgi = Tgi {
    features: &[Seed, RepetitionPenalty, Stop, IgnoreEos, BestOf],
};
