"""Each route answers through usher, and usher counts the tokens as the engine does."""

import json

import anthropic
import pytest

from apis import (
    CHAT,
    COMMON_APIS,
    COMPLETIONS,
    LLAMA_CPP_COMPLETION,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    PROMPT,
    SGLANG_GENERATE,
    WEATHER_OPTIONS,
    WEATHER_QUESTION,
    user_says,
)
from clients import Client
from pools import Growth, assert_settles

only = pytest.mark.only
LIMIT = 4
APIS = [
    *COMMON_APIS,
    pytest.param(SGLANG_GENERATE, marks=only("sglang")),
    pytest.param(LLAMA_CPP_COMPLETION, marks=only("llama-cpp")),
    pytest.param(OLLAMA_GENERATE, marks=only("ollama")),
    pytest.param(OLLAMA_CHAT, marks=only("ollama")),
]
HAVE_A_TOKENIZER_ROUTE = only("vllm", "vllm-rust", "sglang", "llama-cpp")


class Meter:
    """Compares usher's usage and the engine's own counters with what a test expects."""

    def __init__(self, pool, engine):
        self.usage = Growth(pool.usage)
        self.counts = Growth(pool.counts)
        self.counters = Growth(engine.token_counters)

    def assert_completed(self, requests, prompt_tokens, completion_tokens):
        tokens = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
        }
        tokens = {name: count for name, count in tokens.items() if count}
        counted = {name: tokens[name] for name in tokens if name in self.counters.start}
        self.counters.assert_reaches(**counted)
        self.counts.assert_reaches(completed=requests)
        self.usage.assert_reaches(requests=requests, **tokens)


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
def test_a_route_answers_and_is_counted_plain_and_streamed(pool, engine, api):
    meter = Meter(pool, engine)
    plain = pool.client_for(api).send(api, LIMIT, stream=False)
    assert plain.error is None, plain
    assert api.text(plain.json())
    prompt_tokens, output_tokens = api.tokens(plain.json())
    assert output_tokens == LIMIT
    meter.assert_completed(1, prompt_tokens, LIMIT)

    # This stream does not ask for usage, yet has to be counted like the plain reply.
    meter = Meter(pool, engine)
    streamed = pool.client_for(api).send(api, LIMIT, stream=True)
    assert streamed.error is None, streamed
    assert api.is_whole(streamed.events()), streamed
    assert api.streamed_text(streamed.documents())
    meter.assert_completed(1, prompt_tokens, LIMIT)


@pytest.mark.parametrize("api", [CHAT, COMPLETIONS], ids=lambda api: api.name)
def test_a_stream_that_asks_for_usage_gets_it(pool, engine, api):
    meter = Meter(pool, engine)
    options = {"include_usage": True}
    reply = pool.client.send(api, LIMIT, stream=True, stream_options=options)
    assert reply.error is None, reply
    usage = reply.result[-1].usage
    assert usage.completion_tokens == LIMIT
    meter.assert_completed(1, usage.prompt_tokens, LIMIT)


@only("llama-cpp")
def test_a_stream_that_does_not_ask_for_usage_keeps_its_timings(pool, engine):
    reply = pool.client.send(CHAT, LIMIT, stream=True)
    assert reply.documents()[-1]["timings"]["predicted_n"] == LIMIT


@only("vllm", "llama-cpp")
def test_every_choice_of_a_stream_is_counted(pool, engine):
    usage = Growth(pool.usage)
    options = {"n": 2, "temperature": 0.01}
    reply = pool.client.send(CHAT, LIMIT, stream=True, **options)
    assert reply.error is None, reply
    assert_settles(lambda: usage.now().get("completion_tokens"), 2 * LIMIT)


def test_a_stream_with_a_ticket_is_counted(pool, engine):
    meter = Meter(pool, engine)
    plain = pool.ticket_client().send(CHAT, LIMIT, stream=False)
    streamed = pool.ticket_client().send(CHAT, LIMIT, stream=True)
    assert CHAT.is_whole(streamed.events()), streamed
    meter.assert_completed(2, 2 * plain.result.usage.prompt_tokens, 2 * LIMIT)


