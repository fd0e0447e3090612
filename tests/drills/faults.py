"""The faults that the drills inject.

Each fault undoes what usher cannot undo itself, such as restarting a killed gateway.
It then returns a few words on what it did.

A role is "gateway", "sidecar" or "engine", and a component is one process in a role.
"""

import random
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial

from checks import Checks, Violation, require_eventually
from clocks import has_fake_clock
from harness.ports import port_of
from harness.processes import Server, send_signal
from harness.procfs import process_tree
from harness.wait import eventually
from pool import WORKER_COUNTS, Component, Pool, has_ended
from replies import Api, Request
from upgrades import Upgrades

ROLES = ["gateway", "sidecar", "engine"]
# The lengths of a freeze or a cut lie on both sides of the pool's timeouts.
OUTAGE_SECONDS = [0.2, 0.5, 1, 1, 2.5, 4]
# A gateway may also be out for so long that the other one takes over as the leader, the
# gateway that launches workers.
LONG_OUTAGE_SECONDS = 10
# The time between the end of a server and its restart.
DOWN_SECONDS = [0, 0, 0.5, 2.5]
# A clock steps past a ticket's lifetime, by an hour, or by more than a year.
CLOCK_STEP_SECONDS = [90, 3600, 400 * 86400]
# Gateways' clocks have to agree within a few seconds, and this is the difference tried.
GATEWAY_SKEW_SECONDS = 3
# The streams that are broken on purpose take two seconds.
LONG_STREAM_TOKENS = 100


class Faults:
    def __init__(self, checks: Checks, seed: str) -> None:
        self.checks = checks
        self.pool: Pool = checks.pool
        self.traffic = checks.traffic
        self.books = checks.books
        self.rng = random.Random(seed)
        self.upgrades = Upgrades(self.pool, self.traffic, self.rng)

    def choose_component(self, role: str) -> Component:
        components = self.pool.components(role)
        return self.rng.choice(sorted(components, key=lambda component: component.name))

    def choose_outage_seconds(self, role: str) -> float:
        if role == "gateway":
            return self.rng.choice([*OUTAGE_SECONDS, LONG_OUTAGE_SECONDS])
        return self.rng.choice(OUTAGE_SECONDS)

    def kill(self, role: str) -> str:
        return self.end_and_restart(self.choose_component(role), signal.SIGKILL)

    def terminate(self, role: str) -> str:
        return self.end_and_restart(self.choose_component(role), signal.SIGTERM)

    def end_and_restart(self, component: Component, number: signal.Signals) -> str:
        down_seconds = self.rng.choice(DOWN_SECONDS)
        excuses = self.traffic.excuses
        if number == signal.SIGKILL:
            excuses.lost_gateways.add(component.name)
        else:
            excuses.stopping_gateways.add(component.name)
        # A gateway or a sidecar that gets SIGTERM finishes its requests.
        if number == signal.SIGKILL or "engine" in component.name:
            self.books.may_break_requests = True
        sent_at = time.monotonic()
        send_signal(component.pid, number)
        self.wait_until_ended(component)
        if number == signal.SIGKILL:
            self.books.record_kill(component.name, sent_at)
        if not component.server:
            return component.name
        time.sleep(down_seconds)
        component.server.start()
        return f"{component.name}, down for {down_seconds} s"

    def wait_until_ended(self, component: Component) -> None:
        def still_running() -> Iterator[str]:
            if component.server:
                is_running = not has_ended(component.server)
            else:
                running = self.pool.testbed.running()
                is_running = any(process.pid == component.pid for process in running)
            if is_running:
                yield f"{component.name} does not stop"

        require_eventually(still_running)

    def break_streams(self) -> str:
        """Kills an engine in the middle of long streams, which have to be resumed."""
        endpoint = self.rng.choice(list(WORKER_COUNTS))
        streams = {}
        for api in Api:
            nonce = self.traffic.new_nonce()
            request = Request(nonce, endpoint, LONG_STREAM_TOKENS, stream=True, api=api)
            gateway = self.rng.choice(list(self.pool.gateways))
            streams[nonce] = self.traffic.threads.submit(
                self.traffic.send_by_proxy, request, gateway
            )
        engines = {engine.port: engine for engine in self.pool.components("engine")}
        victim = self.rng.choice(list(streams))
        [run] = eventually(lambda: self.checks.record.engines_of(victim), interval=0.01)
        time.sleep(self.rng.uniform(0.1, 0.8))
        description = self.end_and_restart(engines[port_of(run)], signal.SIGKILL)
        for stream in streams.values():
            stream.result()
        if len(self.checks.record.engines_of(victim)) < 2:
            raise Violation(f"{victim} was not resumed on another engine")
        return description

    def kill_while_starting(self) -> str:
        """Kills a sidecar that has only just forked to start its engine."""
        sidecar = self.pool.servers["relayed-sidecar"]
        self.kill_and_wait(sidecar)
        time.sleep(0.5)
        sidecar.start()
        eventually(lambda: len(process_tree(sidecar.process.pid)) > 1, interval=0)
        self.kill_and_wait(sidecar)
        # An orphaned engine gets time to take its port. If the next engine took the
        # port first, the orphan would exit without being noticed.
        time.sleep(1.5)
        sidecar.start()
        return sidecar.name

    def freeze(self, role: str) -> str:
        component = self.choose_component(role)
        seconds = self.choose_outage_seconds(role)
        self.traffic.excuses.lost_gateways.add(component.name)
        self.books.may_break_requests = True
        send_signal(component.pid, signal.SIGSTOP)
        time.sleep(seconds)
        send_signal(component.pid, signal.SIGCONT)
        return f"{component.name} for {seconds} s"

    def cut_off(self, role: str) -> str:
        """Breaks the connections to one server that has a forwarder (a TCP proxy).

        For the role "gateway", that server may also be the database.
        """
        names = [
            name
            for name in self.pool.forwarders
            if role in name or (role == "gateway" and name == "database")
        ]
        name = self.rng.choice(names)
        method = self.rng.choice(["FIN", "RST", "stall"])
        seconds = self.choose_outage_seconds(role)
        forwarder = self.pool.forwarders[name]
        self.traffic.excuses.lost_gateways.add(name)
        self.books.may_break_requests = True
        if method == "stall":
            forwarder.stall()
            time.sleep(seconds)
            forwarder.restore()
            return f"{name}, stalled for {seconds} s"
        # Brief cuts come first, since each cut only breaks what is open just then.
        for length in [0, 0, 0, seconds]:
            time.sleep(0.2)
            forwarder.cut(reset=method == "RST")
            time.sleep(length)
            forwarder.restore()
        return f"{name}, by {method} for {seconds} s"

    def step_clock(self, role: str) -> str:
        """Steps a sidecar's or an engine's clock, or else the gateways' clocks.

        An engine that usher started shares its sidecar's clock, and all launched
        workers share one. One gateway first steps alone by a few seconds, and then
        all of them step far together.
        """
        component = self.choose_component(role)
        step = self.rng.choice(CLOCK_STEP_SECONDS) * self.rng.choice([1, -1])
        start = component.clock.offset_seconds
        if role != "gateway":
            set_clocks([component], start + step)
            return f"{component.name} by {step:+} s"
        gateways = self.pool.components("gateway")
        skew = self.rng.choice([-GATEWAY_SKEW_SECONDS, GATEWAY_SKEW_SECONDS])
        set_clocks([component], start + skew)
        set_clocks(gateways, start + step)
        set_clocks(gateways, start)
        # The clocks end at the latest time that they showed. Otherwise a later restart
        # would turn into the fault `come_back_behind`.
        set_clocks(gateways, start + max(step, skew, 0))
        return f"{component.name} by {skew:+} s, then all by {step:+} s and back"

    def come_back_behind(self) -> str:
        """Restarts the gateways with clocks that are earlier than they have been.

        This is a documented limit: the sidecars have to say so, and need a restart.
        """
        step = self.rng.choice(CLOCK_STEP_SECONDS)
        gateways = self.pool.components("gateway")
        sidecars = self.pool.components("sidecar")
        self.traffic.excuses.lost_gateways.update(self.pool.gateways)
        start = gateways[0].clock.offset_seconds
        set_clocks(gateways, start + step)
        set_clocks(gateways, start)
        for gateway in self.pool.gateways.values():
            self.kill_and_wait(gateway)
        for gateway in self.pool.gateways.values():
            gateway.start()

        require_eventually(self.sidecars_without_clock_warning)
        for sidecar in sidecars:
            send_signal(sidecar.pid, signal.SIGTERM)
        for sidecar in sidecars:
            self.wait_until_ended(sidecar)
            if sidecar.server:
                sidecar.server.start()
        return f"all gateways by {step} s, then all sidecars restarted"

    def sidecars_without_clock_warning(self) -> Iterator[str]:
        """Finds which of the drills' own two sidecars has not noticed the clock."""
        complaining_urls = [
            worker["url"]
            for worker in self.pool.workers()
            if "clock is behind" in worker["reason"]
        ]
        for name in ["direct-sidecar", "relayed-sidecar"]:
            address = self.pool.forwarders[name].address
            if not any(address in url for url in complaining_urls):
                yield f"{name} does not say that the gateway's clock is behind"

    def kill_and_wait(self, server: Server) -> None:
        """Kills only the server's own process. Its children must end by themselves."""
        self.books.may_break_requests = True
        sent_at = time.monotonic()
        server.process.kill()
        eventually(lambda: has_ended(server), interval=0.002)
        self.books.record_kill(server.name, sent_at)


