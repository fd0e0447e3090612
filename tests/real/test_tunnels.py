"""A worker's tunnel passes TLS, nginx, an outbound HTTP proxy and a load balancer.

tests/engines/test_nat.py has the tunnel behind NAT, and on a link that fails.
"""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness.certificate import Certificate
from harness.gateway import API_KEY, ENDPOINT, QUICK_START_FLAGS
from harness.nginx import start_nginx
from harness.ports import free_address, port_of
from harness.procfs import listening_ports, peer_ports
from harness.programs import REPOSITORY
from harness.tinyproxy import PASSWORD, Tinyproxy
from harness.wait import eventually
from installed import needed_program

TOKENS = 8
# This is more than nginx takes by default, and than a stream's window in the tunnel.
LARGE_BODY_BYTES = 5 * 2**20
EVERY_PROXY_VARIABLE = {"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"}


def nginx_config_in(page):
    text = (REPOSITORY / "docs" / page).read_text()
    [config] = re.findall(r"```nginx\n(.*?)```", text, re.DOTALL)
    return config


class Site:
    """One engine, the servers that a test puts before it, and a client of those."""

    def __init__(self, testbed):
        needed_program("openssl")
        self.testbed = testbed
        self.certificate = Certificate(testbed.folder)
        self.engine = testbed.start_engine()

    def start_gateway(self, scheme):
        """Starts a gateway that speaks `scheme` itself, and returns it and its URL."""
        address = free_address()
        url = f"{scheme}://{address}"
        flags = [*QUICK_START_FLAGS, "--advertise", url]
        if scheme == "https":
            flags += ["--tls-cert", self.certificate.cert]
            flags += ["--tls-key", self.certificate.key]
        return self.testbed.start_gateway(*flags, address=address), url

    def start_two_gateways(self, state, advertised=None):
        """Starts two gateways on one store, which may advertise other addresses."""
        addresses = [free_address(), free_address()]
        gateways = [
            self.testbed.start_gateway(
                *QUICK_START_FLAGS,
                *["--state", state, "--advertise", f"http://{public}"],
                address=address,
            )
            for address, public in zip(addresses, advertised or addresses, strict=True)
        ]
        eventually(lambda: all(gateway.peers() for gateway in gateways))
        return gateways

    def start_nginx(self, address, gateways):
        """Starts nginx on the manual's config, with this test's addresses and files."""
        needed_program("nginx")
        # One page has a whole `server` block, and the other a `location` to add to it.
        server, location = map(nginx_config_in, ["recipes.md", "tunnels.md"])
        config = server.replace("location /", f"{location} location /", 1)
        for directive, value in [
            ("listen", f"{address} ssl"),
            ("ssl_certificate", self.certificate.cert),
            ("ssl_certificate_key", self.certificate.key),
            ("proxy_pass", "http://gateways"),
        ]:
            pattern = rf"\b{directive}\s[^;]*;"
            config, count = re.subn(pattern, f"{directive} {value};", config)
            assert count, f"the manual's config has no {directive}"
        # Without `max_fails=0`, nginx would shun a restarted gateway for 10 s.
        servers = " ".join(f"server {each.address} max_fails=0;" for each in gateways)
        start_nginx(self.testbed, address, f"upstream gateways {{{servers}}} {config}")

    def start_sidecar(self, gateway_url, **proxy_variables):
        """Starts a sidecar with a tunnel, and with no other proxy than that given."""
        flags = ["--tunnel", "--ca-cert", self.certificate.authority]
        sidecar = self.testbed.new_sidecar(gateway_url, self.engine.url, *flags)
        unset = [f"--unset={name}" for name in EVERY_PROXY_VARIABLE]
        unset += [flag.lower() for flag in unset]
        settings = [f"{name}={value}" for name, value in proxy_variables.items()]
        sidecar.command = ["env", *unset, *settings, *sidecar.command]
        return sidecar.start()

    def post(self, url, key, body):
        reply = requests.post(
            url,
            json=body,
            headers={"authorization": f"Bearer {key}"},
            verify=self.certificate.authority,
            timeout=60,
        )
        assert reply.ok, reply.text
        return reply

    def assert_completes(self, url, key=API_KEY, **fields):
        body = {"model": ENDPOINT, "prompt": "Hi", "max_tokens": TOKENS, **fields}
        reply = self.post(f"{url}/v1/completions", key, body)
        if fields.get("stream"):
            assert reply.text.endswith("data: [DONE]\n\n")
            assert '"finish_reason":"length"' in reply.text
        else:
            assert reply.json()["usage"]["completion_tokens"] == TOKENS

    def assert_proxy_serves(self, url):
        """Sends plain, streamed and large requests, several of each at once."""
        kinds = [{}, {"stream": True}, {"padding": "x" * LARGE_BODY_BYTES}]
        with ThreadPoolExecutor(9) as threads:
            list(threads.map(lambda k: self.assert_completes(url, **k), kinds * 3))

    def assert_serves(self, url):
        """Checks the proxy, and then a ticket, which has to lead to the same URL."""
        self.assert_proxy_serves(url)
        body = {"endpoint": ENDPOINT, "api_key": API_KEY}
        ticket = self.post(f"{url}/route/", API_KEY, body).json()
        assert ticket["url"].startswith(url)
        self.assert_completes(ticket["url"], ticket["signature"], stream=True)


