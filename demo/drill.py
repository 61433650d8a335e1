"""The demo's last act: `resilience drill` on the job `charge`."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ACCOUNTS = "INSERT INTO accounts SELECT generate_series(1, 3), 10000;"
CHECKS = (
    "SELECT count(*) = 8 AND count(DISTINCT reference) = 8 FROM ledger",
    "SELECT * FROM accounts a"
    " WHERE cents <> 10000 + (SELECT sum(cents) FROM ledger WHERE customer_id = a.customer_id)",
)


def drill_charge() -> int:
    with tempfile.TemporaryDirectory() as folder:
        setup = Path(folder, "books.sql")
        setup.write_text(Path("activities/schema.sql").read_text() + ACCOUNTS)
        command = ["resilience", "drill", "charge", "--inputs", "demo/orders.jsonl", "--local"]
        command += ["--setup", str(setup), *(word for sql in CHECKS for word in ("--check", sql))]
        print(f"\n$ {shlex.join(command)}", flush=True)
        return subprocess.call([sys.executable, "-m", *command])
