"""A rented machine gets only what it needs, boots safely and can end its own bill."""

import json
import shutil
import sys

import pytest

from calls import Reply, serving
from harness.certificate import Certificate
from harness.gateway import API_KEY, JOIN_TOKEN
from harness.ports import free_address
from harness.programs import USHER
from harness.wait import eventually
from injected import Fault
from machines import IMAGE_PATH
from mock_cloud import ACCOUNT_KEY
from renting import ENGINE, complete, group_table, write_config

BASIC_PROGRAMS = "sh sha256sum mktemp date grep sleep tail chmod mv rm".split()
# A shell that took any of this for code would make the file `ran`, or fail.
AWKWARD_TEXTS = [
    "$(touch ran) `touch ran` ; touch ran",
    "'; touch ran; '",
    '"; touch ran; "',
    "line\ntouch ran\n",
    "$HOME ${PATH} * ~ \\ %s # & | > ran",
    " café 日本語 ",
    "--help",
    "",
]
# This writes its arguments and variables to a file, and then becomes the engine.
RECORDER = f"""
import json, os, sys
record = {{"arguments": sys.argv[{len(ENGINE) + 1}:], "env": dict(os.environ)}}
with open(os.path.expanduser("~/record.json"), "w") as file:
    json.dump(record, file)
os.execv(sys.argv[1], sys.argv[1:{len(ENGINE) + 1}])
"""


def test_no_secret_of_the_account_is_stored_logged_or_sent(cloud, testbed):
    # Errors and lists are the likeliest things to be logged whole.
    for fault in (Fault.LOST_REPLY, Fault.FAILED_PAGE, Fault.RATE_LIMIT):
        cloud.faults.order(fault)
    group = group_table(cloud, api_key="${CLOUD_KEY}")
    write_config(testbed, group, min_workers=1)
    gateway = testbed.new_gateway("--log", "debug")
    gateway.env = {"CLOUD_KEY": ACCOUNT_KEY}
    gateway.start().wait_for_workers(1)
    complete(gateway)
    [machine] = cloud.machines

    for secret in (ACCOUNT_KEY, JOIN_TOKEN, API_KEY):
        assert not any(secret in f"{call.target} {call.body}" for call in cloud.calls)
    assert machine.order.env["USHER_JOIN_TOKEN"] not in str(machine.order.command)

    places = {"status": json.dumps(gateway.status()) + str(gateway.metrics())}
    gateway.process.kill_group()
    for path in [gateway.log, *testbed.folder.glob("usher.db*")]:
        if path.is_file():
            places[path.name] = path.read_text(errors="replace")
    assert "usher.db" in places
    token = machine.order.env["USHER_JOIN_TOKEN"]
    for place, text in places.items():
        for secret in (ACCOUNT_KEY, machine.key, token, "jupyter-secret"):
            assert secret not in text, place


def test_commands_and_variables_arrive_as_text(cloud, rent):
    # usher itself expands `${NAME}` in a config, unless it is written `$${NAME}`.
    written = [text.replace("${", "$${") for text in AWKWARD_TEXTS]
    names = [f"TEXT_{number}" for number in range(len(written))]
    command = [sys.executable, "-c", RECORDER, *ENGINE, *written]
    rent(command=command, env=dict(zip(names, written, strict=True))).wait_for_workers(
        1
    )

    [machine] = cloud.machines
    record = json.loads((machine.disk / "home/record.json").read_text())
    assert record["arguments"] == AWKWARD_TEXTS
    assert [record["env"][name] for name in names] == AWKWARD_TEXTS
    assert list(machine.disk.rglob("ran")) == []


def start_https_gateway(cloud, testbed, env):
    """Starts a gateway whose certificate is from a private authority, authority.pem."""
    Certificate(testbed.folder)
    address = free_address()
    top = f"""
        public_url = "https://{address}"
        tls = {{ cert = "cert.pem", key = "key.pem" }}
    """
    write_config(testbed, group_table(cloud, env=env), top, min_workers=1)
    return testbed.start_gateway(address=address)