@pytest.fixture
def site(testbed):
    return Site(testbed)


@pytest.fixture
def proxy(testbed):
    needed_program("tinyproxy")
    return Tinyproxy(testbed)


def outward_ports(site, sidecar):
    """Returns the ports that a sidecar is connected to, apart from its engine's."""
    return peer_ports(sidecar.process.pid) - {site.engine.port}


def test_a_tunnel_works_over_tls_and_listens_on_no_port(site):
    gateway, url = site.start_gateway("https")
    sidecar = site.start_sidecar(url)
    gateway.wait_for_workers(1)

    site.assert_serves(url)
    assert listening_ports(sidecar.process.pid) == set()


def test_a_tunnel_passes_nginx_with_the_manuals_config(site):
    address = free_address()
    url = f"https://{address}"
    gateway = site.testbed.start_gateway(*QUICK_START_FLAGS, "--advertise", url)
    site.start_nginx(address, [gateway])
    sidecar = site.start_sidecar(url)
    gateway.wait_for_workers(1)

    site.assert_serves(url)
    assert outward_ports(site, sidecar) == {port_of(address)}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_tunnel_passes_an_outbound_proxy_with_a_password(site, proxy, scheme):
    gateway, url = site.start_gateway(scheme)
    sidecar = site.start_sidecar(url, **{f"{scheme.upper()}_PROXY": proxy.url_with()})
    gateway.wait_for_workers(1)

    site.assert_serves(url)
    assert outward_ports(site, sidecar) == {proxy.port}
    assert site.engine.address not in proxy.log.read_text()
    assert PASSWORD not in sidecar.log.read_text()


def test_no_proxy_exempts_the_gateway(site, proxy):
    gateway, url = site.start_gateway("https")
    site.start_sidecar(url, HTTPS_PROXY=proxy.url_with(), NO_PROXY="127.0.0.1")
    gateway.wait_for_workers(1)

    site.assert_serves(url)
    assert gateway.address not in proxy.log.read_text()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_wrong_password_is_blamed_on_the_proxy_and_not_logged(site, proxy, scheme):
    gateway, url = site.start_gateway(scheme)
    wrong = "not-the-password"
    variables = {f"{scheme.upper()}_PROXY": proxy.url_with(wrong)}
    sidecar = site.start_sidecar(url, **variables)

    eventually(lambda: "proxy" in sidecar.log.read_text().lower(), timeout=30)
    assert wrong not in sidecar.log.read_text()
    assert gateway.workers() == []


def test_a_sidecar_opens_a_tunnel_to_each_gateway(site, postgres):
    first, second = site.start_two_gateways(postgres.new_database())
    site.start_sidecar(first.url)
    for gateway in [first, second]:
        gateway.wait_for_workers(1)
        site.assert_serves(gateway.url)

    first.process.kill_group()
    site.assert_serves(second.url)

    first.start().wait_until_up()
    first.wait_for_workers(1)
    site.assert_serves(first.url)


def test_both_gateways_get_a_tunnel_through_their_balancer(site, postgres):
    # Of the two advertised addresses, one refuses connections and one never answers.
    refusing, silent = free_address(), free_address()
    site.testbed.enter_context(socket.create_server(("127.0.0.1", port_of(silent))))
    gateways = site.start_two_gateways(postgres.new_database(), [refusing, silent])
    balancer = free_address()
    site.start_nginx(balancer, gateways)
    sidecar = site.start_sidecar(f"https://{balancer}")

    for gateway in gateways:
        gateway.wait_for_workers(1)
        site.assert_proxy_serves(gateway.url)
    site.assert_proxy_serves(f"https://{balancer}")
    eventually(lambda: outward_ports(site, sidecar) == {port_of(balancer)})

    restarted = gateways[0]
    restarted.process.kill_group()
    restarted.start().wait_until_up()
    for gateway in gateways:
        gateway.wait_for_workers(1)
        site.assert_proxy_serves(gateway.url)
