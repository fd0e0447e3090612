//! What an engine's own Prometheus page says of its load.

/// Running and waiting requests, as vLLM, SGLang, llama.cpp, TGI and LoRAX name them.
const REQUESTS: [[&str; 2]; 5] = [
    ["vllm:num_requests_running", "vllm:num_requests_waiting"],
    ["sglang:num_running_reqs", "sglang:num_queue_reqs"],
    ["llamacpp:requests_processing", "llamacpp:requests_deferred"],
    ["tgi_batch_current_size", "tgi_queue_size"],
    ["lorax_batch_current_size", "lorax_queue_length"],
];
/// Counters that move with every step, and not only when a request ends.
const PROGRESS: [&str; 2] = ["vllm:generation_tokens_total", "llamacpp:n_decode_total"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gauges {
    pub running: u32,
    pub waiting: u32,
    pub progress: f64,
}

impl Gauges {
    /// Sums each name over its labels. `None` if the page has no gauge that usher knows.
    pub fn read(page: &str) -> Option<Self> {
        let (mut requests, mut progress) = (None, 0.0);
        for line in page.lines() {
            let (name, rest) = line.split_at(line.find(['{', ' ']).unwrap_or(0));
            let value = || {
                let value: f64 = rest
                    .rsplit('}')
                    .next()?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()?;
                Some(value).filter(|value| value.is_finite() && *value >= 0.0)
            };
            if let Some(kind) = REQUESTS
                .iter()
                .find_map(|names| names.iter().position(|known| *known == name))
            {
                requests.get_or_insert([0.0; 2])[kind] += value().unwrap_or(0.0);
            } else if PROGRESS.contains(&name) {
                progress += value().unwrap_or(0.0);
            }
        }
        requests.map(|[running, waiting]| Self {
            running: running as u32,
            waiting: waiting as u32,
            progress,
        })
    }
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
            Gauges::read(page),
            Some(Gauges {
                running: 5,
                waiting: 0,
                progress: 1000.0
            })
        );
        assert_eq!(Gauges::read("<html>é</html>\nprocess_open_fds 7"), None);
    }
}
