//! The short load test with which a new worker measures itself. Its sidecar reports the timings like any others.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use crate::{
    load::{
        Arrivals, Observer, Pace, Plan, Run,
        target::{Destination, RequestOptions, Target},
        workload::{Lengths, Prompts, Workload},
    },
    sidecar::Bench,
};

const STAGE_LIMIT: Duration = Duration::from_secs(10);
/// Enough to time a step, and a batch large enough to show what each neighbour adds.
const OUTPUT_TOKENS: u32 = 32;
const LARGEST_BATCH: u32 = 16;

struct Unobserved;

impl Observer for Unobserved {}

pub fn run(
    Bench {
        sidecar,
        token,
        slots,
        stop,
    }: Bench,
) -> BoxFuture<'static, anyhow::Result<()>> {
    Box::pin(async move {
        let destination = Destination::Engines {
            urls: vec![sidecar],
            api_key: None,
            openai_key: None,
        };
        let sender = Arc::new(
            Target::prepare(
                destination,
                RequestOptions {
                    static_token: Some(token),
                    ..RequestOptions::default()
                },
            )
            .await?,
        );
        let batch = slots.unwrap_or(LARGEST_BATCH).min(LARGEST_BATCH);
        // Long prompts alone give the speed of reading, and short ones together that of a batch.
        for (prompt, concurrency, requests) in [(256, 1, 3), (8, batch, batch)] {
            let prompts = Prompts::MadeUp {
                lengths: Lengths::Fixed(prompt),
                prefixes: 0,
                prefix_tokens: 0,
            };
            let mut plan = Plan::new(
                Workload::new(prompts, Some(Lengths::Fixed(OUTPUT_TOKENS))),
                rand::random(),
            );
            (plan.options.ignore_eos, plan.cut_at_deadline) = (true, true);
            let (concurrency, requests) = (Some(concurrency), Some(requests.into()));
            let pace = Pace {
                arrivals: Arrivals::CLOSED,
                concurrency,
                requests,
                duration: Some(STAGE_LIMIT),
            };
            let (plan, observer) = (Arc::new(plan), Arc::new(Unobserved));
            Run {
                plan,
                sender: sender.clone(),
                observer,
                label: String::new(),
                stop: stop.clone(),
            }
            .stages(&[pace], 0)
            .await;
        }
        Ok(())
    })
}
