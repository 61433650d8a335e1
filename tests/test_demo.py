import sys

import pytest

from demo.__main__ import audit, open_accounts
from tests.project import ROOT


@pytest.mark.slow
def test_the_demo_passes(project):
    project.folder = ROOT
    result = project.run("-m", "demo", command=[sys.executable], timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "retry.scheduled" in result.stdout
    assert "breaker.opened" in result.stdout
    assert "All 6 orders were charged, once each" in result.stdout
    assert "PASSED   charge, under 4 of the faults" in result.stdout


def test_the_audit_notices_unpaid_orders(url, monkeypatch):
    monkeypatch.chdir(ROOT)
    open_accounts(url)
    assert "order 1 has the entries []" in audit(url)
