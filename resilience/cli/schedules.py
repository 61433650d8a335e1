"""`resilience schedules`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from resilience.cli.exits import reporting, with_jobs
from resilience.cli.output import AsJson, print_json, print_rows, tell
from resilience.errors import InvalidInput, SetupError
lazy from resilience import settings
lazy from resilience.cli.targets import startable
lazy from resilience.jobs.client.jobs import Jobs
lazy from resilience.jobs.client.schedule_overview import operate, overview
lazy from resilience.jobs.scheduling import sync as syncing
lazy from resilience.jobs.scheduling.declaration import Declared, declared
lazy from resilience.schedules.cron import Cron

app = typer.Typer(rich_markup_mode=None)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]


@app.callback(invoke_without_command=True)
def schedules(context: typer.Context, as_json: AsJson = False) -> None:
    """List the schedules, or pause, trigger, preview and sync them."""
    if context.invoked_subcommand is None:
        list_(as_json)


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """Each schedule, with its next firings and last outcome."""
    declared = _declared(as_json)

    async def show(jobs: Jobs) -> None:
        found = await overview(jobs, declared)
        if as_json:
            print_json(found)
            return
        rows = [
            (
                s.name,
                s.run,
                s.state,
                ", ".join(f"{at:%Y-%m-%d %H:%M:%S %Z}" for at in s.next[:2]) or "-",
                s.last_outcome or "-",
            )
            for s in found
        ]
        print_rows([("NAME", "RUNS", "STATE", "NEXT", "LAST"), *rows])

    with_jobs(show, as_json)


@app.command()
def sync(
    prune: Annotated[bool, typer.Option("--prune", help="Delete those not declared here.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would change.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Create and update this task queue's schedules, as a starting worker does."""
    declared = _declared(as_json)

    async def apply(jobs: Jobs) -> None:
        if declared is None:  # or a prune from the wrong folder would delete them all
            raise SetupError("[worker] modules hold nothing here; run this in the worker's folder")
        client, queue = await jobs.temporal_client(), jobs.task_queue
        changes = await syncing.sync(client, declared, dry_run=dry_run)
        async for name, entry in syncing.owned(client, queue):
            if name not in changes:
                changes[name] = "deleted" if prune else "undeclared"
                if prune and not dry_run:
                    await client.get_schedule_handle(entry.id).delete()
        print_json(changes) if as_json else print_rows(sorted(changes.items()))
        if dry_run:
            tell("nothing was changed")

    with_jobs(apply, as_json)


@app.command()
def pause(name: Name, as_json: AsJson = False) -> None:
    """Stop a schedule's firings until it is unpaused. A sync keeps the pause."""
    _operate(name, "pause", "paused", as_json)


@app.command()
def unpause(name: Name, as_json: AsJson = False) -> None:
    """Let it fire again. Firings missed in the pause are not made up."""
    _operate(name, "unpause", "unpaused", as_json)


@app.command()
def trigger(name: Name, as_json: AsJson = False) -> None:
    """Fire a schedule now, under its overlap rule."""
    _operate(name, "trigger", "triggered", as_json)


@app.command()
def preview(
    expression: Annotated[
        str, typer.Argument(metavar="CRON", help="An expression in Quartz's or Unix's form.")
    ],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="The zone to read it in.")] = "UTC",
    count: Annotated[int, typer.Option(min=1, max=1000, help="How many firings to show.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Show when a cron expression fires next. Needs no server."""
    with reporting(as_json):
        try:
            cron = Cron(expression, timezone=timezone)
        except ValueError as error:
            raise InvalidInput(str(error)) from None
        firings = [datetime.now(UTC)]
        while len(firings) <= count and (firing := cron.next_after(firings[-1])):
            firings.append(firing)
    if as_json:
        print_json(firings[1:])
    else:
        print_rows([(f"{firing:%a %Y-%m-%d %H:%M:%S %Z}",) for firing in firings[1:]])


def _declared(as_json: bool) -> list[Declared] | None:
    """None in a folder with no code, where there is no telling."""
    with reporting(as_json):
        found = startable()
        return declared(settings.current().temporal.task_queue, found) if found else None


def _operate(name: str, operation: str, done: str, as_json: bool) -> None:
    async def work(jobs: Jobs) -> None:
        await operate(jobs, name, operation)
        print_json({name: done}) if as_json else print_rows([(name, done)])

    with_jobs(work, as_json)
