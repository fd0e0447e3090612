//! Compares usher's routing with other routers' policies, on eight simulated engines in virtual
//! time. The figure is the highest request rate at which 95% of requests meet their latency limits.
//!
//! Run it with `cargo bench --bench routing [-- FILTER]`, where FILTER is part of a scenario's
//! name. Set `MOONCAKE` to the path of Mooncake's conversation trace (a public recording of a chat
//! service's requests) to include its scenarios.

mod baselines;
mod scenario;
mod workloads;

use std::{env, error::Error};

use self::{baselines::BaselinePolicy, scenario::Scenario, workloads::Prompts};

/// The speeds of the engines in each of the two fleets, as multiples of `Hardware::REFERENCE`.
const EQUAL_SPEEDS: [f64; 8] = [1.0; 8];
const MIXED_SPEEDS: [f64; 8] = [2.0, 2.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.5];
/// The main scenarios, except Mooncake's, are averaged over this many seeds. The many variations
/// get one seed each.
const MAIN_SEEDS: u64 = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let filter = env::args()
        .skip(1)
        .find(|argument| !argument.starts_with("--"))
        .unwrap_or_default();
    let equal = |prompts| Scenario::new("equal", EQUAL_SPEEDS, prompts);
    let mixed = |prompts| Scenario::new("mixed", MIXED_SPEEDS, prompts);

    let mut main_scenarios = Vec::new();
    for prompts in [Prompts::Unrelated, Prompts::Shared, Prompts::Mooncake] {
        main_scenarios.extend([equal(prompts), mixed(prompts)]);
    }
    print_table(main_scenarios, &filter, MAIN_SEEDS)?;

    let mut variations = vec![equal(Prompts::Popular), mixed(Prompts::Popular)];
    variations.extend(mixed(Prompts::Unrelated).variations());
    variations.extend(equal(Prompts::Shared).variations());
    variations.extend(mixed(Prompts::Shared).variations());
    print_table(variations, &filter, 1)
}

/// Measures the scenarios whose names contain `filter`, and prints a Markdown table. Its last
/// column is the rate of usher's `balanced` policy divided by the best baseline's.
fn print_table(
    mut scenarios: Vec<Scenario>,
    filter: &str,
    seeds: u64,
) -> Result<(), Box<dyn Error>> {
    scenarios.retain(|scenario| scenario.name.contains(filter));
    if scenarios.is_empty() {
        return Ok(());
    }
    let baseline_names = BaselinePolicy::all().map(|(name, _)| name).join(" | ");
    println!("| requests a second | {baseline_names} | balanced | ÷ best |");
    println!("|{}", " --- |".repeat(8));

    let mut log_ratios = Vec::new();
    for scenario in scenarios {
        let Some(rates) = scenario.measure(seeds)? else {
            println!("| {} | NOT RUN: set MOONCAKE |", scenario.name);
            continue;
        };
        let best_baseline = rates.baselines.into_iter().fold(0.0, f64::max);
        let ratio = rates.usher / best_baseline;
        let baseline_cells = rates.baselines.map(|rate| format!("{rate:.2}")).join(" | ");
        println!(
            "| {} | {baseline_cells} | {:.2} | {ratio:.2} |",
            scenario.name, rates.usher
        );
        log_ratios.push(ratio.ln());
    }
    let geometric_mean = (log_ratios.iter().sum::<f64>() / log_ratios.len() as f64).exp();
    println!("\nGeometric mean: {geometric_mean:.3}\n");
    Ok(())
}
