"""The faults. Each returns once it has undone what usher cannot, and says what it did."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from checks import Violation, eventually
from common import family, seconds_until
from processes import Service, census, send
from rig import Part, Rig

# Below and above the rig's time limits.
SPELLS = [0.2, 0.5, 1, 1, 2.5, 4]
# Longer than a leader's lease.
LONG_SPELL = 10
STEPS = [90, 3600, 400 * 86400]


class Faults:
    def __init__(self, rig: Rig, seed: int) -> None:
        self.rig, self.dice = rig, random.Random(seed)

    def deal(self, only: str) -> Iterator[str]:
        """From a shuffled deck, so that a short run has every fault on every role."""
        names = [name for name in DECK if only in name]
        while True:
            yield from self.dice.sample(names, len(names))

    def pick(self, role: str) -> Part:
        return self.dice.choice(sorted((it for it in self.rig.parts() if role in it.name), key=lambda it: it.name))

    def spell(self, role: str) -> float:
        return self.dice.choice(SPELLS + [LONG_SPELL] * (role == "gateway"))

    def kill(self, role: str) -> str:
        return self.end(self.pick(role), signal.SIGKILL)

    def terminate(self, role: str) -> str:
        return self.end(self.pick(role), signal.SIGTERM)

    def end(self, part: Part, number: signal.Signals) -> str:
        down = self.dice.choice([0, 0, 0.5, 2.5])
        send(part.pid, number)
        self.await_end(part)
        if not part.service:
            return part.name
        time.sleep(down)
        part.service.start()
        return f"{part.name}, down for {down} s"

    def await_end(self, part: Part) -> None:
        def is_there() -> bool:
            return (
                not part.service.has_ended() if part.service else part.pid in {it.pid for it in census(self.rig.folder)}
            )

        eventually(lambda: [f"{part.name} does not stop"] * is_there())

    def kill_now(self, service: Service) -> None:
        service.process.kill()
        seconds_until(service.has_ended)

    def kill_while_starting(self) -> str:
        """A sidecar that has only just forked, to start its engine."""
        service = self.rig.services["relayed-sidecar"]
        self.kill_now(service)
        time.sleep(0.5)
        service.start()
        seconds_until(lambda: family(service.process.pid)[1:], pause=0)
        self.kill_now(service)
        # An orphan that lost its port to the next engine would end unseen.
        time.sleep(1.5)
        service.start()
        return service.name

    def freeze(self, role: str) -> str:
        part, seconds = self.pick(role), self.spell(role)
        send(part.pid, signal.SIGSTOP)
        time.sleep(seconds)
        send(part.pid, signal.SIGCONT)
        return f"{part.name} for {seconds} s"

    def cut(self, role: str) -> str:
        """The way to it, or for a gateway also that to its database."""
        names = [name for name in self.rig.wires if role in name or (role, name) == ("gateway", "database")]
        name, how, seconds = self.dice.choice(names), self.dice.choice(["FIN", "RST", "stall"]), self.spell(role)
        wire = self.rig.wires[name]
        if how == "stall":
            wire.stall()
            time.sleep(seconds)
            wire.mend()
            return f"{name}, stalled for {seconds} s"
        # Short cuts first, since each can only break what is open just then.
        for length in [0, 0, 0, seconds]:
            time.sleep(0.2)
            wire.cut(reset=how == "RST")
            time.sleep(length)
            wire.mend()
        return f"{name}, by {how} for {seconds} s"

    def step_clock(self, role: str) -> str:
        """A worker's clock does not matter. Gateways have to agree within a few seconds, so they step together."""
        part, step = self.pick(role), self.dice.choice(STEPS) * self.dice.choice([1, -1])
        start = part.clock.offset
        if role != "gateway":
            self.step([part], start + step)
            return f"{part.name} by {step:+} s"
        gateways, skew = self.gateways(), self.dice.choice([-3, 3])
        self.step([part], start + skew)
        # They end at their latest reading, which they would otherwise fall behind in a later restart.
        for offset in [step, 0, max(step, skew, 0)]:
            self.step(gateways, start + offset)
        return f"{part.name} by {skew:+} s, then all by {step:+} s and back"

    def come_back_behind(self) -> str:
        """The documented limit: sidecars then have to say so, and to be restarted."""
        step, gateways = self.dice.choice(STEPS), self.gateways()
        sidecars = [part for part in self.rig.parts() if "sidecar" in part.name]
        start = gateways[0].clock.offset
        self.step(gateways, start + step)
        self.step(gateways, start)
        for gateway in self.rig.gateways():
            self.kill_now(gateway)
        for gateway in self.rig.gateways():
            gateway.start()

        def unaware() -> Iterator[str]:
            aware = {worker["url"] for _, worker in self.rig.workers() if "clock is behind" in worker["reason"]}
            for name in ["direct-sidecar", "relayed-sidecar"]:
                if not any(self.rig.wires[name].address in url for url in aware):
                    yield f"{name} does not say that the gateway's clock is behind"

        eventually(unaware)
        for sidecar in sidecars:
            send(sidecar.pid, signal.SIGTERM)
        for sidecar in sidecars:
            self.await_end(sidecar)
            if sidecar.service:
                sidecar.service.start()
        return f"all gateways by {step} s, then all sidecars restarted"

    def gateways(self) -> list[Part]:
        return [part for part in self.rig.parts() if "gateway" in part.name]

    def step(self, parts: list[Part], offset: int) -> None:
        for part in parts:
            # A static executable ignores it, and the drill would pass for nothing.
            if "libfaketime" not in Path(f"/proc/{part.pid}/maps").read_text():
                raise Violation(f"{part.name} has not loaded libfaketime")
            part.clock.set(offset)
        time.sleep(0.6)


FOR_ANY_ROLE = {
    "kill": Faults.kill,
    "terminate": Faults.terminate,
    "freeze": Faults.freeze,
    "cut off": Faults.cut,
    "step the clock of": Faults.step_clock,
}
DECK: dict[str, Callable[[Faults], str]] = {
    **{
        f"{verb} {role}": partial(fault, role=role)
        for verb, fault in FOR_ANY_ROLE.items()
        for role in ["gateway", "sidecar", "engine"]
    },
    "kill while starting": Faults.kill_while_starting,
    "come back with the clock behind": Faults.come_back_behind,
}
