"""Runs either version of PyWorker, Vast's stock worker: `worker.py ENGINE_PORT`."""

import sys
from pathlib import Path

import offline  # noqa: F401

# isort: split
import vastai

# PyWorker waits for a line in the engine's log that says that the model has loaded.
Path("engine.log").write_text("up\n")
sample = {"prompt": "Hi", "max_tokens": 1}
benchmark = vastai.BenchmarkConfig(dataset=[sample], runs=1, concurrency=1)
handlers = [
    vastai.HandlerConfig(
        "/v1/completions", allow_parallel_requests=True, benchmark_config=benchmark
    )
]
for route in ["/v1/chat/completions", "/generate", "/generate_stream"]:
    handlers.append(vastai.HandlerConfig(route, allow_parallel_requests=True))
config = vastai.WorkerConfig(
    model_server_url="http://127.0.0.1",
    model_server_port=int(sys.argv[1]),
    model_log_file="engine.log",
    model_healthcheck_url="/health",
    log_action_config=vastai.LogActionConfig(on_load=["up"]),
    handlers=handlers,
)
vastai.Worker(config).run(host="127.0.0.1")
