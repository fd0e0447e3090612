"""schemathesis calls a real gateway from its OpenAPI documents, and checks every answer against them.

For a deeper search, set USHER_FUZZ_EXAMPLES and USHER_FUZZ_SEED.
"""

import http.client
import json
import os
import re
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
from conftest import KEY, USHER, Gateway, eventually
from hypothesis.configuration import set_hypothesis_home_dir
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

ROOT = Path(__file__).parents[2]
FILES = {side: ROOT / f"src/gateway/openapi/{side}.json" for side in ("public", "admin")}
EXAMPLES, SEED = int(os.environ.get("USHER_FUZZ_EXAMPLES", 12)), int(os.environ.get("USHER_FUZZ_SEED", 1))
ADMIN_TOKEN = "the-admin-token"
# One bare engine takes TGI's bodies as they are, and one behind a sidecar needs them translated.
ENDPOINTS = ["llama", "org/translated"]
NOT_SIMULATED = {"/v1/embeddings", "/v1/responses", "/v1/messages"}
# Walking through every bound of a schema is slow, and these share theirs with /generate_stream or /v1/chat/completions.
SAME_BODIES = ["/generate", "/", "/models/{endpoint}", "/w/{worker}/generate_stream", "/w/{worker}/v1/chat/completions"]
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
set_hypothesis_home_dir(Path(tempfile.gettempdir(), f"usher-hypothesis-{os.getuid()}"))


def load(side):
    generation = {"mode": "all", "max-examples": EXAMPLES, "with-security-parameters": False, "database": "none"}
    names = [f"POST {path}" for path in sorted({*SAME_BODIES, *NOT_SIMULATED})]
    brief = {"include-name": names, "phases": {"coverage": {"enabled": False}}}
    config = schemathesis.Config.from_dict({"seed": SEED, "generation": generation, "operations": [brief]})
    return schemathesis.openapi.from_path(FILES[side], config=config)


PUBLIC, ADMIN = load("public"), load("admin")


class FuzzedGateway(Gateway):
    stop_seconds = 30

    def start_all(self):
        self.urls = {"public": self.url, "admin": self.admin}
        self.session, self.fuzzed_session, self.successes = requests.Session(), requests.Session(), Counter()
        self.session.trust_env = self.fuzzed_session.trust_env = False
        # Unused tickets hold slots, of which there must be no shortage.
        flags = ["--speed", "1000", "--slots", "4096"]
        bare = self.start_engine(*flags)
        tables = f"""
            workers = [{{ url = "{bare}", price = 0.4 }}]
            [[endpoints]]
            name = "org/translated"
            ask_for_usage = true
            scaling = {{ min_workers = 1, benchmark = false, drain_timeout = "1s" }}
            [[endpoints.groups]]
            name = "fuzzed"
            provider = "process"
            command = {json.dumps([USHER, "engine", *flags, "--api", "openai", "--listen", "{port}"])}
            relay = true
            slots = 4096
            max_workers = 1
            [[endpoints]]
            name = "drained"
            workers = [{{ url = "{bare}", name = "spare" }}]
        """
        self.serve(tables, top=f'admin_token = "{ADMIN_TOKEN}"\ndrain_timeout = "1s"')
        eventually(lambda: all(self.ask("public", "GET", f"/readyz/{name}").ok for name in ENDPOINTS), 30)
        self.vast_id = self.ask("public", "GET", "/api/v0/endptjobs/").json()["results"][0]["id"]

    def ask(self, side, method, path, **more):
        return self.session.request(method, self.urls[side] + path, headers=bearer(side), timeout=10, **more)

    def fuzz(self, side, case, headers):
        """A dropped connection, a broken body or a long silence raises."""
        response = case.call(base_url=self.urls[side], session=self.fuzzed_session, headers=headers, timeout=10)
        self.successes[side, case.operation.label] += response.status_code < 300
        # The simulated engine's own answer to a route that it lacks.
        if case.path in NOT_SIMULATED and (response.status_code, response.content) == (404, b""):
            return
        # The workers are sound and have room, so only a probe for an unknown endpoint may get a 5xx.
        is_probe = case.path == "/readyz/{endpoint}" and response.status_code == 503
        case.validate_response(response, checks=CHECKS if is_probe else [not_a_server_error, *CHECKS])


def bearer(side):
    return {"Authorization": f"Bearer {ADMIN_TOKEN if side == 'admin' else KEY}"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with FuzzedGateway(tmp_path_factory.mktemp("openapi"), 'name = "llama"') as gateway:
        gateway.start_all()
        yield gateway


def dice(case):
    """A number that depends on the case alone, so that a failure can be replayed."""
    return zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode())


def replace(fields, **values):
    """Made-up names would all be refused at the door. Values of the wrong type are left for the gateway to refuse."""
    for name, value in values.items():
        if isinstance(fields, dict) and type(fields.get(name)) is type(value):
            fields[name] = value


