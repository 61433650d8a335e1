import sys

import pytest

from chaos.faults import FAULTS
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
def test_the_run_fails_without_receipts_keys_and_limits(project):
    faults = "--faults 2 --only drop_commit_replies lose_provider_replies"
    result = chaos(project, f"--unprotected --jobs 40 {faults}")
    assert result.returncode == 1
    for problem in ("committed twice", "several idempotency keys", "rate limit", "calls at once"):
        assert problem in result.stdout, result.stdout + result.stderr
