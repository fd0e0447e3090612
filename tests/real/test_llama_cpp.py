"""The signed flow over real llama.cpp. The engines' own /metrics and /tokenize are the truth."""

import json
import os

import pytest
import requests
from conftest import eventually, metric, needed_file

REQUESTS = int(os.environ.get("LLAMA_REQUESTS", "8"))
PROMPT = "Once upon a time there was"


def written(engines):
    return [metric(engine, "llamacpp:tokens_predicted_total") for engine in engines]


@pytest.mark.parametrize("mode", [[], ["--no-stream"]], ids=["generate_stream", "generate"])
def test_load_counts_what_both_engines_count(pool, llamas, load, mode):
    for engine in llamas:
        pool.add_worker(engine)
    assert [worker["engine"] for worker in pool.workers()] == [
        {"backend": "llama-cpp", "model": "smollm2", "slots": 4}
    ] * 2
    before = written(llamas)

    stage = load(
        *pool.target, "--prompt", PROMPT, "--requests", REQUESTS, "--concurrency", 4, "--max-tokens", 12, *mode
    )

    by_engine = [after - earlier for after, earlier in zip(written(llamas), before, strict=True)]
    prompt_tokens = len(requests.post(f"{llamas[0]}/tokenize", json={"content": PROMPT}).json()["tokens"])
    assert (stage["completed"], stage["failed"]) == (REQUESTS, 0)
    assert sorted(worker["output_tokens"] for worker in stage["workers"]) == sorted(by_engine) and min(by_engine) > 0
    assert stage["total_input_tokens"] == REQUESTS * prompt_tokens
    eventually(lambda: metric(pool.admin, 'usher_tokens_total{endpoint="llm",kind="completion"}') == sum(by_engine))
    assert metric(pool.admin, 'usher_estimated_tokens_total{endpoint="llm",kind="completion"}') == 0


def spend(pool, path, body, **options):
    ticket = pool.ticket()
    return requests.post(ticket["url"] + path, json={"auth_data": ticket, "payload": body}, **options)


@pytest.mark.parametrize("backend", ["llama-cpp", "openai", "openai-chat", "vllm"])
def test_each_backend_translates_text_and_refusals(pool, llamas, backend):
    pool.add_worker(llamas[0], "--backend", backend)
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}}
    whole = spend(pool, "/generate", body).json()
    lines = spend(pool, "/generate_stream", body).content.splitlines()
    events = [json.loads(line.removeprefix(b"data:")) for line in lines if line]
    assert whole["generated_text"] and 1 <= whole["details"]["generated_tokens"] <= 8
    assert "".join(event["token"]["text"] for event in events) == events[-1]["generated_text"] != ""

    overlong = spend(pool, "/generate_stream", {"inputs": "a " * 2100})
    assert overlong.status_code == 400 and "context size" in overlong.json()["error"]["message"]


def test_other_routes_pass_by_allow_list(pool, llamas):
    pool.add_worker(llamas[0])
    chat = {"model": "llm", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    counts = [
        spend(pool, "/v1/chat/completions", chat).json()["usage"]["completion_tokens"],
        spend(pool, "/v1/messages", chat).json()["usage"]["output_tokens"],
        spend(pool, "/completion", {"prompt": PROMPT, "n_predict": 3}).json()["tokens_predicted"],
    ]
    eventually(lambda: metric(pool.admin, 'usher_tokens_total{endpoint="llm",kind="completion"}') == sum(counts))
    assert [spend(pool, path, {}).status_code for path in ["/props", "/slots", "/lora-adapters"]] == [404] * 3


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
@pytest.mark.parametrize("batch", [{"prompt": [PROMPT, "The sky is"]}, {"prompt": PROMPT, "n_cmpl": 2}], ids=str)
def test_every_completion_of_a_batch_arrives_and_is_counted(pool, llamas, batch, stream):
    pool.add_worker(llamas[0])
    reply = spend(pool, "/completion", {**batch, "n_predict": 5, "ignore_eos": True, "top_k": 1, "stream": stream})
    parts = [json.loads(line[5:]) for line in reply.content.splitlines() if line] if stream else reply.json()
    assert sorted((part["index"], part["tokens_predicted"]) for part in parts if part["stop"]) == [(0, 5), (1, 5)]
    eventually(lambda: metric(pool.admin, 'usher_tokens_total{endpoint="llm",kind="completion"}') == 10)


def test_a_client_that_leaves_frees_the_engines_slot(pool, llamas):
    pool.add_worker(llamas[0])
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 2000, "ignore_eos_token": True}}
    steps_before = metric(llamas[0], "llamacpp:n_decode_total")
    with spend(pool, "/generate_stream", body, stream=True) as reply:
        next(reply.iter_content(None))
    eventually(lambda: metric(llamas[0], "llamacpp:requests_processing") == 0)
    assert metric(llamas[0], "llamacpp:n_decode_total") - steps_before < 200


@pytest.mark.parametrize("mode", [[], ["--no-stream"]], ids=["streamed", "plain"])
@pytest.mark.parametrize("backend", ["llama-cpp", "openai", "openai-chat"])
def test_each_dialect_counts_like_the_engine_direct_and_through_tickets(pool, llamas, load, backend, mode):
    pool.add_worker(llamas[0])
    for target in [["--url", llamas[0]], pool.target]:
        before = written(llamas)[0]
        flags = ["--requests", 4, "--concurrency", 2, "--input-tokens", 6, "--max-tokens", 4, "--ignore-eos"]
        stage = load(*target, "--backend", backend, *flags, *mode)
        assert (stage["completed"], stage["output_tokens_source"]) == (4, "engine")
        assert stage["total_output_tokens"] == written(llamas)[0] - before == 16


def test_made_up_prompts_have_their_length_and_the_tokenizer_agrees(llamas, load):
    flags = ["--url", llamas[0], "--requests", 3, "--input-tokens", 40, "--max-tokens", 3, "--ignore-eos"]
    flags += ["--tokenizer", needed_file("SMOLLM2_TOKENIZER")]
    stage = load(*flags)
    assert (stage["total_input_tokens"], stage["input_tokens_source"]) == (120, "engine")

    # Without the usage frame, chat has no counts of its own.
    stage = load(*flags, "--backend", "openai-chat", "--extra-body", '{"stream_options": null}')
    assert (stage["total_input_tokens"], stage["input_tokens_source"]) == (120, "tokenizer")
