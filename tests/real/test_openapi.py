"""A real gateway does what its OpenAPI documents say.

schemathesis makes requests from the documents, and checks every answer against them.
For a deeper search, set USHER_FUZZ_EXAMPLES and USHER_FUZZ_SEED. A "side" is one of the
gateway's two addresses, "public" or "admin", each of which has its own document.
"""

import http.client
import os
import re
import signal
import tempfile
import time
import tomllib
import zlib
from collections import Counter
from pathlib import Path

import hypothesis
import pytest
import requests
import schemathesis
from hypothesis.configuration import set_hypothesis_home_dir
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from harness.gateway import API_KEY
from harness.programs import REPOSITORY
from harness.testbed import Testbed, simulated_engine_command
from harness.wait import eventually
from setups import ConfiguredGateway

# Each side's document. The admin one is a copy of what the gateway generates.
FILES = {
    "public": REPOSITORY / "src/gateway/api/openapi.json",
    "admin": REPOSITORY / "docs/admin-openapi.json",
}
EXAMPLES = int(os.environ.get("USHER_FUZZ_EXAMPLES", 12))
SEED = int(os.environ.get("USHER_FUZZ_SEED", 1))
ADMIN_TOKEN = "the-admin-token"
# The first endpoint has a bare engine that takes TGI's bodies as they are. The second
# has a sidecar that translates them.
ENDPOINTS = ["llama", "org/translated"]
# The simulated engine lacks these routes, so no call to them can succeed.
NOT_SIMULATED = {
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
    "/v1/classify",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/audio/speech",
    "/v1/images/generations",
    "/v1/images/edits",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/responses/{id}",
    "/v1/responses/{id}/cancel",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
    "/api/chat",
    "/api/generate",
    "/api/embed",
    "/api/version",
    "/models/{endpoint}/{route}",
}
# schemathesis's "coverage" phase tries every bound of a schema, which is slow. It is
# skipped for NOT_SIMULATED, and for these routes, which have the same body as
# /generate_stream or /v1/chat/completions.
SAME_BODIES = [
    "/generate",
    "/",
    "/models/{endpoint}",
    "/w/{worker}/generate_stream",
    "/w/{worker}/v1/chat/completions",
]
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
set_hypothesis_home_dir(Path(tempfile.gettempdir(), f"usher-hypothesis-{os.getuid()}"))


def load_schema(side):
    generation = {
        # Both valid and invalid requests are made.
        "mode": "all",
        "max-examples": EXAMPLES,
        # The tests supply the credentials themselves.
        "with-security-parameters": False,
        "database": "none",
    }
    without_bounds = {
        "include-name": [
            f"POST {path}" for path in sorted({*SAME_BODIES, *NOT_SIMULATED})
        ],
        "phases": {"coverage": {"enabled": False}},
    }
    config = schemathesis.Config.from_dict(
        {"seed": SEED, "generation": generation, "operations": [without_bounds]}
    )
    return schemathesis.openapi.from_path(FILES[side], config=config)


PUBLIC = load_schema("public")
ADMIN = load_schema("admin")


