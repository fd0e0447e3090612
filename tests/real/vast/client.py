"""Sends requests with either of Vast's SDKs, pointed at a gateway in place of Vast.

    client.py GATEWAY_URL KEY CALLERS ROUNDS MODE…

Each caller sends one request for each MODE ("plain" or "stream") in each round. The
result is printed as one line of JSON: the `answers`, the times of each request's
`calls` to /route/, the `workers` that the SDK lists, and the `key` that the SDK got for
the endpoint.
"""

import asyncio
import json
import sys
import time

import offline  # noqa: F401

# isort: split
import vastai

BODY = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}


def record_route_calls(endpoint):
    """Returns a dict that fills with the times of each request's calls to /route/."""
    times_by_request = {}
    route = endpoint._route

    async def timed_route(**arguments):
        start = time.monotonic()
        reply = await route(**arguments)
        times_by_request.setdefault(reply.request_idx, []).append(start)
        return reply

    endpoint._route = timed_route
    return times_by_request


async def send_request(endpoint, mode):
    """Returns the generated text, and the URL of the worker that wrote it."""
    if mode == "plain":
        reply = await endpoint.request("/generate", BODY, cost=8)
        text = reply["response"]["generated_text"]
    else:
        reply = await endpoint.request("/generate_stream", BODY, cost=8, stream=True)
        text = "".join([event["token"]["text"] async for event in reply["response"]])
    return {"text": text, "url": reply["url"]}


async def main():
    gateway_url, key, callers, rounds, *modes = sys.argv[1:]
    vastai.Serverless.SSL_CERT_URL = f"{gateway_url}/ca.pem"
    sdk = vastai.Serverless(key)
    sdk.autoscaler_url = gateway_url
    # The two versions spell this attribute differently.
    sdk.VAST_WEB_URL = gateway_url
    sdk.vast_web_url = gateway_url
    answers = []
    async with sdk:
        endpoint = await sdk.get_endpoint("llm")
        route_calls = record_route_calls(endpoint)

        async def caller():
            for mode in modes * int(rounds):
                answers.append(await send_request(endpoint, mode))

        await asyncio.gather(*[caller() for _ in range(int(callers))])
        workers = await endpoint.get_workers()
    result = {
        "answers": answers,
        "calls": list(route_calls.values()),
        "workers": [{"id": worker.id, "status": worker.status} for worker in workers],
        "key": endpoint.api_key,
    }
    print(json.dumps(result), flush=True)


asyncio.run(main())
