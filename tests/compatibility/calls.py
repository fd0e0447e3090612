"""The requests that the compatibility tests send to a pool of simulated engines."""

import json

import requests

from harness.gateway import API_KEY

# The number of output tokens in each answer, unless a test asks for another.
TOKENS = 5
TIMEOUT_SECONDS = 60


def post_completion(base_url, bearer=API_KEY, stream=False, tokens=TOKENS, **options):
    """Asks a gateway's proxy, or with a ticket a worker, for a completion."""
    body = {"model": "llm", "prompt": "Hi", "max_tokens": tokens, "stream": stream}
    return requests.post(
        f"{base_url.rstrip('/')}/v1/completions",
        json=body,
        headers={"Authorization": f"Bearer {bearer}"},
        stream=stream,
        timeout=TIMEOUT_SECONDS,
        **options,
    )


def spend(ticket, **options):
    """Uses a ticket at its worker. Its `signature` field is the whole bearer token."""
    return post_completion(ticket["url"], ticket["signature"], **options)


def assert_whole(reply):
    """Asserts that a plain or streamed completion succeeded and ran to its end."""
    assert reply.status_code == 200, reply.text
    if reply.headers["Content-Type"].startswith("text/event-stream"):
        *events, last = [line for line in reply.text.splitlines() if line]
        assert last == "data: [DONE]"
        documents = [json.loads(event.removeprefix("data:")) for event in events]
    else:
        documents = [reply.json()]
    choices = [choice for document in documents for choice in document["choices"]]
    assert "".join(choice["text"] for choice in choices)
    assert choices[-1]["finish_reason"] == "length"


def assert_serves(gateway):
    """Asserts that one request by ticket and one through the proxy succeed."""
    assert_whole(spend(gateway.ticket()))
    assert_whole(post_completion(gateway.url))


def usage_total(gateway, column):
    """Returns the sum of one column of the stored usage, over keys and endpoints."""
    return sum(row[column] for row in gateway.admin("/api/usage"))
