"""The mock of Vast.ai takes what Vast.ai's own SDK sends, and refuses other shapes."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import requests

from harness.wait import eventually
from mock_cloud import ACCOUNT_KEY
from vast import Vast

pytestmark = pytest.mark.parametrize("cloud", [Vast], ids=["vast"], indirect=True)


@pytest.fixture
def sdk(cloud, tmp_path):
    """A function that calls a method of the SDK, which is pointed at the mock."""
    python = os.environ.get("VASTAI_PYTHON")
    if not python:
        pytest.skip("$VASTAI_PYTHON does not lead to Vast.ai's SDK")
    command = [python, "-P", Path(__file__).with_name("vast_sdk.py")]
    with subprocess.Popen(
        [*command, cloud.url, ACCOUNT_KEY],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def call(method, **arguments):
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def test_the_sdk_takes_an_instance_through_its_whole_life(cloud, sdk):
    cloud.add_bystanders(30)
    query = "gpu_name=RTX_4090 num_gpus=1 gpu_ram>=20 cuda_vers>=12.4"
    offers = sdk("search_offers", query=query, order="dph_total", limit=3, storage=50)
    assert [offer["id"] for offer in offers] == [102, 103, 106]

    order = {
        "id": offers[0]["id"],
        "image": "vllm/vllm-openai",
        "disk": 50,
        "label": "mine",
        "env": {"WORD": "hello", "-p 9001:9001": "1"},
        "onstart_cmd": "/bin/sh",
        "args": ["-c", "echo $WORD $CONTAINER_ID; exec sleep 600"],
        "cancel_unavail": True,
    }
    instance = sdk("create_instance", **order)["new_contract"]
    assert "404" in sdk("create_instance", **order)["raised"]

    rows = sdk("show_instances")
    assert len(rows) == 31
    assert len(cloud.calls_to("list_instances")) == 2
    assert rows[-1]["label"] == "mine"
    assert rows[-1]["dph_total"] == offers[0]["dph_total"]
    logs = eventually(lambda: sdk("logs", instance_id=instance, tail="5"))
    assert logs == f"hello {instance}\n"

    sdk("stop_instance", id=instance)
    assert sdk("show_instance", id=instance)["intended_status"] == "stopped"
    sdk("start_instance", id=instance)
    assert sdk("show_instance", id=instance)["actual_status"] == "running"
    assert sdk("destroy_instance", id=instance) == {"success": True}
    assert "404" in sdk("destroy_instance", id=instance)["raised"]
    assert cloud.rented() == []


SEARCH = "POST /api/v0/bundles/"
CREATE = "PUT /api/v0/asks/102/"
MALFORMED = {
    "no last slash": ("POST /api/v0/bundles", {"type": "on-demand"}),
    "the OpenAPI file's type": (SEARCH, {"type": "ondemand"}),
    "no comparison": (SEARCH, {"type": "bid", "num_gpus": 1}),
    "an unknown comparison": (SEARCH, {"type": "bid", "num_gpus": {"ge": 1}}),
    "an unknown filter": (SEARCH, {"type": "bid", "gpus": {"eq": 1}}),
    "variables as text": (CREATE, {"image": "x", "env": "-e A=1"}),
    "an unknown field": (CREATE, {"image": "x", "name": "mine"}),
    "a long label": (CREATE, {"image": "x", "label": "x" * 257}),
    "a long script": (CREATE, {"image": "x", "runtype": "args", "args": ["x" * 4049]}),
    "the old list": ("GET /api/v0/instances/", None),
    "a long page": ("GET /api/v1/instances/?limit=26", None),
}


def test_other_shapes_are_refused(cloud):
    for name, (route, body) in MALFORMED.items():
        method, path = route.split()
        headers = {"authorization": f"Bearer {ACCOUNT_KEY}"}
        reply = requests.request(method, cloud.url + path, json=body, headers=headers)
        assert reply.status_code in (400, 404), name
        assert cloud.violations.pop(), name
    assert cloud.machines == []
