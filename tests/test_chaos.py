import sys

import pytest

from tests.project import ROOT


def chaos(project, *options):
    project.folder = ROOT
    return project.run("-m", "chaos", *options, command=[sys.executable], timeout=400)


@pytest.mark.timeout(420)
def test_every_invariant_holds_under_each_fault(project):
    result = chaos(project, "--jobs", "100", "--faults", "10")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_run_fails_without_receipts(project):
    result = chaos(
        project,
        "--jobs",
        "20",
        "--faults",
        "2",
        "--only",
        "drop_commit_replies",
        "--without-receipts",
    )
    assert result.returncode == 1
    assert "Work was committed twice" in result.stdout
