//! Completes the [`LoadPlan`] of `usher load`, which says how each request is made, once the
//! targets' APIs are known. A target is a gateway's endpoint or a list of engines. A sampling flag
//! that a target's API lacks is refused here. The engines behind a gateway are not checked.

use anyhow::{bail, ensure};

use super::args::{Args, Print, SamplingArgs};
use crate::{
    dialect::{Options, quirks::needs_template_stop_words},
    load::{
        LoadPlan,
        target::LoadTarget,
        workload::{Prompts, Template},
    },
};

impl Args {
    /// Returns `base`, which has the workload and the seed, with the flags for sampling, pauses,
    /// limits and what to record applied. Streaming is turned off if no target can stream, and
    /// `ignore_eos` is turned on for a trace (recorded requests) if every target has it.
    pub(super) fn complete_plan(
        &self,
        base: LoadPlan,
        targets: &[LoadTarget],
    ) -> anyhow::Result<LoadPlan> {
        let template = self.prompts.template;
        let is_chat = targets
            .iter()
            .all(|target| target.all_dialects(|dialect| dialect.is_chat()));
        ensure!(
            !is_chat || template.is_none(),
            "a chat API applies the model's own template; leave --template out"
        );
        let none_can_stream = targets
            .iter()
            .all(|target| target.all_dialects(|dialect| !dialect.can_stream()));
        let stream = !self.sampling.no_stream && !none_can_stream;
        if !stream && self.checks.slo.is_some_and(|slo| slo.needs_stream()) {
            bail!(
                "replies that are not streamed have no ttft or tpot; give --slo only an e2el limit"
            );
        }

        let mut options = self.sampling.options()?;
        if let Some(template) = template
            && targets
                .iter()
                .all(|target| needs_template_stop_words(target.backend))
        {
            options
                .stop
                .extend(template.stop_words().iter().map(|&word| word.into()));
        }
        // A trace gives the length of each reply, which the engine reaches only by ignoring its
        // end-of-text token.
        if matches!(base.workload.prompts, Prompts::Trace { .. }) && !options.ignore_eos {
            let only_ignore_eos = Options {
                ignore_eos: true,
                ..Options::default()
            };
            options.ignore_eos = targets
                .iter()
                .all(|target| target.check_supported(&only_ignore_eos, stream).is_ok());
            if !options.ignore_eos {
                tracing::warn!(
                    "this backend cannot ignore the end-of-text token, \
                     so replies may be shorter than the trace's"
                );
            }
        }
        for target in targets {
            target.check_supported(&options, stream)?;
        }

        Ok(LoadPlan {
            template: if is_chat {
                None
            } else {
                Some(template.unwrap_or(Template::Plain))
            },
            options,
            stream,
            think_time: self.prompts.think_time,
            warmup: self.timing.warmup,
            rest: self.timing.rest,
            timeout: self.timing.timeout,
            cut_at_deadline: self.timing.cut_at_deadline,
            slo: self.checks.slo,
            keep_text: self.output.print.contains(&Print::Text),
            keep_frame_times: self.output.result_dir.is_some(),
            ..base
        })
    }
}

impl SamplingArgs {
    /// Returns the sampling options that every request carries.
    fn options(&self) -> anyhow::Result<Options> {
        ensure!(
            !self.beam_search || self.best_of > 1,
            "--beam-search needs --best-of above 1, as its width"
        );
        // Decoding is greedy (temperature 0) unless a flag implies sampling, so that runs can be
        // compared.
        let implies_sampling =
            !self.beam_search && (self.top_p.is_some() || self.top_k.is_some() || self.best_of > 1);
        let default_temperature = if implies_sampling { None } else { Some(0.0) };
        Ok(Options {
            temperature: self.temperature.or(default_temperature),
            top_p: self.top_p,
            top_k: self.top_k,
            seed: self.sampling_seed,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
            best_of: (self.best_of > 1).then_some(self.best_of),
            beam_search: self.beam_search,
        })
    }
}
