"""Either of Vast's SDKs, with only its addresses changed: client.py GATEWAY KEY CALLERS ROUNDS plain|stream..."""

import asyncio
import json
import sys
import time

import offline  # noqa: F401
import vastai

gateway, key, callers, rounds, *modes = sys.argv[1:]
vastai.Serverless.SSL_CERT_URL = f"{gateway}/ca.pem"
BODY = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}


async def main():
    sdk = vastai.Serverless(key)
    sdk.autoscaler_url = sdk.VAST_WEB_URL = sdk.vast_web_url = gateway
    calls, answers = {}, []
    async with sdk:
        endpoint = await sdk.get_endpoint("llm")
        route = endpoint._route

        async def timed_route(**arguments):
            began, reply = time.monotonic(), await route(**arguments)
            calls.setdefault(reply.request_idx, []).append(began)
            return reply

        async def caller():
            for mode in modes * int(rounds):
                if mode == "plain":
                    reply = await endpoint.request("/generate", BODY, cost=8)
                    text = reply["response"]["generated_text"]
                else:
                    reply = await endpoint.request("/generate_stream", BODY, cost=8, stream=True)
                    text = "".join([event["token"]["text"] async for event in reply["response"]])
                answers.append({"text": text, "url": reply["url"]})

        endpoint._route = timed_route
        await asyncio.gather(*[caller() for _ in range(int(callers))])
        workers = [{"id": worker.id, "status": worker.status} for worker in await endpoint.get_workers()]
    print(json.dumps({"answers": answers, "calls": list(calls.values()), "workers": workers, "key": endpoint.api_key}))


asyncio.run(main())
