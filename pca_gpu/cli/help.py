"""The layout of --help: options under headings, and examples at the end."""

from dataclasses import fields
from typing import Any

from typer.core import TyperCommand

from pca_gpu.cli.options import Inputs

READING_FLAGS = " ".join(f"--{field.name.replace('_', '-')}" for field in fields(Inputs))
# Each heading's flags, in the order shown. A flag that is not here comes last, under OTHER.
GROUPS = {
    "Components": "--components --min-eigenvalue --skip --whiten --align-to --flip",
    "Preprocessing": "--normalize --log1p --standardize --clip --feature-weight --center --missing --weight-column",
    "Output": "--output --kind --moments --scores --dtype --unit-length --unshrink --diagnostics --alpha --json",
    "The report": "--report --color --labels --categorical --time --title",
    "Reading the input": READING_FLAGS,
    "The race": "--rows --features --repeats",
    "Running": "--device --memory-limit --solver --scheduler --storage-option",
}
OTHER = "Other options"

# What follows each command's name.
EXAMPLES = {
    "fit": [
        "data.csv -k 0.95 --standardize -o model.npz --report report.html",
        '"shards/*.parquet" -k 128 --scores small/ --dtype float16',
    ],
    "transform": ["model.npz today.csv -k 2 -o scores.csv", "model.npz today.csv -o checked.csv --diagnostics"],
    "inverse": ["model.npz scores.csv -o rows.csv"],
    "impute": ["model.npz gappy.csv -o filled.csv"],
    "info": ["model.npz --json"],
    "loadings": ["model.npz -k 3", "model.npz -k 3 --kind varimax -o rotated.csv"],
    "select": ["model.npz -k 20 --whiten --no-moments -o small.npz", "new.npz --align-to model.npz -o aligned.npz"],
    "report": ["model.npz today.csv -o today.html --color batch"],
    "demo": ["-o demo.html"],
    "bench": ["--rows 100000 --features 512", "embeddings.npy -k 50"],
}


class GroupedCommand(TyperCommand):
    """Typer groups options only through rich, whose import would make --help slow."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = []
        options = {}
        for parameter in self.get_params(ctx):
            line = parameter.get_help_record(ctx)
            if parameter.param_type_name == "argument":
                arguments.append(line)
            elif line:
                options[max(parameter.opts, key=len)] = line
        sections = {"Arguments": arguments}
        for heading, flags in GROUPS.items():
            sections[heading] = [options.pop(flag) for flag in flags.split() if flag in options]
        sections[OTHER] = list(options.values())
        for heading, lines in sections.items():
            if lines:
                with formatter.section(heading):
                    formatter.write_dl(lines)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.name in EXAMPLES:
            with formatter.section("Examples"):
                for example in EXAMPLES[self.name]:  # not wrapped, so that each can be copied
                    formatter.write(f"  pca-gpu {self.name} {example}\n")
