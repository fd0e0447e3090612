//! LoRAX, which is TGI's dialect with a few more options. Its replies are read in `tgi`.

use super::{Feature::*, tgi::Tgi};

pub const LORAX: Tgi = Tgi {
    features: &[Seed, RepetitionPenalty, Stop, IgnoreEos, BestOf],
};
