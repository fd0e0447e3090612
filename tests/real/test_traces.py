"""`usher load` replays whole public traces, and the engine gets what the file says.

A trace is a recording of real requests: the time of each, and its lengths in tokens.
"""

import csv
import json
import os
from pathlib import Path

import pytest
import requests

from installed import needed_file

# Mooncake's prompts add up to 145 million tokens, so each length is multiplied by this.
MOONCAKE_SCALE = float(os.environ.get("TRACE_SCALE", "0.125"))
TRACES = [
    "AzureLLMInferenceTrace_code.csv",
    "AzureLLMInferenceTrace_conv.csv",
    "mooncake_conversation_trace.jsonl",
]
# This engine is never the bottleneck, and its prefix cache never evicts.
ENGINE_FLAGS = """
    --api openai --speed 1000000 --slots 4096 --tokens-per-event 64
    --cache-tokens 100000000
""".split()


def read_lengths(path):
    """Returns the prompt tokens and the output tokens of each request in a trace."""
    lines = Path(path).read_text().splitlines()
    if path.endswith(".jsonl"):
        rows = map(json.loads, lines)
        return [(row["input_length"], row["output_length"]) for row in rows]
    rows = csv.DictReader(lines)
    return [(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in rows]


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_replays_with_the_files_counts(testbed, name):
    path = needed_file("OUTSIDE_DATA", "data", "traces", name)
    is_mooncake = name.startswith("mooncake")
    scale = MOONCAKE_SCALE if is_mooncake else 1
    engine = testbed.start_engine(*ENGINE_FLAGS)

    flags = f"--speed 600 --scale-prompts {scale} --concurrency 512".split()
    stage = testbed.run_load("--url", engine.url, "--dataset", path, *flags)

    lengths = read_lengths(path)
    prompt_tokens = sum(max(1, int(prompt * scale + 0.5)) for prompt, _ in lengths)
    output_tokens = sum(output for _, output in lengths)
    engine_stats = requests.get(f"{engine.url}/sim/stats").json()
    assert stage["completed"] == engine_stats["completed"] == len(lengths)
    assert stage["total_input_tokens"] == engine_stats["prompt_tokens"] == prompt_tokens
    assert (
        stage["total_output_tokens"] == engine_stats["output_tokens"] == output_tokens
    )
    # Only Mooncake's prompts share prefixes, in a little over a third of their tokens.
    if is_mooncake:
        assert 0.3 < stage["cached_share"] < 0.4
    else:
        assert stage["cached_share"] == 0
