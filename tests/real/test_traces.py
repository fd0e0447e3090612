"""Public traces, replayed whole against the simulated engine, whose own record has to match the file."""

import csv
import json
import os
from pathlib import Path

import pytest
import requests
from common import free_address
from conftest import USHER, eventually, needed_file

# Mooncake's prompts add up to 145 million tokens, so they are shrunk unless TRACE_SCALE=1.
SCALE = float(os.environ.get("TRACE_SCALE", "0.125"))


def lengths(path):
    lines = Path(path).read_text().splitlines()
    if path.endswith(".jsonl"):
        return [(row["input_length"], row["output_length"]) for row in map(json.loads, lines)]
    return [(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in csv.DictReader(lines)]


@pytest.mark.parametrize(
    "name", ["AzureLLMInferenceTrace_code.csv", "AzureLLMInferenceTrace_conv.csv", "mooncake_conversation_trace.jsonl"]
)
def test_a_trace_replays_with_the_files_counts(pool, load, name):
    path, address = needed_file("OUTSIDE_DATA", "data", "traces", name), free_address()
    flags = "--api openai --speed 1000000 --slots 4096 --tokens-per-event 64 --cache-tokens 100000000"
    pool.start(USHER, "engine", "--listen", address, *flags.split())
    eventually(lambda: requests.get(f"http://{address}/health").ok)
    scale = SCALE if name.endswith(".jsonl") else 1

    stage = load("--url", address, "--dataset", path, "--speed", 600, "--scale-prompts", scale, "--concurrency", 512)

    rows, record = lengths(path), requests.get(f"http://{address}/sim/stats").json()
    expected = [len(rows), sum(max(1, int(tokens * scale + 0.5)) for tokens, _ in rows), sum(out for _, out in rows)]
    assert [stage["completed"], stage["total_input_tokens"], stage["total_output_tokens"]] == expected
    assert [record["completed"], record["prompt_tokens"], record["output_tokens"]] == expected
    # Only Mooncake shares prefixes: with a cache that keeps everything, a little over a third of its blocks.
    assert (0.3 < stage["cached_share"] < 0.4) if name.endswith(".jsonl") else stage["cached_share"] == 0
