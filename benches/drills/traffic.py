"""Clients: through the proxy, with tickets, and with tickets that they have spent already."""

import contextlib
import itertools
import json
import random
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from replies import VIOLATIONS, Connections, Reply, Request, Verdict, judge
from rig import KEY, SLOTS, WORKERS, Rig

RATE = 40
MOST_OPEN = 64


@dataclass
class Ticket:
    request: Request
    fields: Any
    admissions: list[str] = field(default_factory=list)


class Traffic:
    def __init__(self, rig: Rig, seed: int) -> None:
        self.rig, self.seed, self.numbers = rig, seed, itertools.count()
        self.threads, self.connections = ThreadPoolExecutor(MOST_OPEN), Connections()
        self.spent: deque[Ticket] = deque(maxlen=2000)
        self.launched_sidecars: list[str] = []
        self.ticketed: set[str] = set()
        self.violations: list[str] = []
        self.tally: Counter[tuple[str, Verdict]] = Counter()
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def flowing(self) -> Iterator[None]:
        """Requests come at random, however many are stuck. It ends once they all have."""
        stop, pace = threading.Event(), random.Random(f"{self.seed} pace {next(self.numbers)}")
        jobs: list[Future[object]] = []

        def arrive() -> None:
            while not stop.wait(pace.expovariate(RATE)):
                if sum(not job.done() for job in jobs) < MOST_OPEN:
                    jobs.append(self.threads.submit(self.act))

        arrivals = threading.Thread(target=arrive, daemon=True)
        arrivals.start()
        try:
            yield
        finally:
            stop.set()
            arrivals.join()
        for job in jobs:
            job.result()

    def draw(self) -> tuple[str, random.Random]:
        nonce = f"n{next(self.numbers)}"
        return nonce, random.Random(f"{self.seed} {nonce}")

    def act(self) -> object:
        nonce, dice = self.draw()
        if dice.random() < 0.35 and self.spent:
            return self.replay(self.spent[-1 - int(len(self.spent) * dice.random() ** 6)], dice)
        request = Request(
            nonce,
            endpoint=dice.choices(list(WORKERS), list(WORKERS.values()))[0],
            tokens=dice.choice([1, 3, 6, 10, 15, 30]),
            stream=dice.random() < 0.7,
            tgi=dice.random() < 0.35,
            unframed=dice.random() < 0.3,
            padding=dice.choice([0] * 9 + [100_000]),
            abandon=dice.random() < 0.05,
        )
        gateway = dice.choice(list(self.rig.admins))
        if dice.random() < 0.45:
            return self.by_proxy(request, gateway)
        return self.by_ticket(request, gateway, dice, uses=dice.choice([0] + [1] * 15 + [2] * 4))

    def by_proxy(self, request: Request, gateway: str) -> Verdict:
        url = f"http://{self.rig.wires[gateway].address}{f'/models/{request.endpoint}' * request.tgi}{request.path()}"
        return self.note("proxy", request, url, self.connections.post(url, request.body(), KEY, request.abandon))

    def by_ticket(self, request: Request, gateway: str, dice: random.Random, uses: int = 1) -> Verdict:
        """With two `uses`, they race."""
        url = f"http://{self.rig.wires[gateway].address}/route/"
        reply = self.connections.post(url, {"endpoint": request.endpoint, "api_key": KEY, "cost": request.tokens})
        if reply.status != 200 or reply.trouble:
            return self.note("ticket", request, url, Reply(trouble=reply.trouble))
        if not uses:
            return Verdict.ABANDONED
        ticket = Ticket(request, json.loads(reply.body))
        self.ticketed.add(request.nonce)
        url = ticket.fields["url"]
        with ThreadPoolExecutor(1) as rival:
            races = [rival.submit(self.spend, "replay", ticket, url, dice.randrange(3)) for _ in range(uses - 1)]
            verdict = self.spend("relayed ticket" if "/w/" in url else "direct ticket", ticket, url, dice.randrange(3))
        for race in races:
            race.result()
        self.spent.append(ticket)
        return verdict

    def replay(self, ticket: Ticket, dice: random.Random) -> Verdict:
        """Mostly at its own URL, and else at another door. The port of a worker that has gone may be a stranger's."""
        own, gateways = urlsplit(ticket.fields["url"]), [self.rig.wires[name].address for name in self.rig.admins]
        sidecars = [wire.address for name, wire in self.rig.wires.items() if "sidecar" in name] + self.launched_sidecars
        if own.netloc in gateways + sidecars and dice.random() < 0.8:
            door = own.netloc + own.path
        else:
            door = dice.choice(sidecars + [gateway + own.path for gateway in gateways if own.path.startswith("/w/")])
        return self.spend("replay", ticket, f"http://{door}", dice.randrange(3))

    def spend(self, kind: str, ticket: Ticket, url: str, form: int) -> Verdict:
        request, fields = ticket.request, ticket.fields
        body = [request.body(), {"auth_data": fields, "payload": request.body()}, fields | request.body()][form]
        url = url.rstrip("/") + request.path()
        reply = self.connections.post(url, body, "" if form else fields["signature"], request.abandon)
        if reply.status == 200:
            ticket.admissions.append(url)
            if len(ticket.admissions) > 1:
                self.violations.append(f"the ticket for {request.nonce} was admitted twice: {ticket.admissions}")
        return self.note(kind, request, url, reply)

    def note(self, kind: str, request: Request, url: str, reply: Reply) -> Verdict:
        verdict = judge(request, reply)
        with self.lock:
            self.tally[kind, verdict] += 1
        if verdict in VIOLATIONS:
            self.violations.append(f"an answer from {url} was {verdict.value}: {request}, {reply}")
        return verdict

    def replay_each(self, tickets: list[Ticket]) -> None:
        list(self.threads.map(lambda ticket: self.replay(ticket, self.draw()[1]), tickets))

    def probe(self) -> dict[str, Verdict]:
        """Enough requests at once to need every worker, through both doors of each gateway."""
        jobs, gateways = {}, list(self.rig.admins)
        for endpoint, workers in WORKERS.items():
            for index in range(workers * SLOTS):
                (nonce, dice), gateway = self.draw(), gateways[index // 2 % len(gateways)]
                request = Request(nonce, endpoint, tokens=6, stream=dice.random() < 0.5)
                if index % 2:
                    jobs[nonce] = self.threads.submit(self.by_proxy, request, gateway)
                else:
                    jobs[nonce] = self.threads.submit(self.by_ticket, request, gateway, dice)
        return {nonce: job.result() for nonce, job in jobs.items()}
