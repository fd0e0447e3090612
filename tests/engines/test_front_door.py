"""One gateway serves chat, Ollama, embeddings, reranking, Whisper and an HTTP service.

Each test checks the content of a reply, which only the right model could have made.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest

from apis import user_says
from clients import Client
from harness.gateway import API_KEY, JOIN_TOKEN
from harness.testbed import Testbed, bare_engine_table
from harness.wait import eventually
from pools import MODES
from servers import Embedder, LlamaCpp, Ollama, Reranker, Whisper

DRAWING_SERVICE = Path(__file__).with_name("drawing_service.py")
OLLAMA_MODELS = ["smol:latest", "second:latest"]
SPOKEN_WORDS = "the weather is sunny and the train leaves in the morning"
# usher promises to notice a change in a worker's models within this time.
DISCOVERY_SECONDS = 10
FLOWS = ["proxy", "ticket"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The running servers, by the name of their endpoint."""
    with Testbed(tmp_path_factory.mktemp("servers")) as testbed:
        servers = {
            "chat": LlamaCpp(testbed),
            "ollama": Ollama(testbed),
            "embed": Embedder(testbed),
            "rerank": Reranker(testbed),
            "whisper": Whisper(testbed),
        }
        for server in servers.values():
            server.start()
        for server in servers.values():
            server.wait_until_ready()
        servers["ollama"].create_model("second")
        yield servers


@pytest.fixture(scope="module", params=MODES)
def gateway(request, servers, tmp_path_factory):
    """A gateway with an endpoint for each server, and one for the drawing service."""
    mode = request.param
    command = [sys.executable, str(DRAWING_SERVICE), "{port}"]
    tables = f"""
        backend = "http"
        routes = ["POST /render", "GET /files/*"]
        health_path = "/ping"
        scaling = {{ idle_after = "3s" }}
        [[endpoints.groups]]
        name = "local"
        provider = "process"
        command = {json.dumps(command)}
        min_workers = 0
        max_workers = 1
    """
    for name, server in servers.items():
        tables += f'[[endpoints]]\nname = "{name}"\njoin_token = "{JOIN_TOKEN}"\n'
        if name == "ollama":
            tables += "discover_models = true\n"
        if mode == "bare":
            tables += bare_engine_table(server.url)
    with Testbed(tmp_path_factory.mktemp(mode)) as testbed:
        testbed.write_config(tables, first_endpoint='name = "draw"')
        gateway = testbed.start_gateway()
        if mode == "sidecar":
            for name, server in servers.items():
                testbed.start_sidecar(gateway.url, server.url, endpoint=name)
        gateway.wait_for_workers(len(servers))
        yield gateway
        assert gateway.metric_sum("usher_ejections_total") == 0


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A WAV file in which a synthetic voice says SPOKEN_WORDS."""
    if not shutil.which("flite"):
        pytest.skip("flite is not installed")
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    command = ["flite", "-voice", "slt", "-t", SPOKEN_WORDS, "-o", path]
    subprocess.run(command, check=True)
    return path


def client_for(gateway, endpoint, flow="proxy"):
    """Returns a client of the proxy, or one that can make one call with a ticket."""
    if flow == "proxy":
        return Client(gateway.url, API_KEY, endpoint)
    ticket = gateway.ticket(endpoint=endpoint)
    return Client(ticket["url"], ticket["signature"], endpoint)


def sdk_for(gateway):
    return client_for(gateway, "chat").openai()


def listed_models(gateway):
    return {model.id for model in sdk_for(gateway).models.list()}


def ask_for_the_capital(gateway, model):
    return sdk_for(gateway).chat.completions.create(
        model=model,
        messages=user_says("What is the capital of France?"),
        max_tokens=12,
        temperature=0,
    )


def count_drawing_services(gateway):
    """Counts the service's processes, as the operating system sees them."""
    processes = gateway.owner.running()
    return sum(str(DRAWING_SERVICE) in process.arguments[1:2] for process in processes)


def test_every_model_is_listed(gateway, servers):
    assert listed_models(gateway) >= {*servers, *OLLAMA_MODELS}


