"""The commands that set a project up: `init`, `config`, `check` and `migrate`."""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated
lazy import asyncio
lazy from importlib.resources import files

import typer

from resilience.cli.exits import FAILED, reporting
from resilience.cli.output import AsJson, print_json, print_rows, printable
from resilience.errors import SetupError
lazy from resilience import settings
lazy from resilience.cli.checkup import check_code, check_servers
lazy from resilience.postgres import schema
lazy from resilience.postgres.connecting import Server
lazy from resilience.schedules.triggers import checked_trigger
lazy from resilience.settings.report import describe_delays, entries, policies
lazy from resilience.settings.sources import FILE_VARIABLE

MODULE = "first_job"
NEXT = (
    "resilience worker --local",
    """resilience run deposit '{"account": "ada", "cents": 900}' --wait""",
)


def init(as_json: AsJson = False) -> None:
    """Write a settings.toml and a first job. Nothing is overwritten."""
    with reporting(as_json):
        files = {name: _write(name) for name in ("settings.toml", f"{MODULE}.py")}
        settings.configure()  # reads the new file
        worker = settings.current().worker
    advice = None
    if MODULE not in worker.modules:
        # Once they are named, the default modules must exist.
        named = "modules" in worker.model_fields_set
        modules = [
            m for m in worker.modules if named or Path(m).is_dir() or Path(f"{m}.py").exists()
        ]
        listed = ", ".join(f'"{module}"' for module in (*modules, MODULE))
        file = os.environ.get(FILE_VARIABLE) or "settings.toml"
        advice = f"In {file}, under [worker], set: modules = [{listed}]"
    if as_json:
        written = [name for name, is_new in files.items() if is_new]
        kept = [name for name in files if name not in written]
        print_json({"written": written, "kept": kept, "advice": advice, "next": NEXT})
        return
    for name, is_new in files.items():
        print(f"wrote {name}" if is_new else f"kept {name}, which exists")
    if advice:
        print(f"\n{printable(advice)}")
    print(f"\nStart a worker, with a Temporal and a PostgreSQL of its own:\n\n  {NEXT[0]}")
    print(f"\nOnce it has started, in another terminal in this folder:\n\n  {NEXT[1]}")


def _write(name: str) -> bool:
    """False if the name is taken."""
    template = (files(__package__) / "templates" / name).read_bytes()
    try:
        with Path(name).open("xb") as file:
            file.write(template)
    except FileExistsError:
        return False
    except OSError as error:
        raise SetupError(f"{name}: can't be written: {error.strerror}") from None
    return True


def config(as_json: AsJson = False) -> None:
    """Show each setting, where it came from, and the delays that result."""
    current = settings.current()
    current.check_all()
    for name, schedule in current.schedules.named.items():
        if schedule.triggers:
            checked_trigger(name, schedule)
    delays = {name: describe_delays(policy) for name, policy in policies(current).items()}
    if as_json:
        values = {
            ".".join(e.path): {"value": e.value, "source": e.source} for e in entries(current)
        }
        print(json.dumps({"settings": values, "delays": delays}, indent=2))
        return
    rows, table = [], None
    for entry in entries(current):
        if table != (table := ".".join(entry.path[:-1])):
            rows += [("", ""), (f"[{table}]", "")]
        value = "(not set)" if entry.value is None else json.dumps(entry.value, ensure_ascii=False)
        rows.append((f"{entry.path[-1]} = {value}", f"# {entry.source}"))
    print_rows(rows[1:])
    print("\nDelays before each retry:")
    for name, text in delays.items():
        print(printable(f"  [{name}] {text}"))


def check(as_json: AsJson = False) -> None:
    """Test the settings, the code, both servers, the schema and the pooler."""
    with reporting(as_json):
        code, needs_locks = check_code()
        findings = [*code, *asyncio.run(check_servers(needs_locks))]
    if as_json:
        print_json(findings)
    else:
        print_rows(
            [
                (f.verdict, f.subject, f.detail + (f.mend and f". To fix: {f.mend}"))
                for f in findings
            ]
        )
    if any(finding.verdict == "failed" for finding in findings):
        raise typer.Exit(FAILED)


def migrate(
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and run nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make or update our tables, in the schema `resilience`."""
    answer: dict[str, object]
    with reporting(as_json):
        if sql:
            answer, text = {"sql": schema.script()}, schema.script()
        else:
            before, after = asyncio.run(_apply())
            change = "up to date" if before == after else f"migrated from version {before}"
            answer = {"previous_version": before, "version": after}
            text = f"the schema resilience is at version {after} ({change})"
    if as_json:
        print_json(answer)
    else:
        print(text)


async def _apply() -> tuple[int, int]:
    """The version before, and after."""
    with closing(await Server().connect(is_async=True)) as session:
        before = await schema.installed_version(session)
        await schema.migrate(session)
        return before, await schema.installed_version(session)
