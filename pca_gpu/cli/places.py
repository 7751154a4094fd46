"""What may stand for a path in any command: a URL, and `-` for standard input or output."""

import inspect
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import BadParameter, Option

from pca_gpu._util.paths import located
from pca_gpu.cli.terminal import STAND_INS, until_closed

STREAM = "-"
INPUTS = ("paths", "model", "align_to", "labels")  # the commands' parameters that name files
OUTPUTS = ("output", "scores", "report")
# Standard output gets CSV, unless the parameter, or the command of an --output, is one of these.
OUTPUT_SUFFIXES = {"fit": ".npz", "select": ".npz", "report": ".html", "demo": ".html"}
# Standard input has no name to tell its format. It is text, unless it starts with one of these.
INPUT_SUFFIXES = {
    b"\x93NUMPY": ".npy",
    b"PAR1": ".parquet",
    b"ARROW1": ".arrow",
    b"\xff\xff\xff\xff": ".arrow",
    b"\x1f\x8b": ".csv.gz",
}
StorageOption = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="For URLs, an argument of their fsspec file system, such as anon=true."),
]


def as_command(command: Callable[..., None]) -> Callable[..., None]:
    """The function that typer is given for a command.

    Each path that it takes may be a URL or `-`, and a parameter that is a dataclass stands for all its fields.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: item.annotation for name, item in own.items() if is_dataclass(item.annotation)}
    parameters: dict[str, inspect.Parameter] = {}
    for name, item in own.items():
        parameters |= inspect.signature(groups[name]).parameters if name in groups else {name: item}
    names = [name for name in (*INPUTS, *OUTPUTS) if name in parameters]
    if not names:
        return command

    @wraps(command)
    def run(storage_option: list[str] | None, **given: Any) -> None:
        options = _storage_options(storage_option or [])
        _check_streams(command.__name__, given)
        with ExitStack() as stack:

            def place(name: str, path: str) -> Any:
                return _stand_in(command.__name__, name, stack) if path == STREAM else located(path, options)

            for name in names:
                if isinstance(given[name], str):
                    given[name] = place(name, given[name])
                elif given[name]:
                    given[name] = [place(name, path) for path in given[name]]
            for name, group in groups.items():
                given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
            command(**given)

    added = inspect.Parameter("storage_option", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=StorageOption)
    flat = [item.replace(kind=added.kind) for item in (*parameters.values(), added)]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {item.name: item.annotation for item in flat}
    return run


def _storage_options(pairs: list[str]) -> dict[str, Any]:
    """True, false and {...} are read as JSON. Digits stay text, as a key or a password may be."""
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not key.isidentifier():
            raise BadParameter("write each as KEY=VALUE, such as anon=true.", param_hint="--storage-option")
        if value.lower() in ("true", "false"):
            value = value.lower()
        try:
            options[key] = json.loads(value) if value in ("true", "false") or value.startswith("{") else value
        except ValueError:
            raise BadParameter(f"the value of {key} is not valid JSON.", param_hint="--storage-option") from None
    return options


def _check_streams(command: str, given: dict[str, Any]) -> None:
    n_read = [*map(given.get, INPUTS), *(given.get("paths") or ())].count(STREAM)
    written = [name for name in OUTPUTS if given.get(name) == STREAM]
    if n_read > 1 or len(written) > 1:
        raise BadParameter("only one input and one output can be -.")
    if n_read and sys.stdin.isatty():
        raise BadParameter("- means standard input, but nothing is piped in.")
    for name in OUTPUTS:
        if n_read and given.get(name) not in (None, STREAM) and _is_standard_input(given[name]):
            raise ValueError(f"The output {given[name]} would replace standard input's file. Choose another name.")
    if written and _output_suffix(command, *written) == ".npz" and sys.stdout.isatty():
        raise BadParameter("a model is not text, so send standard output to a file or a pipe.")


def _stand_in(command: str, name: str, stack: ExitStack) -> str:
    """A temporary file in place of a standard stream, since a command may read its input several times."""
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="pca-gpu-")))
    if name in INPUTS:
        file = _saved_input(folder)
    else:
        file = stack.enter_context(_sent_to_output(folder / f"stdout{_output_suffix(command, name)}"))
    STAND_INS[str(file)] = "standard input" if name in INPUTS else "standard output"
    return str(file)


def _output_suffix(command: str, name: str) -> str:
    return OUTPUT_SUFFIXES.get(command if name == "output" else name, ".csv")


def _is_standard_input(path: str) -> bool:
    """Whether the shell has redirected this file to it."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(sys.stdin.fileno()))
    except OSError:  # a new file, a URL, or a stream with no file behind it
        return False


def _saved_input(folder: Path) -> Path:
    start = sys.stdin.buffer.read(max(map(len, INPUT_SUFFIXES)))
    if not start:
        raise ValueError("Standard input is empty.")
    suffix = next((suffix for mark, suffix in INPUT_SUFFIXES.items() if start.startswith(mark)), ".csv")
    with (folder / f"stdin{suffix}").open("wb") as file:
        file.write(start)
        shutil.copyfileobj(sys.stdin.buffer, file)
    return Path(file.name)


@contextmanager
def _sent_to_output(path: Path) -> Iterator[Path]:
    """The file is sent only once it is whole. What the command prints goes to standard error."""
    with redirect_stdout(sys.stderr):
        yield path
    with until_closed(sys.stdout), path.open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)
