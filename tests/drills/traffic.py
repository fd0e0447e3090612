"""The drills' clients. They use the proxy, new tickets, and tickets already spent.

Every request has a nonce, a unique word that the engine repeats in each token. Servers
are called through their forwarders, which are TCP proxies that a fault can cut. A
launched sidecar, one that a gateway has started itself, has no forwarder.
"""

import contextlib
import enum
import itertools
import json
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from echo_engine import TOKEN_SECONDS
from harness.gateway import secret_of
from pool import KEYS, ROLLOUT_KEYS, SLOTS, WORKER_COUNTS, Pool
from replies import (
    VIOLATIONS,
    Api,
    Connections,
    Reply,
    Request,
    Verdict,
    count_received_tokens,
    judge,
)

REQUESTS_PER_SECOND = 40
MAX_OPEN_REQUESTS = 64
MAX_SPENT_TICKETS = 2000
# The share of all requests that replay a spent ticket.
REPLAY_SHARE = 0.35
# The share of the other requests that use the proxy. The rest ask for a ticket.
PROXY_SHARE = 0.45
# How often a new ticket is used: one in 20 never, and four in 20 twice at once.
TICKET_USES = [0] + [1] * 15 + [2] * 4
# The share of replays that go to the ticket's own worker, and not to another.
OWN_WORKER_SHARE = 0.8
# A relayed ticket's URL is GATEWAY/w/WORKER, and the gateway passes the request on.
RELAY_PATH_PREFIX = "/w/"


class TicketForm(enum.Enum):
    """The ways in which a client can present a ticket to a worker."""

    BEARER_TOKEN = enum.auto()
    # The body is {"auth_data": TICKET, "payload": REQUEST}.
    ENVELOPE = enum.auto()
    # The ticket's fields and the request's are in one object.
    FLAT = enum.auto()

    @staticmethod
    def choose(rng: random.Random) -> "TicketForm":
        return rng.choice(list(TicketForm))


@dataclass
class Use:
    """One sending of a request, and what came of it."""

    request: Request
    # The names of the API key, and of the gateway that has to bill the request.
    key: str
    gateway: str
    is_replay: bool = False
    status: int = 0
    verdict: Verdict = Verdict.REFUSED
    received_tokens: int = 0
    # Whether usher has told the client that the request failed.
    has_error_from_usher: bool = False
    # The monotonic time at which the client was done.
    ended_at: float = 0


@dataclass
class Ticket:
    # What each use of the ticket starts from.
    use: Use
    # The gateway's answer to /route/.
    fields: Any
    # The URL of each use that got a 200. More than one use is a violation.
    admitted_at: list[str] = field(default_factory=list)


@dataclass
class Excuses:
    """The reasons for which a proxied request may fail in the present round.

    Every endpoint always has a healthy worker left, and every request of the drills can
    be repeated or resumed. So a fault in a worker is no such reason, and a worker's
    name in these sets has no effect.
    """

    # The gateways that are killed, frozen or cut off, and lose requests with that.
    lost_gateways: set[str] = field(default_factory=set)
    # The gateways that are stopping. They may refuse requests, but not break any off.
    stopping_gateways: set[str] = field(default_factory=set)
    # The endpoints with an engine that calls every request the client's mistake.
    refusing_endpoints: set[str] = field(default_factory=set)

    def cover(self, gateway: str, request: Request, reply: Reply) -> bool:
        return (
            gateway in self.lost_gateways
            or (gateway in self.stopping_gateways and reply.status in (0, 503))
            or (request.endpoint in self.refusing_endpoints and reply.status == 400)
        )


