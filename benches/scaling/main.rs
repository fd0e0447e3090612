//! What a day costs under usher's scaler and under other rules, on simulated engines in virtual time.
//!
//! `TRACES=FOLDER cargo bench --bench scaling [-- FILTER]`. The folder holds Azure's two LLM inference traces.

mod foresight;
mod knative;

use std::{cell::RefCell, env, error::Error, path::Path, time::Duration};

use usher::bench::{Day, Hardware, Outcome, Request, Rule, Setup, Timing};

use self::knative::Knative;

const DAY: Day = Day {
    duration: Duration::from_secs(24 * 3600),
    peak: 2.0,
    swing: 4.0,
};
const MINUTES: usize = 24 * 60;
const START_TIME: Duration = Duration::from_secs(90);
/// This share of the requests has to get a slot within this time.
const ATTAINMENT: f64 = 0.95;
const WAIT: Duration = Duration::from_secs(2);
const MAX_WORKERS: u32 = 40;

/// Name, speed and dollars per hour. The first is the reference engine.
const KINDS: [(&str, f64, f64); 3] = [
    ("medium", 1.0, 1.0),
    ("small", 0.4, 0.45),
    ("large", 3.0, 2.4),
];

type Failure = Box<dyn Error>;

/// Each request's seconds since the one before, its prompt and its output.
struct Trace(Vec<(f64, u32, u32)>);

struct Played {
    outcome: Outcome,
    /// By the minute in which they came.
    on_time: Vec<u32>,
    first_token_in_time: f64,
}

impl Played {
    fn passes(&self) -> bool {
        self.outcome.attainment() >= ATTAINMENT
    }
}

impl Trace {
    fn read(path: &Path) -> Result<Self, Failure> {
        let (text, mut rows) = (std::fs::read_to_string(path)?, Vec::new());
        let mut before = None::<jiff::civil::DateTime>;
        for line in text.lines().skip(1) {
            let [at, input, output] = line.split(',').collect::<Vec<_>>()[..] else {
                return Err(line.into());
            };
            let at = at.parse()?;
            let gap = before
                .replace(at)
                .map_or(0.0, |before| before.duration_until(at).as_secs_f64());
            rows.push((gap, input.parse()?, output.parse()?));
        }
        Ok(Self(rows))
    }

    fn day(&self) -> impl Iterator<Item = (Duration, Request)> {
        DAY.spread(
            self.0
                .iter()
                .cycle()
                .map(|&(gap, input, output)| (gap, Request::unrelated(input, output))),
        )
    }

    /// For each minute, the full reference engines that its requests would occupy.
    fn work(&self) -> Vec<f64> {
        let Hardware {
            slots,
            step,
            per_request,
            per_prefill_token,
            ..
        } = Hardware::REFERENCE;
        let mut minutes = vec![0.0; MINUTES];
        for (at, &(_, input, output)) in DAY.spread(self.0.iter().cycle().map(|row| (row.0, row))) {
            let time = per_prefill_token * input + (step / slots + per_request) * output;
            minutes[at.as_secs() as usize / 60] += time.as_secs_f64() / 60.0;
        }
        minutes
    }

    fn play(&self, setup: &Setup, rule: Option<Rule>) -> Played {
        let counts = RefCell::new((vec![0; MINUTES], 0));
        let is_good = |timing: &Timing| {
            let (on_time, first_tokens) = &mut *counts.borrow_mut();
            on_time[timing.arrived.as_secs() as usize / 60] += u32::from(timing.started <= WAIT);
            *first_tokens += u32::from(timing.first_token <= WAIT);
            timing.started <= WAIT
        };
        let outcome = setup.replay(self.day(), DAY.duration, &is_good, rule);
        let (on_time, first_tokens) = counts.into_inner();
        Played {
            outcome,
            on_time,
            first_token_in_time: f64::from(first_tokens) / self.day().count() as f64,
        }
    }
}

fn setup(kinds: &[(&str, f64, f64)], settings: &str) -> Result<Setup, Failure> {
    let group = |(name, speed, price): &(&str, f64, f64)| {
        format!(
            "[[endpoints.groups]]\nname = '{name}'\nprovider = 'process'\ncommand = ['engine']\nslots = 16\n\
             speed = {speed}\nprice = {price}\nmax_workers = {MAX_WORKERS}\nstart_time = '{START_TIME:?}'\n"
        )
    };
    let groups: String = kinds.iter().map(group).collect();
    Ok(Setup::parse(&format!(
        "[[endpoints]]\nname = 'llm'\n[endpoints.scaling]\n{settings}\n{groups}"
    ))?)
}

