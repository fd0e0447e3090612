//! `usher plan`.

mod report;
mod speeds;
mod traffic;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, anyhow, bail, ensure};

use self::{report::Report, traffic::Traffic};
use super::{
    check::{DEFAULT_CONFIG, read_config_with},
    load::{check_writable, save},
};
use crate::{
    config::values,
    load::Slo,
    sim::fleet::{Outcome, Setup, Timing},
    text::suggest,
};

const MAX_SCENARIOS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The config to replay; repeat it to compare several
    #[arg(long = "config", env = "USHER_CONFIG", default_value = DEFAULT_CONFIG, value_name = "FILE")]
    configs: Vec<PathBuf>,
    /// The endpoint, if the config has several
    #[arg(long, value_name = "NAME", value_parser = values::endpoint_name)]
    endpoint: Option<Arc<str>>,
    /// Also try these values of a key in [endpoints.scaling], like target_util=0.7,0.8, or fixed pools, like workers=8,10
    #[arg(long, value_name = "KEY=VALUES")]
    compare: Vec<String>,
    /// Take a group's speed from the --json file of an `usher load` on one of its engines; may be repeated
    #[arg(long, value_name = "GROUP=FILE")]
    speeds: Vec<String>,
    /// What makes a request good, like ttft=2s,tpot=60ms [default: it gets a slot within target_queue_time]
    #[arg(long, value_name = "LIMITS")]
    slo: Option<Slo>,
    /// Write the results and their timelines
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    traffic: traffic::Args,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (scenarios, traffic) = (args.scenarios()?, Traffic::read(&args.traffic)?);
    args.json
        .iter()
        .chain(&args.html)
        .try_for_each(|path| check_writable(path))?;
    let (_, first) = scenarios.first().context("there is no --config")?;
    // One yardstick for all, or a longer target_queue_time would look like better service.
    let target = first.scaling.target_queue_time;
    let is_good = |timing: &Timing| match args.slo {
        None => timing.started <= target,
        Some(slo) => {
            let per_token = (timing.last_token - timing.first_token).checked_div(timing.tokens - 1);
            slo.is_met(timing.first_token, per_token, timing.last_token)
        }
    };
    let goal = args.slo.map_or_else(
        || format!("a slot within {target:?}"),
        |slo| slo.to_string(),
    );
    let engines = speeds::describe(first);
    say!(
        "Simulating {}\n{}\nA request is good with {goal}.\n",
        traffic.description,
        engines.join("\n")
    );

    let replay = |(name, setup): &(String, Setup)| {
        (
            name.clone(),
            setup.replay(traffic.arrivals(), traffic.duration, &is_good, None),
        )
    };
    let mut outcomes: Vec<(String, Outcome)> = Vec::new();
    for batch in scenarios.chunks(std::thread::available_parallelism().map_or(1, usize::from)) {
        let results = std::thread::scope(|scope| {
            let threads: Vec<_> = batch
                .iter()
                .map(|scenario| scope.spawn(|| replay(scenario)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join())
                .collect::<Result<Vec<_>, _>>()
        });
        outcomes.extend(results.map_err(|_| anyhow!("a replay has crashed"))?);
    }

    let report = Report {
        traffic: &traffic,
        goal,
        engines,
        outcomes,
    };
    say!("{}", report.table());
    let json = save(args.json.as_deref(), |file| {
        Ok(serde_json::to_writer_pretty(file, &report.json())?)
    });
    json.and(save(args.html.as_deref(), |file| {
        file.write_all(report.page().as_bytes())
    }))
    .map(|()| ExitCode::SUCCESS)
}

impl Args {
    /// Each config as it is, and then with one value changed at a time.
    fn scenarios(&self) -> anyhow::Result<Vec<(String, Setup)>> {
        let mut scenarios = Vec::new();
        for path in &self.configs {
            let (base, file) = (self.setup(path)?, path.display().to_string());
            scenarios.push((
                if self.configs.len() > 1 {
                    file.clone()
                } else {
                    "as configured".into()
                },
                base.clone(),
            ));
            for comparison in &self.compare {
                let (key, values) = comparison
                    .split_once('=')
                    .context("--compare: write it like target_util=0.7,0.8")?;
                for value in values.split(',') {
                    let (mut setup, name) =
                        (base.clone(), format!("{}={}", key.trim(), value.trim()));
                    vary(&mut setup, key.trim(), value)
                        .map_err(|why| anyhow!("--compare {name}: {why}"))?;
                    scenarios.push((
                        if self.configs.len() > 1 {
                            format!("{file}, {name}")
                        } else {
                            name
                        },
                        setup,
                    ));
                    ensure!(
                        scenarios.len() <= MAX_SCENARIOS,
                        "at most {MAX_SCENARIOS} settings can be compared at once"
                    );
                }
            }
        }
        Ok(scenarios)
    }

    fn setup(&self, path: &Path) -> anyhow::Result<Setup> {
        // A replay needs no secrets, so a variable that is not set stands for itself.
        let env = |name: &str, has_default: bool| {
            std::env::var(name)
                .ok()
                .or_else(|| (!has_default).then(|| name.into()))
        };
        let (config, file) = (read_config_with(path, &env)?, path.display());
        let names: Vec<_> = config
            .endpoints
            .iter()
            .map(|endpoint| &*endpoint.name)
            .collect();
        let mut fitting = config
            .endpoints
            .iter()
            .filter(|endpoint| match &self.endpoint {
                Some(name) => endpoint.name == *name,
                None => names.len() == 1 || !endpoint.scaling.groups.is_empty(),
            });
        let mut setup = match (fitting.next(), fitting.next(), &self.endpoint) {
            (Some(endpoint), None, _) => Setup::of(endpoint),
            (.., Some(name)) => bail!("{file} has no endpoint `{name}`; {}", suggest(name, &names)),
            _ => bail!(
                "{file} has several endpoints; give --endpoint one of {}",
                names.join(", ")
            ),
        };
        ensure!(
            setup.hardware.len() + setup.bare.len() > 0,
            "{file} has no workers to simulate; add an [[endpoints.groups]] table"
        );
        self.speeds
            .iter()
            .try_for_each(|speeds| speeds::apply(&mut setup, speeds))
            .context("--speeds")?;
        Ok(setup)
    }
}

fn vary(
    Setup {
        scaling,
        scheduling,
        ..
    }: &mut Setup,
    key: &str,
    value: &str,
) -> Result<(), String> {
    match key {
        "workers" => {
            let workers = values::workers(value)?;
            (
                scaling.min_workers,
                scaling.max_workers,
                scaling.cold_workers,
            ) = (workers, workers, 0);
        }
        "policy" => scheduling.policy = value.parse()?,
        _ => scaling.set(key, value)?,
    }
    scaling.check()
}
