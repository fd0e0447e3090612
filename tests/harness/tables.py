"""Prints results as Markdown tables, a row at a time."""


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))


class TargetTable:
    """A table whose last column says whether each row met its targets."""

    def __init__(self, *names: str) -> None:
        self.has_missed = False
        print_heading(*names, "target")

    def print_row(self, *cells: object, misses: dict[str, bool]) -> None:
        """Prints a row. `misses` says, for each of its targets, whether it missed."""
        missed = [name for name, is_missed in misses.items() if is_missed]
        if missed:
            self.has_missed = True
            verdict = f"MISSED: {', '.join(missed)}"
        elif misses:
            verdict = "met"
        else:
            verdict = "–"
        print_row(*cells, verdict)
