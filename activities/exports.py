"""A weekly file of customers' balances."""

import tempfile
from pathlib import Path

from psycopg import Connection

from resilience import JobContext, job, schedule


@schedule(cron="0 0 6 ? * MON", timezone="Europe/Berlin", parameters={"folder": "exports"})
@job(name="export_customers", exclusive=True)
class CustomerExport:
    """Write customers.csv. An attempt that fails leaves no half of a file."""

    draft: Path | None = None

    def init(self, context: JobContext) -> None:
        self.folder = Path(context.parameters.get("folder", "exports"))
        self.folder.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".draft", delete=False) as file:
            self.draft = Path(file.name)

    def invoke(self, db: Connection) -> Path:
        assert self.draft
        query = "COPY (TABLE accounts ORDER BY customer_id) TO STDOUT (FORMAT csv, HEADER)"
        with db.cursor().copy(query) as rows, self.draft.open("wb") as file:
            file.writelines(rows)
        return self.draft.replace(self.folder / "customers.csv")

    def finish(self) -> None:
        if self.draft:
            self.draft.unlink(missing_ok=True)
