//! The API that oobabooga's text-generation-webui served until November 2023.

use super::{
    Generation, Options,
    tgi::serve::{max_new_tokens, untranslatable},
};
use crate::wire::{error::ApiError, object::Object};

pub fn read(body: &Object, stream: bool) -> Result<Generation, ApiError> {
    let number = |name| body.get::<f64>(name, "a number");
    let whole = |name| body.get::<i64>(name, "a whole number");
    let flag = |name| body.get::<bool>(name, "true or false");
    if whole("num_beams")?.is_some_and(|beams| beams > 1) {
        return Err(untranslatable("num_beams"));
    }
    let options = Options {
        temperature: if flag("do_sample")? == Some(false) { Some(0.0) } else { number("temperature")? },
        top_p: number("top_p")?,
        // Its clients send a top_k of 0 for none, and a seed of -1 for a random one.
        top_k: whole("top_k")?.and_then(|k| k.try_into().ok()).filter(|&k| k > 0),
        seed: whole("seed")?.and_then(|seed| seed.try_into().ok()),
        repetition_penalty: number("repetition_penalty")?,
        frequency_penalty: number("frequency_penalty")?,
        stop: body.get("stopping_strings", "a list of strings")?.unwrap_or_default(),
        ignore_eos: flag("ban_eos_token")?.unwrap_or_default(),
    };
    let prompt = body.get("prompt", "a string")?.unwrap_or_default();
    Ok(Generation { prompt, max_tokens: max_new_tokens(body)?, stream, options })
}
