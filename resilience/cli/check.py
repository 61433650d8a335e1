"""`resilience check`."""

import typer

from resilience.cli.exits import FAILED, reporting
from resilience.cli.output import AsJson, print_json, print_rows


def check(as_json: AsJson = False) -> None:
    """Test the settings, the code, both servers, the schema and the pooler."""
    import asyncio

    from resilience.cli.checkup import check_code, check_servers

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