class FuzzedGateway(ConfiguredGateway):
    stop_timeout_seconds = 30

    def __init__(self, testbed):
        super().__init__(testbed, first_endpoint='name = "llama"')
        self.urls = {"public": self.url, "admin": self.admin_url}
        # The test's own calls and the fuzzer's use separate connections.
        self.session = requests.Session()
        self.session.trust_env = False
        self.fuzzed_session = requests.Session()
        self.fuzzed_session.trust_env = False
        # The number of fuzzed calls that succeeded, by side and operation.
        self.successes = Counter()

    def start_with_workers(self):
        # Unused tickets hold slots, so the engines need plenty.
        flags = ["--speed", "1000", "--slots", "4096"]
        bare = self.testbed.start_engine(*flags).url
        # The first line continues the table of the endpoint "llama". The endpoint
        # "drained" exists so that the admin API has a worker to drain that no other
        # test needs. That worker's name, "spare", does not mean a suspended worker.
        tables = f"""
            workers = [{{ url = "{bare}", price = 0.4 }}]
            [[endpoints]]
            name = "org/translated"
            ask_for_usage = true
            scaling = {{ min_workers = 1, benchmark = false, drain_timeout = "1s" }}
            [[endpoints.groups]]
            name = "fuzzed"
            provider = "process"
            command = {simulated_engine_command(*flags, "--api", "openai")}
            relay = true
            slots = 4096
            max_workers = 1
            [[endpoints]]
            name = "drained"
            workers = [{{ url = "{bare}", name = "spare" }}]
        """
        top = f'admin_token = "{ADMIN_TOKEN}"\ndrain_timeout = "1s"'
        self.serve(tables, top=top)
        eventually(lambda: all(map(self.is_ready, ENDPOINTS)), timeout=30)
        eventually(lambda: self.groups()[0]["start_seconds"])
        # An added group has a rollout for the admin API to accept. This group is too
        # dear to be started.
        added = f"""[[endpoints.groups]]
            name = "added"
            provider = "process"
            command = {simulated_engine_command()}
            price = 100
            max_workers = 1
            [[endpoints]]
            name = "drained"
        """
        last_endpoint = re.compile(r'\[\[endpoints]]\s*name = "drained"')
        self.configure(last_endpoint.sub(added, tables), top=top)
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.groups()[-1]["rollout"])
        # Vast's API names an endpoint by a number.
        listed = self.request("public", "GET", "/api/v0/endptjobs/").json()
        self.vast_id = listed["results"][0]["id"]

    def groups(self):
        endpoints = self.request("admin", "GET", "/api/status").json()["endpoints"]
        (scaling,) = filter(None, (endpoint["scaling"] for endpoint in endpoints))
        return scaling["groups"]

    def is_ready(self, endpoint):
        return self.request("public", "GET", f"/readyz/{endpoint}").ok

    def request(self, side, method, path, **options):
        return self.session.request(
            method, self.urls[side] + path, headers=bearer(side), timeout=10, **options
        )

    def fuzz(self, side, case, headers):
        """Sends one generated request, and raises if the answer is wrong or missing."""
        response = case.call(
            base_url=self.urls[side],
            session=self.fuzzed_session,
            headers=headers,
            timeout=10,
        )
        self.successes[side, case.operation.label] += response.status_code < 300
        # An empty 404 is the simulated engine's own answer to a route that it lacks.
        if case.path in NOT_SIMULATED and (response.status_code, response.content) == (
            404,
            b"",
        ):
            return
        # The workers are healthy and have room, so the only 5xx that is allowed is for
        # the readiness of an unknown endpoint.
        is_probe = case.path == "/readyz/{endpoint}" and response.status_code == 503
        case.validate_response(
            response, checks=CHECKS if is_probe else [not_a_server_error, *CHECKS]
        )


def bearer(side):
    return {"Authorization": f"Bearer {ADMIN_TOKEN if side == 'admin' else API_KEY}"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openapi")
    with Testbed(folder) as testbed, FuzzedGateway(testbed) as gateway:
        gateway.start_with_workers()
        yield gateway


def checksum_of(case):
    """Returns a number that stands in for chance, but is the same in every replay.

    The tests take their random choices from it, as remainders.
    """
    return zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode())


def replace(fields, **values):
    """Puts real names and ids in place of generated ones, which would all be refused.

    A value of the wrong type stays, for the gateway to refuse.
    """
    for name, value in values.items():
        if isinstance(fields, dict) and type(fields.get(name)) is type(value):
            fields[name] = value


def shorten_outputs(value):
    """Lowers token limits to 64, since the engine would write up to a million tokens.

    Limits above a million stay, because the engine refuses them.
    """
    if isinstance(value, dict):
        for name, inner in value.items():
            if (
                name.startswith("max_")
                and name.endswith("tokens")
                and isinstance(inner, int | float)
            ):
                if 64 < inner <= 1_000_000:
                    value[name] = 64
            shorten_outputs(inner)


@PUBLIC.parametrize()
@hypothesis.settings(deadline=None, suppress_health_check=list(hypothesis.HealthCheck))
def test_the_public_address(gateway, case):
    checksum = checksum_of(case)
    headers = bearer("public")
    endpoint = ENDPOINTS[checksum % 2]
    body = case.body if isinstance(case.body, dict) else {}
    shorten_outputs(body)
    # The lowest bit has chosen the endpoint. By the next three bits, seven cases in
    # eight get real names.
    if checksum // 2 % 8 != 0:
        replace(
            body, endpoint=endpoint, model=endpoint, api_key=API_KEY, id=gateway.vast_id
        )
        replace(case.path_parameters, endpoint=endpoint, id=gateway.vast_id)
        if "proxy" in case.operation.tags:
            body.setdefault("model", endpoint)
        if "relay" in case.operation.tags:
            ticket = gateway.request(
                "public", "POST", "/route/", json={"endpoint": endpoint}
            ).json()
            replace(case.path_parameters, worker=ticket["url"].rsplit("/", 1)[1])
            replace(body.get("auth_data"), signature=ticket["signature"])
            headers = {"Authorization": f"Bearer {ticket['signature']}"}
    gateway.fuzz("public", case, headers)


