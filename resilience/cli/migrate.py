"""`resilience migrate`."""

from contextlib import closing
from typing import Annotated

import typer

from resilience.cli.exits import reporting
from resilience.cli.output import AsJson, print_json


def migrate(
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and run nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make or update our tables, in the schema `resilience`."""
    import asyncio

    from resilience.postgres import schema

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
    from resilience.postgres import schema
    from resilience.postgres.connecting import Server

    with closing(await Server().connect(is_async=True)) as session:
        before = await schema.installed_version(session)
        await schema.migrate(session)
        return before, await schema.installed_version(session)
