"""The `resilience` command. Its heavy imports are lazy, so `--help` is quick."""

import sys
from pathlib import Path

import typer

from resilience.cli import drill, jobs, schedules, servers, setup
from resilience.cli.output import tell
from resilience.errors import SettingsError, SetupError
lazy from resilience.settings.django_setup import set_up_django

app = typer.Typer(
    help="Temporal and PostgreSQL jobs that ride out infrastructure faults.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(setup.init, servers.worker),
    *(jobs.run, jobs.status, jobs.list_, jobs.resume, jobs.cancel, jobs.retry),
    *(servers.serve, drill.drill, setup.migrate, setup.check, setup.config),
):
    app.command(command.__name__.rstrip("_"))(command)
app.add_typer(schedules.app, name="schedules")


@app.callback()
def before_a_command(context: typer.Context) -> None:
    if context.invoked_subcommand != "drill":  # which must first point Django at its own server
        set_up_django()


def main() -> None:
    # The user's modules are in the folder that they run us from.
    sys.path.insert(0, str(Path.cwd()))
    try:
        app(prog_name="resilience")
    except (SettingsError, SetupError) as error:
        for line in str(error).splitlines():
            tell(line)
        sys.exit(2)
