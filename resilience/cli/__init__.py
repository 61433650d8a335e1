"""The `resilience` command. Each command imports what it needs when it runs, so `--help` is quick."""

import sys
from pathlib import Path

import typer

from resilience.cli import config, worker
from resilience.cli.output import printable
from resilience.errors import SettingsError, SetupError

app = typer.Typer(
    help="Temporal and PostgreSQL jobs that ride out infrastructure faults.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (worker.worker, config.config):
    app.command()(command)


def main() -> None:
    sys.path.insert(
        0, str(Path.cwd())
    )  # the user's modules are in the folder that they run us from
    try:
        app(prog_name="resilience")
    except (SettingsError, SetupError) as error:
        for line in str(error).splitlines():
            print(printable(line), file=sys.stderr)
        sys.exit(2)
