import sys
from types import SimpleNamespace

import psycopg
import pytest

from chaos.cluster import CONCURRENCY, HERE, RATE
from chaos.faults import FAULTS
from chaos.provider import Call
from chaos.verdict import violations
from resilience.postgres import schema
from tests.project import ROOT


def chaos(project, options):
    project.folder = ROOT
    return project.run("-m", "chaos", *options.split(), command=[sys.executable], timeout=400)


@pytest.mark.timeout(420)
@pytest.mark.slow
def test_every_invariant_holds_under_each_fault(project):
    result = chaos(project, f"--jobs 100 --faults {len(FAULTS)}")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.timeout(420)
@pytest.mark.slow
def test_the_run_fails_without_receipts_and_keys(project):
    faults = "--faults 2 --only drop_commit_replies lose_provider_replies"
    result = chaos(project, f"--unprotected --jobs 40 {faults}")
    assert result.returncode == 1
    for problem in ("committed twice", "several idempotency keys"):
        assert problem in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("excess", [0, 1])
def test_one_call_over_a_limit_is_found(url, sql, excess):
    sql((HERE / "schema.sql").read_text() + schema.script())
    at_once = [Call(f"a{n}", "tenant", f"a{n}", 5, 6, True) for n in range(CONCURRENCY + excess)]
    in_a_second = [Call(f"b{n}", None, f"b{n}", n / 100, 1, True) for n in range(2 * RATE + excess)]
    cluster = SimpleNamespace(
        sql=sql,
        connect=lambda: psycopg.connect(url, autocommit=True),
        provider=SimpleNamespace(calls=at_once + in_a_second),
    )
    assert len([problem for problem in violations(cluster) if "limit" in problem]) == 2 * excess
