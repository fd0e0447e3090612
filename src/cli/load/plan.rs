//! From flags to a plan. Whatever can be refused is refused here, before the first request.

use std::{fs::File, io::BufReader, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, header::CONNECTION};
use serde_json::Value;

use super::args::{Args, Print, Spacing};
use crate::{
    dialect::Options,
    load::{
        Arrivals, Pace, Plan,
        checks::Baseline,
        dataset::{self, Content, CountTokens, Format, Wants},
        target::{Destination, RequestOptions, Target},
        workload::{Lengths, Prompts, Template, Tokenizer, Words, Workload},
    },
    protocol::{backend::Backend, secret::Secret},
    text::excerpt,
};

const DEFAULT_REQUESTS: u64 = 100;
const SEARCH_STAGE: Duration = Duration::from_secs(20);
/// How many of a dataset's rows are kept for a run whose length is not known in requests.
const OPEN_ENDED_ROWS: usize = 50_000;

/// One thread reads about this many streams at 100 tokens a second.
const STREAMS_PER_THREAD: usize = 512;

/// With a description of it.
pub fn read_dataset(path: &Path, wants: Wants) -> anyhow::Result<(Content, String)> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let dataset =
        dataset::read(file, wants).map_err(|error| anyhow!("{}: {error}", path.display()))?;
    let is_named_as_data = path.extension().is_some_and(|end| {
        ["csv", "tsv", "json", "jsonl"]
            .iter()
            .any(|data| end.eq_ignore_ascii_case(data))
    });
    ensure!(
        dataset.format != Format::Text || !is_named_as_data,
        "{} has no `prompt` column, trace header or JSON rows; if each line is a prompt, name it .txt",
        path.display()
    );
    let description = format!("{} is {dataset}", path.display());
    ensure!(
        wants.turns == 1 || dataset.format == Format::ShareGpt,
        "--turns needs conversations, and {description}"
    );
    Ok((dataset.content, description))
}

impl Args {
    /// No more than the load needs: threads with little to do spend more on waking each other than on the work.
    pub fn threads(&self, cores: usize) -> usize {
        let engines = if self.timing.split_stages {
            self.place.urls.len()
        } else {
            1
        };
        let streams = self
            .timing
            .concurrency
            .iter()
            .max()
            .map(|&most| most as usize * engines);
        let needed = streams.map_or(cores, |streams| {
            streams.div_ceil(STREAMS_PER_THREAD).clamp(1, cores)
        });
        self.timing
            .threads
            .map_or(needed, |threads| threads as usize)
    }

    /// One target, or with --split-stages one for each URL.
    pub(super) async fn targets(&self) -> anyhow::Result<Vec<Target>> {
        let place = &self.place;
        let from_env = |name: &str| {
            std::env::var(name)
                .ok()
                .and_then(|key| key.parse::<Secret>().ok())
        };
        let destinations = if let Some(url) = place.gateway.clone() {
            let endpoint = place
                .endpoint
                .clone()
                .context("--gateway needs --endpoint, the name to ask it for")?;
            let api_key = place.api_key.clone().or_else(|| from_env("USHER_API_KEY"));
            vec![Destination::Gateway {
                url,
                endpoint,
                api_key: api_key.context("--gateway needs --api-key, or USHER_API_KEY")?,
            }]
        } else {
            let (api_key, openai_key) = (&place.api_key, from_env("OPENAI_API_KEY"));
            let together = if self.timing.split_stages {
                1
            } else {
                place.urls.len()
            };
            place
                .urls
                .chunks(together)
                .map(|urls| Destination::Engines {
                    urls: urls.into(),
                    api_key: api_key.clone(),
                    openai_key: openai_key.clone(),
                })
                .collect()
        };
        let (manner, mut targets) = (self.manner()?, Vec::new());
        for destination in destinations {
            targets.push(Target::prepare(destination, manner.clone()).await?);
        }
        Ok(targets)
    }

    fn manner(&self) -> anyhow::Result<RequestOptions> {
        let place = &self.place;
        let mut headers = HeaderMap::new();
        for header in &place.headers {
            let parse = |(name, value): (&str, &str)| {
                HeaderName::try_from(name.trim())
                    .ok()
                    .zip(HeaderValue::try_from(value.trim()).ok())
            };
            let (name, mut value) = header
                .split_once(':')
                .and_then(parse)
                .context("--header must look like 'Name: value'")?;
            value.set_sensitive(true);
            headers.append(name, value);
        }
        headers.extend(
            place
                .new_connections
                .then_some((CONNECTION, HeaderValue::from_static("close"))),
        );
        let extra_body = self
            .sampling
            .extra_body
            .as_deref()
            .map(serde_json::from_str::<Value>)
            .transpose();
        let extra_body = extra_body.context("--extra-body is not valid JSON")?;
        ensure!(
            extra_body.as_ref().is_none_or(Value::is_object),
            "--extra-body must be a JSON object, like '{{\"min_p\": 0.1}}'"
        );
        Ok(RequestOptions {
            backend: place.backend,
            model: place.model.clone(),
            stream_text: place.stream_text,
            stream_url: place.stream_url.clone(),
            extra_body,
            headers,
            ticket_form: place.ticket_form,
            ticket_delay: place.ticket_delay,
            static_token: place.static_token.clone(),
            show_frames: self.output.print.contains(&Print::Frames),
        })
    }