def shorten_outputs(value):
    """The engine would write up to a million tokens. Higher limits stay, since it refuses them."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if name.startswith("max_") and name.endswith("tokens") and isinstance(inner, int | float):
                value[name] = 64 if 64 < inner <= 1_000_000 else inner
            shorten_outputs(inner)


@PUBLIC.parametrize()
@hypothesis.settings(deadline=None, suppress_health_check=list(hypothesis.HealthCheck))
def test_the_public_address(gateway, case):
    roll, headers = dice(case), bearer("public")
    endpoint, body = ENDPOINTS[roll % 2], case.body if isinstance(case.body, dict) else {}
    shorten_outputs(body)
    if roll // 2 % 8:
        replace(body, endpoint=endpoint, model=endpoint, api_key=KEY, id=gateway.vast_id)
        replace(case.path_parameters, endpoint=endpoint, id=gateway.vast_id)
        if "proxy" in case.operation.tags:
            body.setdefault("model", endpoint)
        if "relay" in case.operation.tags:
            ticket = gateway.ask("public", "POST", "/route/", json={"endpoint": endpoint}).json()
            replace(case.path_parameters, worker=ticket["url"].rsplit("/", 1)[1])
            replace(body.get("auth_data"), signature=ticket["signature"])
            headers = {"Authorization": f"Bearer {ticket['signature']}"}
    gateway.fuzz("public", case, headers)


@pytest.fixture(scope="module")
def request_id(gateway):
    """Also leaves usage and history to be read."""
    reply = gateway.ask("public", "POST", "/generate_stream", json={"model": "llama", "inputs": "Hi"})
    eventually(lambda: gateway.ask("admin", "GET", "/api/usage").json(), 30)
    return reply.headers["X-Request-Id"]


@ADMIN.parametrize()
@hypothesis.settings(deadline=None, suppress_health_check=list(hypothesis.HealthCheck))
def test_the_admin_address(gateway, request_id, case):
    roll = dice(case)
    if roll % 8:
        # A revoked key takes no more changes, so each method has keys of its own.
        name = f"{case.method}/{roll % 3}"
        if case.path == "/api/keys/{name}":
            gateway.ask("admin", "POST", "/api/keys", json={"name": name})
        elif roll % 8 > 2:
            replace(case.body, name=f"new-{roll}")
        replace(case.path_parameters, name=name, worker="spare", id=request_id)
        replace(case.query, key="app")
        replace(case.body, endpoints=ENDPOINTS[: roll % 3])
    gateway.fuzz("admin", case, bearer("admin"))


def test_the_fuzzing_got_past_the_door(gateway):
    """Runs after the two above. Without it, they would pass on nothing but refusals."""
    schemas = {"public": PUBLIC, "admin": ADMIN}
    operations = [(side, result.ok()) for side, schema in schemas.items() for result in schema.get_all_operations()]
    expected = {(side, operation.label) for side, operation in operations if operation.path not in NOT_SIMULATED}
    if not expected <= gateway.successes.keys():
        pytest.skip("only some of the operations were selected")
    assert [operation for operation in expected if not gateway.successes[operation]] == []
    endpoints = gateway.ask("admin", "GET", "/api/status").json()["endpoints"]
    completed = {it["name"]: sum(worker["completed"] for worker in it["workers"]) for it in endpoints}
    assert all(completed[name] >= 50 for name in ENDPOINTS), completed


@pytest.mark.parametrize(
    ("side", "method", "path"),
    [("public", "POST", "/w/nobody/generate"), ("public", "PUT", "/route/"), ("admin", "POST", "/api/keys")],
)
def test_a_refusal_that_is_ahead_of_the_body_does_not_cost_the_next_request(gateway, side, method, path):
    """The fuzzer meets this race only now and then, and sends its request again."""
    connection = http.client.HTTPConnection(gateway.urls[side].removeprefix("http://"), timeout=10)
    connection.request(method, path, headers={"Content-Length": "2"})
    refusal = connection.getresponse()
    assert refusal.status in (401, 405) and refusal.read()
    if not refusal.will_close:
        time.sleep(0.1)
        connection.send(b"{}")
    connection.request("GET", "/openapi.json", headers=bearer(side))
    assert connection.getresponse().status == 200
    connection.close()


@pytest.mark.parametrize("schema", [PUBLIC, ADMIN], ids=FILES)
def test_a_path_that_is_not_utf8_is_refused_in_the_usual_shape(gateway, schema):
    """The fuzzer makes only valid text."""
    side, plain = "admin" if schema is ADMIN else "public", []
    for path, methods in schema.raw_schema["paths"].items():
        for method in methods.keys() - {"parameters"} if "{" in path else ():
            reply = gateway.ask(side, method, re.sub(r"{\w+}", "%FF", path))
            if reply.ok or reply.headers.get("Content-Type") != "application/json":
                plain.append(f"{method} {path}")
    assert plain == []


@pytest.mark.parametrize("side", FILES)
def test_the_served_document_is_the_file(gateway, side):
    assert gateway.ask(side, "GET", "/openapi.json").content == FILES[side].read_bytes()


@pytest.mark.parametrize("schema", [PUBLIC, ADMIN], ids=FILES)
def test_the_document_is_valid_and_names_this_version(schema):
    schema.validate()
    assert (
        schema.raw_schema["info"]["version"] == tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    )
