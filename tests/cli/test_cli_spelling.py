import pytest

from pca_gpu import cli


@pytest.mark.parametrize(
    ("message", "spelled"),
    [
        (
            "do without: header=False, skip_rows=1 (--no-header --skip-rows 1).",
            "do without: --no-header --skip-rows 1.",
        ),
        ("with header=True or header=False (--header or --no-header).", "with --header or --no-header."),
        ("pass missing='pairwise', as a value is missing.", "pass --missing pairwise, as a value is missing."),
        ("Fit again with n_components=3.", "Fit again with -k 3."),
        ("as in normalize=1e4.", "as in --normalize 1e4."),
        ('pass device="cuda:1".', "pass --device cuda:1."),
        ("Raise memory_limit or `clip`, and call `select`.", "Raise --memory-limit or --clip, and call `select`."),
    ],
)
def test_parameters_become_flags(message, spelled):
    assert cli.terminal.in_options(message) == spelled


@pytest.mark.parametrize(
    "name", ["'memory_limit'", "normalize.csv", "runs/alpha=1/a.csv", "device=2/a.csv", "'clip=3'"]
)
def test_the_users_own_names_stay(name):
    assert cli.terminal.in_options(f"No {name} here.") == f"No {name} here."


def test_every_flag_exists():
    from typer.main import get_command

    options = [option for command in get_command(cli.app).commands.values() for option in command.params]
    assert set(cli.terminal.FLAGS.values()) <= {flag for option in options for flag in option.opts}