def test_a_tool_is_called_plain_and_streamed(pool, engine):
    meter = Meter(pool, engine)
    request = {"model": pool.endpoint, **CHAT.body(WEATHER_QUESTION, 60)}
    chat = pool.client.openai().chat.completions
    plain = chat.create(**request, **WEATHER_OPTIONS)
    usage = {"include_usage": True}
    with chat.stream(**request, **WEATHER_OPTIONS, stream_options=usage) as stream:
        streamed = stream.get_final_completion()

    for reply in [plain, streamed]:
        call = reply.choices[0].message.tool_calls[0].function
        assert call.name == "get_weather"
        assert json.loads(call.arguments)["city"] in ["Paris", "Rome"]
    meter.assert_completed(
        2,
        plain.usage.prompt_tokens + streamed.usage.prompt_tokens,
        plain.usage.completion_tokens + streamed.usage.completion_tokens,
    )


@only("ollama", "llama-cpp")
def test_embeddings(pool, engine):
    meter = Meter(pool, engine)
    embeddings = pool.client.openai().embeddings
    reply = embeddings.create(model=pool.endpoint, input=["one", "two words"])
    # SmolLM2's embeddings have 576 dimensions.
    assert [len(item.embedding) for item in reply.data] == [576, 576]
    meter.assert_completed(1, reply.usage.prompt_tokens, 0)


@only("ollama")
def test_ollamas_own_embeddings(pool, engine):
    meter = Meter(pool, engine)
    body = {"model": pool.endpoint, "input": ["one", "two words"]}
    reply = pool.client.http("POST", "/api/embed", json=body).raise_for_status().json()
    assert [len(embedding) for embedding in reply["embeddings"]] == [576, 576]
    meter.assert_completed(1, reply["prompt_eval_count"], 0)


def test_the_gateway_answers_for_health_and_models_itself(pool, engine):
    # A gateway that is started with --worker also offers the engine's own models.
    names = [pool.endpoint, engine.model] if pool.mode == "bare" else [pool.endpoint]
    assert pool.client.http("GET", "/health").status_code == 200
    assert [model.id for model in pool.client.openai().models.list()] == names
    tags = pool.client.http("GET", "/api/tags").raise_for_status().json()
    assert [model["name"] for model in tags["models"]] == names


@HAVE_A_TOKENIZER_ROUTE
def test_the_tokenizer_answers_as_the_engine_does_and_is_not_billed(pool, engine):
    usage = Growth(pool.usage)

    def use_tokenizer(client):
        counted = client.anthropic().messages.count_tokens(
            model=client.model, messages=user_says(PROMPT)
        )
        # llama.cpp reads `content`, and the others read `prompt`.
        field = "content" if engine.backend == "llama-cpp" else "prompt"
        body = {"model": client.model, field: PROMPT}
        tokenized = client.http("POST", "/tokenize", json=body).raise_for_status()
        body = {"model": client.model, "tokens": tokenized.json()["tokens"]}
        detokenized = client.http("POST", "/detokenize", json=body).raise_for_status()
        assert PROMPT in detokenized.json().values()
        return counted.input_tokens, tokenized.json()

    direct = Client(engine.url, "unused", engine.model)
    assert use_tokenizer(pool.client) == use_tokenizer(direct)
    # By the time that a later request is billed, those before it would be too.
    reply = pool.client.send(CHAT, 1, stream=False).result
    prompt_tokens = reply.usage.prompt_tokens
    usage.assert_reaches(requests=1, prompt_tokens=prompt_tokens, completion_tokens=1)


@only("ollama")
def test_a_missing_tokenizer_gets_404_with_the_routes_that_exist(pool):
    messages = pool.client.anthropic().messages
    with pytest.raises(anthropic.NotFoundError, match=CHAT.path) as raised:
        messages.count_tokens(model=pool.endpoint, messages=user_says(PROMPT))
    assert raised.value.body["error"]["code"] == "route_not_found"
    body = {"model": pool.endpoint, "prompt": PROMPT}
    response = pool.client.http("POST", "/tokenize", json=body)
    assert response.status_code == 404
    assert response.json()["error"]["code"] == "route_not_found"
    assert CHAT.path in response.json()["error"]["message"]


@only("vllm", "vllm-rust", "sglang", "llama-cpp")
def test_ollamas_routes_get_404_on_other_engines(pool):
    reply = pool.client.send(OLLAMA_CHAT, LIMIT, stream=False)
    assert reply.status == 404
    # In Ollama's API, an error is plain text.
    assert CHAT.path in reply.json()["error"]
