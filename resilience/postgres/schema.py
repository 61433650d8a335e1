"""Our tables, and the numbered migrations that make them."""

from functools import cache
from importlib.resources import files

from resilience.errors import SetupError
from resilience.policy.faults import sqlstate
from resilience.postgres.keys import as_arguments
from resilience.postgres.link import Link

WITHOUT_LIMITS, WITH_LIMITS, WITH_LANES = 2, 3, 4
"""A resource's limits need the second. The third only makes the outbox faster."""

_PREAMBLE = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock({as_arguments("resilience.migrations")});

DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'resilience') THEN
        CREATE SCHEMA resilience;
    END IF;
    CREATE TABLE IF NOT EXISTS resilience.migrations (
        version int PRIMARY KEY,
        applied_at timestamptz NOT NULL DEFAULT now()
    );
END $$;
"""
_STEP = """
DO $migration$ BEGIN IF NOT EXISTS (SELECT FROM resilience.migrations WHERE version = {0}) THEN

{1}
INSERT INTO resilience.migrations (version) VALUES ({0});
END IF; END $migration$;
"""


@cache
def migrations() -> dict[int, str]:
    scripts = (files(__package__) / "migrations").iterdir()
    return dict(sorted((int(file.name[:4]), file.read_text(encoding="utf-8")) for file in scripts))


def script() -> str:
    """SQL that brings any version up to date, and is safe to run twice or side by side."""
    return _PREAMBLE + "".join(_STEP.format(*step) for step in migrations().items()) + "\nCOMMIT;"


async def installed_version(link: Link) -> int:
    if await link.fetch_alone("SELECT to_regclass('resilience.migrations')::text") is None:
        return 0
    return int(await link.fetch_alone("SELECT max(version) FROM resilience.migrations") or 0)


async def migrate(link: Link, needed: int | None = None) -> None:
    """Bring it up to date, unless it has the version that is `needed`.

    A newer schema is left alone: workers of two releases run side by side in a deploy.
    """
    try:
        if await installed_version(link) < (needed or max(migrations())):
            await link.run(script())
    except Exception as error:
        if sqlstate(error) != "42501":
            raise
        reason = str(error).partition("\n")[0]
        raise SetupError(
            f"this role can't set up the schema `resilience` ({reason}). "
            "Run `resilience migrate` as a role that can, and grant this one the use of it"
        ) from None
