"""Wall clocks that the drills can step, by loading libfaketime into a process."""

from pathlib import Path

# The path of the library, or None if it is not installed.
LIBFAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


class Clock:
    """An offset from the machine's wall clock, kept in a file for libfaketime."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.set(0)

    def set(self, offset_seconds: int) -> None:
        # The file is replaced whole, because libfaketime reads it at every call.
        draft = self.file.with_suffix(".new")
        draft.write_text(f"{offset_seconds:+}\n")
        draft.replace(self.file)
        self.offset_seconds = offset_seconds

    def environment(self) -> dict[str, str]:
        """Returns the variables that put a process on this clock."""
        return {
            "LD_PRELOAD": str(LIBFAKETIME),
            "FAKETIME_TIMESTAMP_FILE": str(self.file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
            # libfaketime's workaround for timed waits would make them spin.
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }


def has_fake_clock(pid: int) -> bool:
    return "libfaketime" in Path(f"/proc/{pid}/maps").read_text()


def remove_shared_memory(pid: int) -> None:
    """Removes the files that libfaketime leaves behind when its process is killed.

    They would make the next process that gets the same id fail.
    """
    for name in ["faketime_shm", "sem.faketime_sem"]:
        Path(f"/dev/shm/{name}_{pid}").unlink(missing_ok=True)