def set_clocks(components: list[Component], offset_seconds: int) -> None:
    """Sets the components' clocks, and lets some traffic pass at the new time."""
    for component in components:
        # A static executable ignores LD_PRELOAD, and the drill would prove nothing.
        if not has_fake_clock(component.pid):
            raise Violation(f"{component.name} has not loaded libfaketime")
        component.clock.set(offset_seconds)
    time.sleep(0.6)


FAULTS_FOR_ANY_ROLE = {
    "kill": Faults.kill,
    "terminate": Faults.terminate,
    "freeze": Faults.freeze,
    "cut off": Faults.cut_off,
    "step the clock of": Faults.step_clock,
}
# Every fault, by its name.
FAULTS: dict[str, Callable[[Faults], str]] = {
    **{
        f"{verb} {role}": partial(fault, role=role)
        for verb, fault in FAULTS_FOR_ANY_ROLE.items()
        for role in ROLES
    },
    "kill while starting": Faults.kill_while_starting,
    "come back with the clock behind": Faults.come_back_behind,
    "break long streams": Faults.break_streams,
    "hand over": lambda faults: faults.upgrades.hand_over(),
    "hand over to a bad binary": lambda faults: faults.upgrades.hand_over_in_vain(),
    "roll out a good version": lambda faults: faults.upgrades.roll_out_good_version(),
    "roll out a bad version": lambda faults: faults.upgrades.roll_out_bad_version(),
}


def shuffled_names(seed: int, containing: str) -> Iterator[str]:
    """Yields names of faults for ever, each once before any comes again."""
    rng = random.Random(seed)
    names = [name for name in FAULTS if containing in name]
    while True:
        yield from rng.sample(names, len(names))