class Traffic:
    def __init__(self, pool: Pool, seed: str) -> None:
        self.pool = pool
        self.seed = seed
        self.numbers = itertools.count()
        self.threads = ThreadPoolExecutor(MAX_OPEN_REQUESTS)
        self.connections = Connections()
        self.spent_tickets: deque[Ticket] = deque(maxlen=MAX_SPENT_TICKETS)
        # The addresses of the launched sidecars. `Checks.require_recovery` renews them
        # after each fault, since a replacement has another port.
        self.launched_sidecars: list[str] = []
        # The nonces of the requests that were sent with a ticket. `Checks` fails any of
        # them that engines have begun twice.
        self.ticketed_nonces: set[str] = set()
        # A sentence for each violation that a client saw, for `Checks` to report.
        self.violations: list[str] = []
        # A fault adds its excuses before it strikes, and each round starts with none.
        self.excuses = Excuses()
        # Whether requests with a fresh ticket have to succeed too, in this round.
        self.spares_tickets = False
        # The number of replies, by the kind of request and the verdict.
        self.counts: Counter[tuple[str, Verdict]] = Counter()
        self.counts_lock = threading.Lock()
        # The requests that `Books` has yet to take.
        self.uses: list[Use] = []
        self.keys = itertools.cycle(KEYS)
        # Whether requests use ROLLOUT_KEYS, in this round.
        self.uses_rollout_keys = False

    @contextlib.contextmanager
    def flowing(self) -> Iterator[None]:
        """Sends requests at random times during the block, and then waits for them.

        Requests keep coming while others are stuck, up to MAX_OPEN_REQUESTS.
        """
        self.excuses = Excuses()
        self.spares_tickets = False
        self.uses_rollout_keys = False
        stop = threading.Event()
        rng = random.Random(f"{self.seed} pace {next(self.numbers)}")
        requests: list[Future[Verdict]] = []

        def send_until_stopped() -> None:
            while not stop.wait(rng.expovariate(REQUESTS_PER_SECOND)):
                if sum(not request.done() for request in requests) < MAX_OPEN_REQUESTS:
                    requests.append(self.threads.submit(self.send_random_request))

        sender = threading.Thread(target=send_until_stopped, daemon=True)
        sender.start()
        try:
            yield
        finally:
            stop.set()
            sender.join()
        for request in requests:
            request.result()

    def new_nonce(self) -> str:
        return f"n{next(self.numbers)}"

    def new_use(self, request: Request, gateway: str) -> Use:
        key = next(self.keys)
        if self.uses_rollout_keys:
            key = ROLLOUT_KEYS[
                "leaves" if request.abandon or request.patience else "stays"
            ]
        return Use(request, key, gateway)

    def take_uses(self) -> list[Use]:
        uses, self.uses = self.uses, []
        return uses

    def rng_for(self, nonce: str) -> random.Random:
        """Returns a request's own generator, which no other thread disturbs."""
        return random.Random(f"{self.seed} {nonce}")

    def send_random_request(self) -> Verdict:
        nonce = self.new_nonce()
        rng = self.rng_for(nonce)
        if rng.random() < REPLAY_SHARE and self.spent_tickets:
            # The sixth power favours recent tickets, which have not expired yet.
            age = int(len(self.spent_tickets) * rng.random() ** 6)
            return self.replay(self.spent_tickets[-1 - age], rng)
        request = Request(
            nonce,
            endpoint=rng.choices(list(WORKER_COUNTS), list(WORKER_COUNTS.values()))[0],
            tokens=rng.choice([1, 3, 6, 10, 15, 30]),
            stream=rng.random() < 0.7,
            api=rng.choice(list(Api)),
            unframed=rng.random() < 0.3,
            padding=rng.choice([0] * 9 + [25_000]),
            abandon=rng.random() < 0.05,
        )
        if request.abandon and not request.stream:
            # The first piece would be all of the answer, so this client leaves halfway.
            request = replace(request, tokens=30, patience=15 * TOKEN_SECONDS)
        gateway = rng.choice(list(self.pool.gateways))
        if rng.random() < PROXY_SHARE:
            return self.send_by_proxy(request, gateway)
        return self.send_by_ticket(request, gateway, rng, uses=rng.choice(TICKET_USES))

    def send_by_proxy(self, request: Request, gateway: str) -> Verdict:
        # A TGI body has no `model`, so the path has to name the endpoint.
        prefix = f"/models/{request.endpoint}" if request.api == Api.TGI else ""
        url = self.pool.forwarders[gateway].url + prefix + request.path()
        use = self.new_use(request, gateway)
        reply = self.connections.post(url, request.body(), secret_of(use.key), request)
        verdict = self.record("proxy", use, url, reply)
        if not self.excuses.cover(gateway, request, reply):
            self.require_success(verdict, f"through {gateway}: {request}, {reply}")
        return verdict

    def require_success(self, verdict: Verdict, details: str) -> None:
        if verdict in (Verdict.REFUSED, Verdict.BROKEN):
            # The time is in UTC, as in usher's logs.
            now = time.strftime("%T", time.gmtime())
            self.violations.append(
                f"at {now}, beside a healthy worker, a request was {verdict.value}"
                f" {details}"
            )

    def send_by_ticket(
        self, request: Request, gateway: str, rng: random.Random, uses: int = 1
    ) -> Verdict:
        """Gets a ticket and spends it `uses` times. Two uses race each other."""
        route_url = f"{self.pool.forwarders[gateway].url}/route/"
        use = self.new_use(request, gateway)
        body = {
            "endpoint": request.endpoint,
            "api_key": secret_of(use.key),
            "cost": request.tokens,
        }
        reply = self.connections.post(route_url, body)
        if reply.status != 200 or reply.error:
            # The status is left at 0 on purpose. A 200 from /route/ whose body broke
            # off then counts as a refusal, and is not judged as an engine's answer.
            # /route/ waits only 2.5 s for a slot, which a slow machine may not free.
            if self.spares_tickets and b"is busy" not in reply.body:
                self.require_success(Verdict.REFUSED, f"at {route_url}: {reply}")
            return self.count("ticket", request, route_url, Reply(error=reply.error))
        if uses == 0:
            return Verdict.ABANDONED

        ticket = Ticket(use, json.loads(reply.body))
        self.ticketed_nonces.add(request.nonce)
        url = ticket.fields["url"]
        kind = "relayed ticket" if RELAY_PATH_PREFIX in url else "direct ticket"
        # The extra use is counted as a "replay" even if it wins the race. So the
        # summary can show whole replays, which are no violation.
        with ThreadPoolExecutor(1) as thread:
            races = [
                thread.submit(self.spend, "replay", ticket, url, TicketForm.choose(rng))
                for _ in range(uses - 1)
            ]
            verdict = self.spend(kind, ticket, url, TicketForm.choose(rng))
        for race in races:
            race.result()
        if self.spares_tickets and uses == 1:
            self.require_success(verdict, f"with a ticket for {url}: {request}")
        self.spent_tickets.append(ticket)
        return verdict

    def replay(self, ticket: Ticket, rng: random.Random) -> Verdict:
        """Spends a ticket again, at its own URL or at another sidecar or gateway."""
        forwarders = self.pool.forwarders
        gateways = [forwarders[name].address for name in self.pool.gateways]
        sidecars = [
            forwarders[name].address for name in forwarders if "sidecar" in name
        ]
        sidecars += self.launched_sidecars
        own = urlsplit(ticket.fields["url"])
        # The port of a worker that has gone may belong to an unrelated program by now.
        is_still_ours = own.netloc in gateways + sidecars
        if is_still_ours and rng.random() < OWN_WORKER_SHARE:
            target = own.netloc + own.path
        elif own.path.startswith(RELAY_PATH_PREFIX):
            target = rng.choice(sidecars + [gateway + own.path for gateway in gateways])
        else:
            target = rng.choice(sidecars)
        return self.spend("replay", ticket, f"http://{target}", TicketForm.choose(rng))

    def spend(self, kind: str, ticket: Ticket, url: str, form: TicketForm) -> Verdict:
        request = ticket.use.request
        body = request.body()
        bearer = ""
        if form == TicketForm.BEARER_TOKEN:
            bearer = ticket.fields["signature"]
        elif form == TicketForm.ENVELOPE:
            body = {"auth_data": ticket.fields, "payload": body}
        else:
            body = ticket.fields | body
        url = url.rstrip("/") + request.path()
        reply = self.connections.post(url, body, bearer, request)
        if reply.status == 200:
            ticket.admitted_at.append(url)
            if len(ticket.admitted_at) > 1:
                self.violations.append(
                    f"the ticket for {request.nonce} was admitted twice:"
                    f" {ticket.admitted_at}"
                )
        use = replace(ticket.use, is_replay=kind == "replay")
        return self.record(kind, use, url, reply)

    def record(self, kind: str, use: Use, url: str, reply: Reply) -> Verdict:
        """Does the same as `count`, and keeps the result for the check of the books."""
        use.ended_at = time.monotonic()
        use.status = reply.status
        use.verdict = self.count(kind, use.request, url, reply)
        use.has_error_from_usher = reply.status >= 400 or b'"error":' in reply.body
        if use.verdict not in VIOLATIONS:
            use.received_tokens = count_received_tokens(use.request, reply)
            self.uses.append(use)
        return use.verdict

    def count(self, kind: str, request: Request, url: str, reply: Reply) -> Verdict:
        """Judges and counts a reply, and returns the verdict."""
        verdict = judge(request, reply)
        with self.counts_lock:
            self.counts[kind, verdict] += 1
        if verdict in VIOLATIONS:
            self.violations.append(
                f"an answer from {url} was {verdict.value}: {request}, {reply}"
            )
        return verdict

    def replay_each(self, tickets: list[Ticket]) -> None:
        replays = [
            self.threads.submit(self.replay, ticket, self.rng_for(self.new_nonce()))
            for ticket in tickets
        ]
        for replay in replays:
            replay.result()

    def fill_every_slot(self) -> dict[str, Verdict]:
        """Sends enough requests at once to need every worker.

        They use the ticket flow and the proxy of each gateway in turn. The verdicts are
        returned by nonce.
        """
        gateways = list(self.pool.gateways)
        sent = {}
        for endpoint, worker_count in WORKER_COUNTS.items():
            for index in range(worker_count * SLOTS):
                nonce = self.new_nonce()
                rng = self.rng_for(nonce)
                gateway = gateways[index // 2 % len(gateways)]
                request = Request(nonce, endpoint, tokens=6, stream=rng.random() < 0.5)
                if index % 2:
                    job = self.threads.submit(self.send_by_proxy, request, gateway)
                else:
                    job = self.threads.submit(
                        self.send_by_ticket, request, gateway, rng
                    )
                sent[nonce] = job
        return {nonce: job.result() for nonce, job in sent.items()}
