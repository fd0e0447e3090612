//! Parses an engine's Prometheus page for its load and its progress.

/// The gauge of running requests, as vLLM, SGLang, llama.cpp, TGI and LoRAX name it.
const RUNNING_GAUGES: [&str; 5] = [
    "vllm:num_requests_running",
    "sglang:num_running_reqs",
    "llamacpp:requests_processing",
    "tgi_batch_current_size",
    "lorax_batch_current_size",
];
/// The gauge of waiting requests, as the same engines name it.
const WAITING_GAUGES: [&str; 5] = [
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "llamacpp:requests_deferred",
    "tgi_queue_size",
    "lorax_queue_length",
];
/// Counters that move with every token that the engine generates, and not only when a request ends.
const PROGRESS_COUNTERS: [&str; 2] = ["vllm:generation_tokens_total", "llamacpp:n_decode_total"];

/// What an engine's own metrics say about its load at one moment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gauges {
    /// The requests that the engine is running.
    pub running: u32,
    /// The requests in the engine's own queue.
    pub waiting: u32,
    /// A counter that grows while the engine generates tokens. It stays 0 if the engine has none.
    pub progress: f64,
}

impl Gauges {
    /// Parses a Prometheus page, and sums each metric over its labels. Returns `None` if the page
    /// has no gauge of requests that usher knows.
    pub fn parse(page: &str) -> Option<Self> {
        let mut has_known_gauge = false;
        let mut running = 0.0;
        let mut waiting = 0.0;
        let mut progress = 0.0;
        for line in page.lines() {
            let (name, after_name) = line.split_at(line.find(['{', ' ']).unwrap_or(0));
            let value = || sample_value(after_name).unwrap_or(0.0);
            if RUNNING_GAUGES.contains(&name) {
                has_known_gauge = true;
                running += value();
            } else if WAITING_GAUGES.contains(&name) {
                has_known_gauge = true;
                waiting += value();
            } else if PROGRESS_COUNTERS.contains(&name) {
                progress += value();
            }
        }
        has_known_gauge.then_some(Self {
            running: running as u32,
            waiting: waiting as u32,
            progress,
        })
    }
}

/// Parses the value out of `{labels} value timestamp`. Returns `None` unless it is a finite number
/// that is not negative.
fn sample_value(after_name: &str) -> Option<f64> {
    let after_labels = after_name.rsplit('}').next()?;
    let value: f64 = after_labels.split_whitespace().next()?.parse().ok()?;
    (value.is_finite() && value >= 0.0).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_are_summed_and_nonsense_is_skipped() {
        let page = "# TYPE vllm:num_requests_running gauge\r\n\
                    vllm:num_requests_running{engine=\"0\",model_name=\"a} b\"} 3.0\r\n\
                    vllm:num_requests_running{engine=\"1\"} 2 1700000000\n\
                    vllm:num_requests_waiting NaN\n\
                    vllm:num_requests_waiting_by_reason{reason=\"capacity\"} 9\n\
                    vllm:generation_tokens_total 1e3";
        assert_eq!(
            Gauges::parse(page),
            Some(Gauges {
                running: 5,
                waiting: 0,
                progress: 1000.0
            })
        );
        assert_eq!(Gauges::parse("<html>é</html>\nprocess_open_fds 7"), None);
    }
}
