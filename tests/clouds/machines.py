"""What the mock clouds offer, and the rented machines, which are local processes."""

import secrets
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from harness.processes import Process, ProcessSet

# The "image" of every machine is this host's own programs.
IMAGE_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass(frozen=True)
class Offer:
    """Some GPUs of one host, which one customer at a time can rent."""

    id: int
    host: int
    gpu: str
    # Dollars an hour.
    price_per_gpu: float
    gpus: int = 1
    gigabytes: int = 24
    cuda: str = "13.2"
    # An untrusted host is unverified on Vast.ai, and in RunPod's community cloud.
    is_trusted: bool = True


# The offers are in no order of price, and the two cheapest do not suit somebody who
# wants a trusted RTX 4090. The two cheapest that do suit are on the same host.
MARKET = (
    Offer(101, 1, "RTX 4090", 0.45),
    Offer(102, 2, "RTX 4090", 0.31),
    Offer(103, 2, "RTX 4090", 0.32),
    Offer(104, 3, "RTX 4090", 0.38),
    Offer(105, 4, "RTX 4090", 0.55),
    Offer(106, 5, "RTX 4090", 0.35),
    Offer(107, 6, "RTX 4090", 0.41),
    Offer(108, 7, "RTX 4090", 0.48),
    Offer(109, 8, "RTX 4090", 0.33, gpus=2),
    Offer(110, 9, "RTX 4090", 0.20, cuda="11.8", is_trusted=False),
    Offer(111, 10, "RTX 3060", 0.10, gigabytes=12),
    Offer(112, 11, "L40S", 0.79, gigabytes=48),
    Offer(113, 12, "L40S", 0.86, gigabytes=48),
    Offer(114, 13, "H100 SXM", 2.10, gigabytes=80),
)


@dataclass
class Order:
    """What a create call asks for. The image is only recorded."""

    label: str
    image: str
    command: list[str]
    env: dict[str, str]
    gpus: int = 1
    disk: float = 8


@dataclass
class Machine:
    """A rented container. It costs `price` dollars an hour until it is deleted.

    Its `state` is "loading", "running", "stopped", "broken" or "deleted". A container
    whose command has ended is still rented, as it is on the real clouds.
    """

    id: str
    offer: Offer
    order: Order
    price: float
    folder: Path
    state: str = "loading"
    # The cloud gives the container this key, which opens only this machine.
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    created_at: float = field(default_factory=time.time)
    # Lists leave the machine out until this time.
    listed_at: float = 0
    # This is "account" or "itself", once the machine has been deleted.
    deleted_by: str | None = None
    _processes: ProcessSet | None = None
    _command: Process | None = None

    def boot(self, cloud_env: dict[str, str]) -> None:
        """Runs the command, which inherits nothing from this script's environment."""
        home, temporary = self.disk / "home", self.disk / "tmp"
        for folder in (home, temporary):
            folder.mkdir(parents=True, exist_ok=True)
        image_env = {
            "PATH": IMAGE_PATH,
            "HOME": str(home),
            "TMPDIR": str(temporary),
        }
        self._processes = ProcessSet(home, image_env | self.order.env | cloud_env)
        try:
            self._command = self._processes.start(*self.order.command, log=self._log)
            self.state = "running"
        except (OSError, ValueError) as error:
            self._log.write_text(f"the container could not start: {error}\n")
            self.state = "broken"

    def halt(self, state: str) -> None:
        """Kills all the machine's processes, even those that left its process group."""
        self.state = state
        if self._processes:
            self._processes.close()
        self._processes = self._command = None
        if state == "deleted":
            shutil.rmtree(self.disk, ignore_errors=True)

    def has_exited(self) -> bool:
        """Returns whether the container's command has ended by itself."""
        command = self._command
        return command is not None and command.poll() is not None

    def log_lines(self) -> list[str]:
        if not self._log.exists():
            return []
        return self._log.read_text(errors="replace").splitlines()

    @property
    def disk(self) -> Path:
        """The folder of the container's files. A delete removes it, but not the log."""
        return self.folder / "disk"

    @property
    def _log(self) -> Path:
        return self.folder / "container.log"
