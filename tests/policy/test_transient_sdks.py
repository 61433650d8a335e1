"""Real SDKs, none of which we know by name, against mocks on loopback with their own retries off."""

import os
import smtplib
import socket
import socketserver
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from psycopg.conninfo import conninfo_to_dict

from resilience import Transient, is_transient
from resilience.policy.faults import retry_after, service_fault
from tests.provider import HANG_UP, Provider

QUESTION = {"model": "any", "messages": [{"role": "user", "content": "hello"}]}


def openai(url):
    import openai

    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        client.chat.completions.create(**QUESTION)


def anthropic(url):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=20) as client:
        client.messages.create(max_tokens=5, **QUESTION)


def stripe(url):
    import stripe

    client = stripe.StripeClient("sk_none", base_addresses={"api": url}, max_network_retries=0)
    client.v1.charges.create({"amount": 5})


def boto3(url):
    import boto3
    from botocore.config import Config

    login = {"aws_access_key_id": "none", "aws_secret_access_key": "none", "region_name": "none"}
    once = Config(retries={"total_max_attempts": 1})
    boto3.client("dynamodb", endpoint_url=url, config=once, **login).list_tables()


def azure(url):
    from azure.core import PipelineClient
    from azure.core.rest import HttpRequest

    with PipelineClient(url, policies=[]) as client:
        client.send_request(HttpRequest("GET", url)).raise_for_status()


def google(url):
    import requests
    from google.api_core.exceptions import from_http_response

    raise from_http_response(requests.get(url))


def httpx(url):
    import httpx

    httpx.get(url).raise_for_status()


def standard_library(url):
    urllib.request.urlopen(url).close()


SDKS = [openai, anthropic, stripe, boto3, azure, google, httpx, standard_library]


@pytest.fixture
def provider(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("AWS_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Provider() as provider:
        yield provider


def verdict(call, *arguments):
    with pytest.raises(Exception) as raised:
        call(*arguments)
    return is_transient(raised.value), service_fault(raised.value), retry_after(raised.value)


def refusal(status, code="other", headers=()):
    return (
        status,
        dict(headers),
        {"__type": code, "error": {"type": code, "code": code, "message": "no"}},
    )


@pytest.mark.parametrize("sdk", SDKS)
def test_a_status_and_its_retry_after_are_found(provider, sdk):
    expected = {
        "429": (refusal(429, headers={"Retry-After": "7"}), (True, "throttled", 7)),
        "503": (refusal(503), (True, "unavailable", None)),
        "522": (refusal(522), (True, "unavailable", None)),
        "500": (refusal(500), (True, None, None)),
        "hang up": (HANG_UP, (True, "unavailable", None)),
        **{status: (refusal(status), (False, "answered", None)) for status in (400, 401, 402, 404)},
    }
    found = {}
    for name, (provider.answer, _) in expected.items():
        found[name] = verdict(sdk, provider.url)
    assert found == {name: wanted for name, (_, wanted) in expected.items()}


@pytest.mark.parametrize("sdk", SDKS)
def test_a_refused_connection_is_an_outage_and_a_bad_url_is_a_bug(provider, sdk):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        assert verdict(sdk, f"http://127.0.0.1:{port}") == (True, "unavailable", None)
        assert verdict(sdk, f"htp://127.0.0.1:{port}")[0] is False


@pytest.mark.parametrize(
    ("sdk", "answer", "transient"),
    [
        (openai, refusal(429, "insufficient_quota"), False),
        (httpx, refusal(429, "insufficient_quota"), False),
        (anthropic, refusal(529, "overloaded_error"), True),
        (boto3, refusal(400, "ThrottlingException"), True),
        (boto3, refusal(400, "ProvisionedThroughputExceededException"), True),
        (boto3, refusal(400, "AccessDeniedException"), False),
        (stripe, refusal(402, "card_error"), False),
        (stripe, refusal(409, "idempotency_key_in_use"), True),
        (stripe, refusal(500, "api_error", {"Stripe-Should-Retry": "false"}), False),
        (google, (403, {}, {"error": {"errors": [{"reason": "userRateLimitExceeded"}]}}), True),
        (google, (403, {}, {"error": {"errors": [{"reason": "dailyLimitExceeded"}]}}), False),
        (httpx, refusal(403, headers={"X-RateLimit-Remaining": "0"}), True),
    ],
)
def test_a_code_counts_for_more_than_a_status(provider, sdk, answer, transient):
    provider.answer = answer
    assert verdict(sdk, provider.url)[0] is transient


def test_rpc_statuses():
    import grpc

    def answer(request, context):
        context.abort(grpc.StatusCode[request.decode()], "no")

    methods = {"Call": grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Any", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/Any/Call")
        names = ("UNAVAILABLE", "RESOURCE_EXHAUSTED", "ABORTED", "UNAUTHENTICATED")
        found = [verdict(call, name.encode())[:2] for name in names]
    server.stop(0)
    assert found == [(True, "unavailable"), (True, "throttled"), (True, None), (False, "answered")]


@pytest.mark.parametrize(
    ("step", "reply", "expected"),
    [
        ("HELLO", "421 busy", (True, "unavailable")),
        ("MAIL", "", (True, "unavailable")),
        ("RCPT", "451 greylisted", (True, "answered")),
        ("RCPT", "550 unknown", (False, "answered")),
        ("MAIL", "503 out of order", (False, "answered")),
    ],
)
def test_smtp_replies(step, reply, expected):
    class Mail(socketserver.StreamRequestHandler):
        def handle(self):
            now = "HELLO"
            while now and (
                line := reply if now == step else "220 hi" if now == "HELLO" else "250 ok"
            ):
                self.wfile.write(f"{line}\r\n".encode())
                now = self.rfile.readline()[:4].decode().upper()

    def send():
        mail = smtplib.SMTP(*server.server_address, local_hostname="shop.test", timeout=20)
        with closing(mail):
            mail.sendmail("shop@shop.test", ["ada@shop.test"], "Thank you.")

    with socketserver.TCPServer(("127.0.0.1", 0), Mail) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert verdict(send)[:2] == expected


@pytest.mark.parametrize(("state", "transient"), [("40001", True), ("23505", False)])
def test_the_sqlstate_of_a_driver_that_we_do_not_know(url, state, transient):
    import pg8000.native

    parts = conninfo_to_dict(url)
    connection = pg8000.native.Connection(
        parts["user"], parts["host"], parts["dbname"], int(parts["port"]), parts["password"]
    )
    with closing(connection):
        assert (
            verdict(connection.run, f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$")[0] is transient
        )


def test_an_applications_own_errors_are_not_taken_for_a_services():
    class ShopError(Exception):
        status_code = 503

    class PaymentTimeout(Exception): ...

    class Numbered(Exception):
        def __init__(self):
            self.code = 503

    def buggy():
        try:
            raise ConnectionError
        except ConnectionError:
            {}["bug"]

    assert not any(is_transient(kind()) for kind in (ShopError, PaymentTimeout, Numbered))
    assert (verdict(buggy)[:2], service_fault(Transient())) == ((False, None), None)
