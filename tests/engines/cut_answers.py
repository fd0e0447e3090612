"""Reads a streamed answer with the stock SDKs, and breaks its worker on the way."""

import time
from dataclasses import dataclass
from pathlib import Path

from apis import CHAT, COMPLETIONS, TGI

# An answer to this has newlines, and is not mere counting.
STORY_PROMPT = "Write a numbered list of ten things to see in Paris, with details."
# With this template and prompt, SmolLM2 reasons for a sentence before it answers.
THINKING_TEMPLATE = Path(__file__).with_name("thinking.jinja")
THINKING_PROMPT = "Describe the capital of France."
VLLM_THINKING_FLAGS = [
    *["--chat-template", THINKING_TEMPLATE, "--reasoning-parser", "last-turn"],
    *["--reasoning-parser-plugin", Path(__file__).with_name("thinking_parser.py")],
]


@dataclass
class Answer:
    text: str
    reasoning: str
    # The numbers of prompt and output tokens, as the stream gave them.
    tokens: tuple[int, int]
    documents: list
    # The longest time between two events after the fault, in seconds.
    pause: float


def read_answer(client, api, limit, *, fault=None, after_events=0, **options):
    """Returns a greedy answer. `fault` is called once that many events have come."""
    if api in [CHAT, COMPLETIONS]:
        options["stream_options"] = {"include_usage": True}
    reply = client.begin(api, limit, stream=True, **{"prompt": STORY_PROMPT, **options})
    assert reply.error is None, reply
    times = []
    events = (event for event in reply.result if event != "")
    # An SDK raises an exception here if the stream has an error.
    for count, _ in enumerate(events, 1):
        if fault and count == after_events:
            times.append(time.monotonic())
            fault()
        elif times:
            times.append(time.monotonic())
    reply.http.close()

    documents = reply.documents()
    with_output = [document for document in documents if document.get("choices") != []]
    deltas = [
        document["choices"][0]["delta"] for document in with_output if api is CHAT
    ]
    return Answer(
        text=api.streamed_text(with_output),
        reasoning="".join(map(reasoning_in, deltas)),
        tokens=tokens_in(api, documents),
        documents=documents,
        pause=max((b - a for a, b in zip(times, times[1:], strict=False)), default=0),
    )


def reasoning_in(delta):
    return delta.get("reasoning") or delta.get("reasoning_content") or ""


def tokens_in(api, documents):
    if api.name == "messages":
        prompt_tokens, _ = api.tokens(documents[0]["message"])
        return prompt_tokens, documents[-2]["usage"]["output_tokens"]
    return api.tokens(documents[-1].get("response", documents[-1]))


def assert_is_one_stream(api, answer):
    """Checks that nothing in an answer's events shows that two engines wrote it."""
    documents = answer.documents
    if api in [CHAT, COMPLETIONS]:
        assert len({document["id"] for document in documents}) == 1
        choices = [choice for document in documents for choice in document["choices"]]
        assert sum(bool(choice.get("finish_reason")) for choice in choices) == 1
        roles = [choice for choice in choices if choice.get("delta", {}).get("role")]
        assert len(roles) == (1 if api is CHAT else 0)
    elif api is TGI:
        indexes = [document["index"] for document in documents]
        assert indexes == list(range(1, len(documents) + 1))
        assert documents[-1]["generated_text"] == answer.text
    else:
        types = [document["type"] for document in documents]
        others = [
            name for name in types if not name.endswith(("_text.delta", "k_delta"))
        ]
        assert len(others) == len(set(others)), types
    if api.name == "responses":
        numbers = [document["sequence_number"] for document in documents]
        assert numbers == list(range(len(documents)))
        response = documents[-1]["response"]
        assert response["id"] == documents[0]["response"]["id"]
        assert api.text(response) == answer.text
        item_ids = {
            document["item_id"] for document in documents if "item_id" in document
        }
        assert item_ids == {documents[2]["item"]["id"]}


def serving_worker(gateway):
    """Returns the status of the worker that has the only open request."""
    [worker] = [worker for worker in gateway.workers() if worker["in_flight"]]
    return worker


def resumes(gateway):
    """Returns the counts of broken streams by their outcome, without the zeros."""
    return {
        series.split('"')[-2]: count
        for series, count in gateway.metrics().items()
        if series.startswith("usher_resumed_streams_total") and count
    }
