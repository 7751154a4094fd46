"""A progress bar on stderr, for passes that turn out to be long."""

import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack
from typing import Any, TypeVar

Part = TypeVar("Part", bound=Sized)
QUIET_SECONDS = 0.5
TICK_SECONDS = 1e-9  # of the clock, which may not have moved


def tracked(blocks: Iterable[Part], total: int | None, label: str, unit: str = "rows") -> Iterator[Part]:
    """The same blocks. The bar appears once they have taken `QUIET_SECONDS`; `total` may be a guess."""
    started = time.monotonic()
    done = 0
    bar = None
    with ExitStack() as stack:
        for block in blocks:
            yield block
            done += len(block)
            elapsed = time.monotonic() - started
            if bar is None and elapsed >= QUIET_SECONDS:
                bar = stack.enter_context(_bar())
                task = bar.add_task(label, total=total, rate="")
            if bar is not None:
                rate = f"{done / max(elapsed, TICK_SECONDS):,.0f} {unit}/s"
                bar.update(task, completed=done, total=total and max(total, done), rate=rate, refresh=True)


def _bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[rate]}", TimeRemainingColumn())
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=console.is_terminal, auto_refresh=False, redirect_stdout=False)