    /// The workload, and a description of it.
    pub(super) fn workload(
        &self,
        tokenizer: Option<&Tokenizer>,
        seed: u64,
    ) -> anyhow::Result<(Workload, String)> {
        let args = &self.prompts;
        let (prompts, description) = if let Some(text) = &args.prompt {
            (
                Prompts::Fixed(text.clone()),
                format!("the same text each time: {}", excerpt(text, 300)),
            )
        } else if let Some(path) = &args.dataset {
            let (fixed_output, skip_bad_rows) = (args.max_tokens.is_some(), args.skip_bad_rows);
            let tokenizer = tokenizer.map(|tokenizer| tokenizer as &dyn CountTokens);
            let wants = Wants {
                rows: self.rows_needed(),
                turns: args.turns,
                fixed_output,
                skip_bad_rows,
                tokenizer,
                seed,
            };
            let (content, description) = read_dataset(path, wants)?;
            match content {
                Content::Texts(rows)
                    if rows.len() < wants.rows
                        && wants.rows != OPEN_ENDED_ROWS
                        && args.turns == 1 =>
                {
                    (
                        Prompts::Texts(rows),
                        format!(
                            "{description}\n  the run needs more, so they repeat, and may hit the engine's cache"
                        ),
                    )
                }
                Content::Texts(rows) => (Prompts::Texts(rows), description),
                Content::Trace(trace) => (
                    Prompts::Trace {
                        trace,
                        scale: args.scale_prompts.unwrap_or(1.0),
                    },
                    description,
                ),
            }
        } else {
            let (lengths, prefixes, prefix_tokens) =
                (args.input_tokens, args.prefixes, args.prefix_tokens);
            let shared = if prefixes > 0 {
                format!(", after one of {prefixes} prefixes of {prefix_tokens}")
            } else {
                String::new()
            };
            let length = if let Lengths::Fixed(tokens) = lengths {
                tokens.to_string()
            } else {
                format!("{lengths:?}")
            };
            (
                Prompts::MadeUp {
                    lengths,
                    prefixes,
                    prefix_tokens,
                },
                format!("made up, of {length} tokens{shared}"),
            )
        };
        let is_trace = matches!(prompts, Prompts::Trace { .. });
        ensure!(
            is_trace || self.timing.speed.or(args.scale_prompts).is_none(),
            "--speed and --scale-prompts need a trace, and {description}"
        );
        let words = tokenizer.map(Words::fitted_to).unwrap_or_default();
        Ok((
            Workload {
                prompts,
                max_tokens: args.max_tokens,
                turns: args.turns,
                words,
            },
            description,
        ))
    }

    fn rows_needed(&self) -> usize {
        let paces = self.paces(false);
        let needed = paces
            .iter()
            .map(|pace| Some(pace.requests?.saturating_add(self.timing.warmup)))
            .try_fold(0u64, |sum, n| Some(sum.saturating_add(n?)));
        needed
            .filter(|_| !self.timing.find_max)
            .map_or(OPEN_ENDED_ROWS, |rows| rows as usize)
    }

