//! Decides which fake worker has which LoRA adapter. The sidecars report by this rule, and the
//! callers check their tickets against it.
//!
//! Each adapter is on a fifth of the workers, and is loaded on half of those. So in a pool of ten,
//! `adapter-0` is loaded on `w0`, and `w5` would have to load it first.

use serde_json::{Value, json};

/// The name of the model that every worker has, and that the adapters adapt.
pub const BASE_MODEL: &str = "llm";
/// One worker in this many has a given adapter.
const WORKERS_PER_COPY: usize = 5;
const CONTEXT_TOKENS: u32 = 8192;

pub fn name(adapter: usize) -> String {
    format!("adapter-{adapter}")
}

pub fn is_on_worker(adapter: usize, worker: usize) -> bool {
    adapter % WORKERS_PER_COPY == worker % WORKERS_PER_COPY
}

fn is_loaded(adapter: usize, worker: usize) -> bool {
    (adapter / WORKERS_PER_COPY + worker / WORKERS_PER_COPY).is_multiple_of(2)
}

/// Returns the list of models that a worker reports, in a pool with `adapter_count` adapters.
pub fn model_list(worker: usize, adapter_count: usize) -> Value {
    let model = |name: &str, base: Option<&str>, loaded: bool| {
        json!({
            "name": name,
            "base": base,
            "max_model_len": CONTEXT_TOKENS,
            "loaded": loaded,
        })
    };
    let mut models = vec![model(BASE_MODEL, None, true)];
    for adapter in (0..adapter_count).filter(|&adapter| is_on_worker(adapter, worker)) {
        let loaded = is_loaded(adapter, worker);
        models.push(model(&name(adapter), Some(BASE_MODEL), loaded));
    }
    models.into()
}
