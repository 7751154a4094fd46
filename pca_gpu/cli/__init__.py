"""The `pca-gpu` command. Each subcommand imports the library only when it runs, so that --help answers at once."""

import atexit
import gc
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from pca_gpu import __version__
from pca_gpu.cli.apply import impute, inverse, report, transform
from pca_gpu.cli.bench import bench, doctor
from pca_gpu.cli.fit import demo, expand_bare_standardize, fit
from pca_gpu.cli.help import GroupedCommand
from pca_gpu.cli.models import info, loadings, select
from pca_gpu.cli.places import as_command
from pca_gpu.cli.terminal import complain

COMMANDS = (fit, transform, inverse, impute, info, loadings, select, report, demo, bench, doctor)
# What the library raises for bad input, a missing extra, too little memory or no GPU.
EXPECTED = (ValueError, OSError, ImportError, MemoryError, RuntimeError)
OBJECTS_BETWEEN_COLLECTIONS = 200_000
SIGNAL_STATUS = 128  # plus the signal's number is the exit status that shells report
STOPPING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes the arguments, and a URL among them may hold a password or a signature."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            usage: Any = error
            if hasattr(usage, "format_message"):  # its class is click's or typer's, depending on typer's version
                usage.message = re.sub(r"(://)(?:.*@)?([^?\s]*)(?:\?\S*)?", r"\1\2", usage.message)
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _command in COMMANDS:
    app.command(cls=GroupedCommand)(as_command(_command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"pca-gpu {__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show where an error arose.")] = False,
) -> None:
    """Exact principal component analysis of files of any size, on a GPU or the CPU. To try it: pca-gpu demo"""
    context.obj["traceback"] = traceback


def main(args: Sequence[str] | None = None) -> None:
    if args is None:
        # The process is ours. Its libraries make many objects to keep, which are not worth searching for garbage.
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    args = expand_bare_standardize(sys.argv[1:] if args is None else args)
    settings = {"traceback": False}
    heeded = [number for number in STOPPING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores one
    earlier_handlers = {number: signal.signal(number, _stop) for number in heeded}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("Warning", str(message))
            app(args, prog_name="pca-gpu", obj=settings)
    except EXPECTED as error:
        if settings["traceback"]:
            raise
        complain("Error", _message(error))
        sys.exit(1)
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.strerror}: {error.filename}"
    return str(error) or type(error).__name__


def _stop(number: int, _: object) -> NoReturn:
    """Unwind as for Ctrl-C, so that half-written outputs and copies of the input are removed."""
    for each in STOPPING_SIGNALS:  # a hangup often comes twice, and the second must not cut that short
        signal.signal(each, signal.SIG_IGN)
    sys.exit(SIGNAL_STATUS + number)