/// The cheapest run that passes, of a setting that passes at `low` and fails at `high`.
fn bisect(
    mut low: f64,
    mut high: f64,
    rounds: u32,
    play: impl Fn(f64) -> Played,
) -> Option<(f64, Played)> {
    let mut passed = Vec::new();
    for _ in 0..rounds {
        let middle = f64::sqrt(low * high);
        let played = play(middle);
        *(if played.passes() { &mut low } else { &mut high }) = middle;
        passed.extend(played.passes().then_some((middle, played)));
    }
    passed
        .into_iter()
        .min_by(|a, b| a.1.outcome.dollars.total_cmp(&b.1.outcome.dollars))
}

fn row(
    name: &str,
    Played {
        outcome,
        first_token_in_time,
        ..
    }: &Played,
    usher: &Played,
) {
    let Outcome {
        dollars,
        cold_starts,
        peak_workers,
        ..
    } = outcome;
    let (slot, first, ratio) = (
        100.0 * outcome.attainment(),
        100.0 * first_token_in_time,
        usher.outcome.dollars / dollars,
    );
    println!(
        "| {name} | {dollars:.1} | {slot:.1} | {first:.1} | {cold_starts} | {peak_workers} | {ratio:.2} |"
    );
}

fn compare(trace: &Trace, wanted: impl Fn(&str) -> bool) -> Result<(), Failure> {
    println!(
        "| rule | $ a day | slot in 2 s, % | first token in 2 s, % | starts | most workers | usher ÷ it |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    let one_kind = setup(&KINDS[..1], "")?;
    let usher = trace.play(&one_kind, None);
    row("usher, default settings", &usher, &usher);
    if wanted("mix") {
        row(
            "usher, three kinds",
            &trace.play(&setup(&KINDS, "")?, None),
            &usher,
        );
        for kind in &KINDS[1..] {
            row(
                &format!("usher, {} only", kind.0),
                &trace.play(&setup(&[*kind], "")?, None),
                &usher,
            );
        }
    }
    if wanted("foresight") {
        let mut fixed: Vec<Played> = Vec::new();
        while fixed.len() < MAX_WORKERS as usize
            && fixed
                .last()
                .is_none_or(|last| last.outcome.attainment() < 0.998)
        {
            let workers = fixed.len() as u32 + 1;
            fixed.push(trace.play(&one_kind, Some(&mut |_, _, _| workers)));
        }
        fixed
            .iter()
            .find(|played| played.passes())
            .inspect(|played| row("the best fixed fleet", played, &usher));
        let on_time: Vec<_> = fixed.iter().map(|played| &played.on_time[..]).collect();
        let play = |sizes: Vec<u32>| {
            trace.play(
                &one_kind,
                Some(&mut |now, _, _| foresight::size_at(&sizes, now).min(MAX_WORKERS)),
            )
        };
        let by_path = bisect(0.5, 200.0, 8, |price| {
            play(foresight::cheapest_path(&on_time, price))
        });
        let by_work = bisect(0.1, 1.5, 7, |busy| {
            play(foresight::following(&trace.work(), busy))
        });
        let cheaper = by_path
            .into_iter()
            .chain(by_work)
            .min_by(|a, b| a.1.outcome.dollars.total_cmp(&b.1.outcome.dollars));
        cheaper.inspect(|(_, played)| row("knows the future", played, &usher));
    }
    if wanted("knative") {
        let play = |target, delay| {
            let mut knative = Knative::new(target, delay);
            trace.play(
                &one_kind,
                Some(&mut |now, open, ready| knative.size(now, open, ready).min(MAX_WORKERS)),
            )
        };
        knative::tune(play).inspect(|(target, delay, played)| {
            row(
                &format!("Knative, target {target:.1}, delay {delay:?}"),
                played,
                &usher,
            )
        });
    }
    Ok(())
}

fn main() -> Result<(), Failure> {
    let folder = env::var("TRACES")
        .map_err(|_| "set TRACES to the folder with AzureLLMInferenceTrace_conv.csv")?;
    let filter = env::args()
        .skip(1)
        .find(|argument| !argument.starts_with("--"))
        .unwrap_or_default();
    for name in ["conv", "code"] {
        let wanted = |part: &str| format!("{name} {part}").contains(&filter);
        if ["usher", "mix", "foresight", "knative"]
            .into_iter()
            .any(wanted)
        {
            println!("\nAzure's {name} trace\n");
            compare(
                &Trace::read(
                    &Path::new(&folder).join(format!("AzureLLMInferenceTrace_{name}.csv")),
                )?,
                wanted,
            )?;
        }
    }
    Ok(())
}
