"""polars waits for ever in a process that was forked after its threads had started."""

import os

_first_process: int | None = None  # the one in which we first used polars; a forked child inherits the value


def check_not_forked() -> None:
    """Call this before handing work to polars, so that a forked child gets an error instead of a hang."""
    global _first_process
    if _first_process is None:
        _first_process = os.getpid()
    if _first_process != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had already read or written a table, and polars would hang in it. "
            "Start worker processes with multiprocessing.get_context('spawn'), or with joblib."
        )