def path_with_only(downloader, folder):
    """Returns the PATH of an image that has this one program to download with."""
    folder.mkdir()
    for name in [downloader, *BASIC_PROGRAMS]:
        program = shutil.which(name, path=IMAGE_PATH)
        if not program:
            pytest.skip(f"{name} is not installed")
        (folder / name).symlink_to(program)
    return str(folder)


@pytest.mark.parametrize("downloader", ["curl", "python3", "wget"])
def test_an_image_that_trusts_the_authority_boots_over_https(
    cloud, testbed, tmp_path, downloader
):
    # wget does not read SSL_CERT_FILE.
    (tmp_path / "wgetrc").write_text(f"ca_certificate={tmp_path}/authority.pem\n")
    env = {
        "SSL_CERT_FILE": str(tmp_path / "authority.pem"),
        "SYSTEM_WGETRC": str(tmp_path / "wgetrc"),
        "PATH": path_with_only(downloader, tmp_path / "bin"),
    }
    gateway = start_https_gateway(cloud, testbed, env)
    gateway.wait_for_workers(1)
    assert gateway.url not in str(cloud.machines[0].order)

    _, _, *flags = gateway.proxy_flags()
    url = f"https://{gateway.address}"
    testbed.run_load(
        "--url", url, *flags, "--ca-cert", "authority.pem", "--requests", 2
    )


def test_an_image_that_does_not_trust_the_authority_runs_nothing(cloud, testbed):
    gateway = start_https_gateway(cloud, testbed, env=None)
    [machine] = eventually(cloud.rented)
    eventually(lambda: "certificate" in "\n".join(machine.log_lines()))
    assert gateway.workers() == []


def test_an_upgrade_between_create_and_boot_keeps_the_machine(cloud, testbed):
    binary = testbed.folder / "usher"
    shutil.copy(USHER, binary)
    cloud.hold_boots()
    write_config(testbed, group_table(cloud), min_workers=1, stop_on_exit=False)
    gateway = testbed.start_gateway(binary=str(binary))
    [machine] = eventually(cloud.rented)
    assert gateway.stop() == 0

    # A byte at the end gives the binary another SHA-256, and does it no harm.
    upgrade = shutil.copy(USHER, testbed.folder / "upgrade")
    with upgrade.open("ab") as file:
        file.write(b"\0")
    upgrade.replace(binary)
    gateway.start().wait_until_up()
    cloud.release_boots()
    gateway.wait_for_workers(1)
    assert complete(gateway) == 5
    assert cloud.machines == [machine]
    assert not gateway.scaling()["launches"][0]["outdated"]


def test_a_corrupted_download_is_not_run(cloud, rent, tmp_path):
    downloads = []

    def serve_another_program(call):
        downloads.append(call)
        program = f"#!/bin/sh\ntouch {tmp_path}/ran\n".encode()
        return Reply(200, program, "application/octet-stream")

    with serving(serve_another_program) as url:
        rent(gateway_url=url)
        machine = eventually(cloud.rented)[0]
        # The script either gives up or tries again, and by then it has decided.
        eventually(lambda: len(downloads) > 1 or machine.has_exited())
    assert downloads[0].path.startswith("/workers/binary")
    assert not (tmp_path / "ran").exists()
    assert "SHA-256" in "\n".join(machine.log_lines())


def test_a_worker_without_a_gateway_destroys_its_own_machine(cloud, rent):
    gateway = rent(orphan_timeout="10s")
    gateway.wait_for_workers(1)
    cloud.faults.order(Fault.FAILED_DELETE)
    gateway.process.kill_group()
    assert eventually(lambda: cloud.machines[0].deleted_by) == "itself"


def test_a_machine_that_never_reaches_a_gateway_destroys_itself(cloud, rent):
    cloud.hold_boots()
    gateway = rent(orphan_timeout="3s")
    [machine] = eventually(cloud.rented)
    gateway.process.kill_group()
    cloud.release_boots()
    assert eventually(lambda: machine.deleted_by) == "itself"


def test_a_binary_that_the_image_cannot_run_rents_nothing(cloud, rent):
    gateway = rent(glibc="2.5")
    assert "2.5" in eventually(lambda: gateway.scaling()["groups"][0]["last_failure"])
    assert cloud.machines == []
