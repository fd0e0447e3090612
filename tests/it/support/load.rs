//! Runs the load tester (`usher load`) and reads its results.

use serde_json::Value;

use super::process::Process;

/// Runs `usher load` to its end, and does not check its exit code. Returns the finished process,
/// and the results of each stage (one level of load) from its JSON file.
pub async fn run_load(arguments: &str) -> (Process, Vec<Value>) {
    run_load_with(arguments, &[], &[]).await
}

/// Runs `usher load` as [`run_load`] does. `unsplit_arguments` may contain spaces, and `files`,
/// each a name and its text, are written to the process's folder first.
pub async fn run_load_with(
    arguments: &str,
    unsplit_arguments: &[&str],
    files: &[(&str, &str)],
) -> (Process, Vec<Value>) {
    let all_arguments = ["load", "--json", "result.json"]
        .into_iter()
        .chain(arguments.split_whitespace())
        .chain(unsplit_arguments.iter().copied());
    let mut process = Process::start_with_files(all_arguments, files);
    process.exit_code().await;
    let result: Value = serde_json::from_str(&process.read_file("result.json")).unwrap();
    (process, result["stages"].as_array().unwrap().clone())
}

/// Returns the results of the first stage, from the `--json` file of a finished `usher load`.
pub fn first_stage(tester: &Process, json_file: &str) -> Value {
    let mut result: Value = serde_json::from_str(&tester.read_file(json_file)).unwrap();
    result["stages"][0].take()
}