    pub(super) fn paces(&self, is_trace: bool) -> Vec<Pace> {
        let timing = &self.timing;
        let shape = timing.arrivals.and_then(|spacing| match spacing {
            Spacing::Even => None,
            Spacing::Poisson => Some(1.0),
            Spacing::Bursty => Some(0.25),
        });
        let at_rate = |rate| Arrivals::Open {
            rate,
            ramp_to: timing.ramp_to,
            burstiness: timing.burstiness.or(shape),
        };
        let (arrivals, default_cap) = match timing.rate[..] {
            [] if timing.find_max => (vec![at_rate(1.0)], None),
            [] if is_trace && !timing.no_replay && timing.stagger.is_none() => (
                vec![Arrivals::Replay {
                    speed: timing.speed.unwrap_or(1.0),
                }],
                None,
            ),
            [] => (
                vec![Arrivals::Closed {
                    stagger: timing.stagger.unwrap_or_default(),
                }],
                Some(Pace::DEFAULT_CONCURRENCY),
            ),
            _ => (timing.rate.iter().copied().map(at_rate).collect(), None),
        };
        let caps = if timing.concurrency.is_empty() {
            vec![default_cap]
        } else {
            timing.concurrency.iter().copied().map(Some).collect()
        };
        let duration = timing
            .duration
            .or((timing.find_max && timing.requests.is_none()).then_some(SEARCH_STAGE));
        let pace = |arrivals, concurrency: Option<u32>| {
            let enough = DEFAULT_REQUESTS.max(4 * u64::from(concurrency.unwrap_or(0)));
            let has_an_end = duration.is_some() || matches!(arrivals, Arrivals::Replay { .. });
            let requests = timing
                .requests
                .map(u64::from)
                .or((!has_an_end).then_some(enough));
            Pace {
                arrivals,
                concurrency,
                requests,
                duration,
            }
        };
        arrivals
            .into_iter()
            .flat_map(|arrivals| caps.iter().map(move |&cap| pace(arrivals, cap)))
            .collect()
    }

    pub(super) fn plan(&self, base: Plan, targets: &[Target]) -> anyhow::Result<Plan> {
        let all = |are: fn(&dyn crate::dialect::Generator) -> bool| {
            targets.iter().all(|target| target.all_dialects(are))
        };
        let (template, is_chat) = (self.prompts.template, all(|dialect| dialect.is_chat()));
        ensure!(
            !is_chat || template.is_none(),
            "a chat API applies the model's own template; leave --template out"
        );
        let stream = !self.sampling.no_stream && !all(|dialect| !dialect.can_stream());
        if !stream && self.verdicts.slo.is_some_and(|slo| slo.needs_stream()) {
            bail!(
                "replies that are not streamed have no ttft or tpot; give --slo only an e2el limit"
            );
        }

        let mut options = self.options()?;
        // The other engines stop at the model's own end token.
        if targets
            .iter()
            .all(|target| target.backend == Backend::FastChat)
        {
            options.stop.extend(
                template
                    .iter()
                    .flat_map(|template| template.stop_words())
                    .map(|&word| word.into()),
            );
        }
        if matches!(base.workload.prompts, Prompts::Trace { .. }) && !options.ignore_eos {
            let forced = Options {
                ignore_eos: true,
                ..Options::default()
            };
            options.ignore_eos = targets
                .iter()
                .all(|target| target.check(&forced, stream).is_ok());
            if !options.ignore_eos {
                tracing::warn!(
                    "this backend cannot ignore the end-of-text token, so replies may be shorter than the trace's"
                );
            }
        }
        targets
            .iter()
            .try_for_each(|target| target.check(&options, stream))?;
        Ok(Plan {
            template: (!is_chat).then(|| template.unwrap_or(Template::Plain)),
            options,
            stream,
            think_time: self.prompts.think_time,
            warmup: self.timing.warmup,
            rest: self.timing.rest,
            timeout: self.timing.timeout,
            cut_at_deadline: self.timing.cut_at_deadline,
            slo: self.verdicts.slo,
            keep_text: self.output.print.contains(&Print::Text),
            keep_ticks: self.output.result_dir.is_some(),
            ..base
        })
    }

    fn options(&self) -> anyhow::Result<Options> {
        let sampling = &self.sampling;
        ensure!(
            !sampling.beam_search || sampling.best_of > 1,
            "--beam-search needs --best-of above 1, as its width"
        );
        // Greedy unless asked otherwise, so that runs compare.
        let samples = !sampling.beam_search
            && (sampling.top_p.is_some() || sampling.top_k.is_some() || sampling.best_of > 1);
        Ok(Options {
            temperature: sampling.temperature.or((!samples).then_some(0.0)),
            top_p: sampling.top_p,
            top_k: sampling.top_k,
            seed: sampling.sampling_seed,
            repetition_penalty: sampling.repetition_penalty,
            frequency_penalty: sampling.frequency_penalty,
            stop: sampling.stop.clone(),
            ignore_eos: sampling.ignore_eos,
            best_of: Some(sampling.best_of).filter(|&count| count > 1),
            beam_search: sampling.beam_search,
        })
    }

    pub(super) fn baseline(&self) -> anyhow::Result<Option<Baseline>> {
        let Some(path) = &self.verdicts.baseline else {
            return Ok(None);
        };
        let read = || {
            let text = encoding_rs_io::DecodeReaderBytesBuilder::new()
                .strip_bom(true)
                .build(File::open(path)?);
            Baseline::read(BufReader::new(text), self.verdicts.tolerance)
        };
        read()
            .map(Some)
            .with_context(|| format!("cannot use {} as the --baseline", path.display()))
    }
}