def test_an_unknown_model_is_refused_with_the_known_names(gateway):
    with pytest.raises(openai.NotFoundError) as refusal:
        ask_for_the_capital(gateway, "missing")
    for name in ["chat", "whisper", *OLLAMA_MODELS]:
        assert name in refusal.value.message


def test_the_chat_model_answers(gateway):
    reply = ask_for_the_capital(gateway, "chat")
    assert reply.model == LlamaCpp.model
    assert "Paris" in reply.choices[0].message.content


@pytest.mark.parametrize("model", OLLAMA_MODELS)
def test_each_of_ollamas_models_answers(gateway, model):
    reply = ask_for_the_capital(gateway, model)
    assert reply.model == model
    assert "Paris" in reply.choices[0].message.content


def test_a_model_that_ollama_gains_is_soon_served(gateway, servers):
    # Both modes share one Ollama, so each needs a name of its own.
    model = f"new-{gateway.port}:latest"
    servers["ollama"].create_model(model)
    eventually(lambda: model in listed_models(gateway), DISCOVERY_SECONDS, interval=0.2)
    assert ask_for_the_capital(gateway, model).model == model


@pytest.mark.parametrize("flow", FLOWS)
def test_sentences_of_like_meaning_get_close_embeddings(gateway, flow):
    sentences = [
        "A cat sleeps on the sofa.",
        "A kitten naps on the couch.",
        "Interest rates rose again.",
    ]
    sdk = client_for(gateway, "embed", flow).openai()
    reply = sdk.embeddings.create(model="embed", input=sentences)
    cat, kitten, rates = (np.array(item.embedding) for item in reply.data)
    assert len(cat) == 384
    # The vectors have a length of 1, so each product is a cosine.
    assert cat @ kitten > 0.6
    assert cat @ rates < 0.2


@pytest.mark.parametrize("flow", FLOWS)
def test_the_document_with_the_answer_is_ranked_first(gateway, flow):
    documents = [
        "Bread is made from flour and water.",
        "Berlin is known for its museums.",
        "Berlin has a population of 3.7 million people.",
        "The violin has four strings.",
    ]
    body = {"query": "How many people live in Berlin?", "documents": documents}
    client = client_for(gateway, "rerank", flow)
    reply = client.http("POST", "/v1/rerank", json={"model": "rerank", **body})
    assert reply.status_code == 200, reply.text
    ranking = [result["index"] for result in reply.json()["results"]]
    assert ranking[0] == 2
    assert sorted(ranking) == [0, 1, 2, 3]


@pytest.mark.parametrize("flow", FLOWS)
def test_speech_is_transcribed(gateway, speech, flow):
    sdk = client_for(gateway, "whisper", flow).openai()
    reply = sdk.audio.transcriptions.create(model="whisper", file=speech)
    assert re.findall(r"\w+", reply.text.lower()) == SPOKEN_WORDS.split()


def test_a_plain_service_scales_from_zero_and_back(gateway):
    def scaling():
        endpoints = gateway.status()["endpoints"]
        return next(
            endpoint["scaling"] for endpoint in endpoints if endpoint["name"] == "draw"
        )

    assert eventually(scaling)["launches"] == []
    assert count_drawing_services(gateway) == 0

    client = client_for(gateway, "draw")
    drawn = client.http("POST", "/models/draw/render?color=teal", content="Hello")
    assert drawn.status_code == 201, drawn.text
    assert API_KEY not in drawn.text
    assert count_drawing_services(gateway) == 1

    path = drawn.json()["path"]
    by_proxy = client.http("GET", f"/models/draw{path}")
    by_ticket = client_for(gateway, "draw", "ticket").http("GET", path)
    for picture in [by_proxy, by_ticket]:
        assert picture.text == '<svg><text fill="teal">Hello</text></svg>'
        assert picture.headers["content-type"] == "image/svg+xml"
    # The service has this page, but the config does not list it.
    assert client.http("GET", "/models/draw/settings").status_code == 404

    eventually(lambda: scaling()["launches"] == [])
    assert count_drawing_services(gateway) == 0
