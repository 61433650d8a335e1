import shutil

import pytest

from demo.__main__ import open_accounts
from demo.provider import running_provider
from tests.project import ROOT


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider


def test_a_charge_the_nightly_fees_and_the_export(provider, served, url, sql):
    for name in ("activities", "workflows"):
        shutil.copytree(ROOT / name, served.folder / name)
    shutil.copy(ROOT / "settings.toml", served.folder)
    open_accounts(url)
    served.worker()
    for arguments in [
        ("charge", '{"id": 1, "customer_id": 1, "cents": 100}'),
        ("fees",),
        ("export_customers",),
    ]:
        result = served.run("run", *arguments, "--wait")
        assert result.returncode == 0, result.stderr
    assert list(provider.payments.values()) == [{"order_id": 1, "cents": 100}]
    [export] = (served.folder / "exports").iterdir()
    assert export.read_text().split() == ["customer_id,cents", "1,9895", "2,9999", "3,9999"]
