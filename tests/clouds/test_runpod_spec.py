"""The mock of RunPod keeps to RunPod's OpenAPI file, and holds its callers to it."""

import json

import pytest
import requests

import runpod
from harness.wait import eventually
from mock_cloud import ACCOUNT_KEY
from runpod_spec import MISSING_SPEC, SPEC_FILE

pytestmark = [
    pytest.mark.parametrize("cloud", [runpod.RunPod], ids=["runpod"], indirect=True),
    pytest.mark.skipif(
        not SPEC_FILE.exists(), reason=f"{MISSING_SPEC}, so no call is validated"
    ),
]
POD = {"name": "mine", "image": "x", "gpu": {"id": "NVIDIA GeForce RTX 4090"}}


def send(cloud, route, body=None, **options):
    method, path = route.split()
    headers = {"authorization": f"Bearer {ACCOUNT_KEY}"}
    url = cloud.api_url + path
    return requests.request(method, url, json=body, headers=headers, **options)


def test_each_reply_in_a_pods_life_is_valid(cloud):
    catalog = "GET /catalog/gpus?include=AVAILABILITY&product=POD&count=2&cloud=SECURE"
    gpus = send(cloud, catalog).json()["gpus"]
    [gpu] = [gpu for gpu in gpus if gpu["availability"] != "NONE"]

    args = {"entrypoint": ["sh", "-c"], "cmd": ["echo hello; exec sleep 600"]}
    body = POD | {"gpu": {"id": gpu["id"], "count": 2}, "args": json.dumps(args)}
    pod = send(cloud, "POST /pods", body).json()
    assert pod["cost"] == 2 * gpu["price"]["secure"]
    assert send(cloud, "POST /pods", body).status_code == 400
    assert len(send(cloud, "GET /pods").json()["pods"]) == 1

    path = f"/pods/{pod['id']}"
    eventually(cloud.machines[0].log_lines)
    with send(cloud, f"GET {path}/logs?tail=5", stream=True) as logs:
        lines = logs.iter_lines(chunk_size=1)
        assert b'"hello"' in next(line for line in lines if line.startswith(b"data:"))
    for action, status in [("stop", 200), ("stop", 409), ("start", 200)]:
        reply = send(cloud, f"POST {path}/action", {"action": action})
        assert reply.status_code == status
    assert send(cloud, f"GET {path}").json()["status"] == "RUNNING"
    assert send(cloud, f"DELETE {path}").status_code == 204
    assert send(cloud, f"DELETE {path}").status_code == 404


def test_a_call_that_breaks_the_file_is_refused(cloud):
    for route, body in [
        ("POST /pods", POD | {"imageName": "x"}),
        ("POST /pods", POD | {"env": {"PORT": 80}}),
        ("POST /pods", POD | {"gpu": {"id": "NVIDIA L40S", "minCudaVersion": "13"}}),
        ("GET /pods?name=mine", None),
        ("GET /catalog/gpus?cloud=secure", None),
    ]:
        assert send(cloud, route, body).status_code == 422, (route, body)
        assert cloud.violations.pop()
    assert cloud.machines == []


def test_a_reply_that_breaks_the_file_is_noticed(cloud, monkeypatch):
    monkeypatch.setitem(runpod.STATUSES, "running", "UP")
    send(cloud, "POST /pods", POD)
    send(cloud, "GET /pods")
    assert "'UP' is not one of" in cloud.violations.pop()
