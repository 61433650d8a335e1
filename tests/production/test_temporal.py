import asyncio
import ssl
from contextlib import suppress

import pytest
import trustme

from resilience.devserver import temporal_server
from resilience.testing import LocalStack
from tests.production.application import check_it_runs

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module")
def stack():
    """Temporal with none of the dynamic configuration that makes ours quick."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(temporal_server, "_DYNAMIC_CONFIG", ())
        with LocalStack() as stack:
            yield stack


@pytest.fixture
async def secured(served, stack):
    """The dev server has no TLS of its own, so a proxy ends it, and demands a client certificate."""
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=pem(authority.cert_pem))
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    authority.issue_cert("temporal.test").configure_cert(context)

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", stack.temporal.port)
        await asyncio.gather(pipe(reader, requests), pipe(answers, writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    ours = authority.issue_cert("worker.test")
    served.write("ca.pem", pem(authority.cert_pem))
    served.write("client.pem", pem(ours.cert_chain_pems[0]))
    served.write("client.key", pem(ours.private_key_pem))
    del served.environment["RESILIENCE_TEMPORAL__ADDRESS"]
    served.environment |= {
        "TEMPORAL_ADDRESS": f"127.0.0.1:{server.sockets[0].getsockname()[1]}",
        "TEMPORAL_TLS_SERVER_NAME": "temporal.test",
        "TEMPORAL_TLS_SERVER_CA_CERT_PATH": "ca.pem",
        "TEMPORAL_TLS_CLIENT_CERT_PATH": "client.pem",
        "TEMPORAL_TLS_CLIENT_KEY_PATH": "client.key",
    }
    yield served
    server.close()


def pem(blob):
    return blob.bytes().decode()


async def pipe(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()


def test_a_server_with_its_default_configuration(served, rows):
    check_it_runs(served, rows)


async def test_a_server_behind_mutual_tls(secured, rows):
    await asyncio.to_thread(check_it_runs, secured, rows)


@pytest.mark.parametrize("command", ["worker", "status some-id"])
async def test_a_server_that_is_not_trusted_is_refused_with_the_reason(secured, command):
    secured.write("activities.py", "from resilience import job\n@job\ndef ping() -> None: ...")
    secured.write("ca.pem", pem(trustme.CA().cert_pem))
    refused = await asyncio.to_thread(secured.run, *command.split(), timeout=30)
    assert refused.returncode != 0
    assert "InvalidCertificate" in refused.stderr
    assert "Traceback" not in refused.stderr