@pytest.fixture(scope="module")
def request_id(gateway):
    """The id of a real request, which also gives the admin API some usage to show."""
    reply = gateway.request(
        "public", "POST", "/generate_stream", json={"model": "llama", "inputs": "Hi"}
    )
    eventually(lambda: gateway.request("admin", "GET", "/api/usage").json(), 30)
    return reply.headers["X-Request-Id"]


@ADMIN.parametrize()
@hypothesis.settings(deadline=None, suppress_health_check=list(hypothesis.HealthCheck))
def test_the_admin_address(gateway, request_id, case):
    checksum = checksum_of(case)
    # Seven cases in eight get real names.
    if checksum % 8 != 0:
        # A revoked key takes no more changes, so each method has three keys of its own.
        name = f"{case.method}/{checksum % 3}"
        if case.path.startswith("/api/keys/{name}"):
            gateway.request("admin", "POST", "/api/keys", json={"name": name})
        elif checksum % 8 > 2:
            # Five cases in eight get a valid, unused name, so that a key can be made.
            replace(case.body, name=f"new-{checksum}")
        replace(case.path_parameters, name=name, worker="spare", id=request_id)
        replace(case.body, endpoint="org/translated", group="added", action="accept")
        replace(case.body, grace="1h")
        # "app" is the name of the key that `Testbed.write_config` writes.
        replace(case.query, key="app")
        # A key's list of endpoints gets none, one or both.
        replace(case.body, endpoints=ENDPOINTS[: checksum % 3])
    gateway.fuzz("admin", case, bearer("admin"))


def test_the_fuzzing_got_past_the_refusals(gateway):
    """Runs after the two tests above, which would pass on nothing but refusals."""
    schemas = {"public": PUBLIC, "admin": ADMIN}
    operations = [
        (side, result.ok())
        for side, schema in schemas.items()
        for result in schema.get_all_operations()
    ]
    expected = {
        (side, operation.label)
        for side, operation in operations
        if operation.path not in NOT_SIMULATED
    }
    if not expected <= gateway.successes.keys():
        pytest.skip("only some of the operations were selected")
    assert [
        operation for operation in expected if not gateway.successes[operation]
    ] == []
    endpoints = gateway.request("admin", "GET", "/api/status").json()["endpoints"]
    completed = {
        endpoint["name"]: sum(worker["completed"] for worker in endpoint["workers"])
        for endpoint in endpoints
    }
    assert all(completed[name] >= 50 for name in ENDPOINTS), completed


@pytest.mark.parametrize(
    ("side", "method", "path"),
    [
        ("public", "POST", "/w/nobody/generate"),
        ("public", "PUT", "/route/"),
        ("admin", "POST", "/api/keys"),
    ],
)
def test_the_request_after_an_early_refusal_succeeds(gateway, side, method, path):
    """The gateway refuses before the body has been sent.

    It then has to read the late body, or to say that it closes the connection. The
    fuzzer meets this race only rarely, and hides it by sending again.
    """
    connection = http.client.HTTPConnection(
        gateway.urls[side].removeprefix("http://"), timeout=10
    )
    connection.request(method, path, headers={"Content-Length": "2"})
    refusal = connection.getresponse()
    assert refusal.status in (401, 405)
    assert refusal.read()
    if not refusal.will_close:
        time.sleep(0.1)
        connection.send(b"{}")
    connection.request("GET", "/openapi.json", headers=bearer(side))
    assert connection.getresponse().status == 200
    connection.close()


@pytest.mark.parametrize("schema", [PUBLIC, ADMIN], ids=FILES)
def test_a_path_that_is_not_utf8_is_refused_in_the_usual_shape(gateway, schema):
    """The fuzzer does not cover this, since it makes only valid text."""
    side = "admin" if schema is ADMIN else "public"
    wrongly_answered = []
    for path, methods in schema.raw_schema["paths"].items():
        if "{" not in path:
            continue
        for method in methods.keys() - {"parameters"}:
            reply = gateway.request(side, method, re.sub(r"{\w+}", "%FF", path))
            if reply.ok or reply.headers.get("Content-Type") != "application/json":
                wrongly_answered.append(f"{method} {path}")
    assert wrongly_answered == []


@pytest.mark.parametrize("side", FILES)
def test_the_served_document_is_the_file(gateway, side):
    assert (
        gateway.request(side, "GET", "/openapi.json").content
        == FILES[side].read_bytes()
    )


@pytest.mark.parametrize("schema", [PUBLIC, ADMIN], ids=FILES)
def test_the_document_is_valid_and_names_this_version(schema):
    schema.validate()
    manifest = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())
    assert schema.raw_schema["info"]["version"] == manifest["package"]["version"]
