"""A value is read back as it was given, or refused; and equal values have one identity."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, SecretStr, create_model

from resilience._internal.codec import PLAIN, codec_for


class Charge(BaseModel):
    cents: int


class Credit(BaseModel):
    cents: int


class Refund(Charge):
    reason: str


class Color(StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int


class Private(BaseModel):
    _dry_run: bool = False


@dataclass
class Loose:
    price: float
    tags: list[str] = field(default_factory=list)
    id: UUID | None = None


def model(annotation, default=...):
    return create_model("Model", x=(annotation, default))


def dry_run():
    private = Private()
    private._dry_run = True
    return private


Doubled = Annotated[int, AfterValidator(lambda n: 2 * n)]
Generated = model(UUID, Field(default_factory=uuid4))
FOLDED = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    "value",
    [
        model(bool, Field(False, serialization_alias="dryRun"))(x=True),
        model(bool, Field(False, alias="dryRun"))(dryRun=True),
        model(float | None)(x=math.inf),
        model(HttpUrl)(x="https://example.invalid/a"),
        model(Decimal)(x="1.10"),
        model(set[str])(x={"a", "b"}),
        model(dict[int, tuple[date, Color]])(x={2: (date(2027, 1, 2), Color.RED)}),
        model(Charge | Credit)(x=Charge(cents=1)),
        Generated(),
        Point(1),
        b"\xff",
        2**70,
        timedelta(days=-1, microseconds=1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_json_can_carry_arrives(value):
    codec = codec_for(type(value))
    assert codec.decode(codec.encode(value)) == value


@pytest.mark.parametrize(
    ("annotation", "value", "arrives"),
    [
        (Charge, {"cents": 5}, Charge(cents=5)),
        (list[Charge], (Charge(cents=1), {"cents": 2}), [Charge(cents=1), Charge(cents=2)]),
        (list[int], iter([1, 2]), [1, 2]),
        (float, 5, 5.0),
        (Decimal, "1.10", Decimal("1.10")),
        (date, "2027-01-02", date(2027, 1, 2)),
        (Doubled, 5, 10),
        (Loose, Loose(5, ("a",), str(UUID(int=1))), Loose(5.0, ["a"], UUID(int=1))),
        (Sequence[int], (1,), [1]),
        (dict[str, Any], defaultdict(list, a=[1]), {"a": [1]}),
        (datetime, FOLDED, FOLDED.astimezone(UTC)),
    ],
)
def test_a_value_may_stand_for_what_validation_makes_of_it(annotation, value, arrives):
    codec = codec_for(annotation)
    assert codec.decode(codec.encode(value)) == arrives


def test_defaults_and_iterables_are_not_refused():
    untouched = model(Sequence[str], ())
    assert codec_for(untouched).encode(untouched()) == '{"x":[]}'
    assert codec_for(Generated).encode({}) == "{}"
    assert codec_for(Iterable[int]).encode([1]) == "[1]"
    assert codec_for(float).encode(math.nan) == "NaN"


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (Charge | Credit, Credit(cents=5), "Credit would arrive as Charge"),
        (Charge, Credit(cents=5), "Credit would arrive as Charge"),
        (dict[str, list[Charge]], {"a": [Refund(cents=1, reason="")]}, "a.0 would change"),
        (str | bytes, b"hello", "bytes would arrive as str"),
        (str | date, date(2027, 1, 2), "date would arrive as str"),
        (dict[str, Any], {"due": Decimal(1)}, "due would change"),
        (Any, (1, 2), "tuple would arrive as list"),
        (Any, {1: 2}, "other keys"),
        (Any, Color.RED, "Color would arrive as str"),
        (Private, dry_run(), "_dry_run is private"),
        (None, model(Doubled)(x=5), "x would arrive with another value"),
        (None, model(int, Field(0, exclude=True))(x=5), "x would arrive with another value"),
        (None, model(SecretStr)(x="hunter2"), "x is a secret"),
    ],
)
def test_a_value_that_would_change_is_refused_by_its_field(annotation, value, words):
    with pytest.raises(ValueError, match=words):
        codec_for(annotation or type(value)).encode(value)


@pytest.mark.parametrize(
    "value",
    [[SecretStr("s")], frozendict(a=SecretStr("s")), {1: 0, "1": 0}, {"a": model(Doubled)(x=5)}],
)
def test_plain_json_loses_nothing_that_a_reader_could_not_restore(value):
    assert PLAIN.encode([Charge(cents=1), date(2027, 1, 2)]) == '[{"cents":1},"2027-01-02"]'
    with pytest.raises(ValueError):
        PLAIN.encode(value)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_plain_data_is_never_refused(value):
    assert codec_for(Any).decode(codec_for(Any).encode(value)) == value


@pytest.mark.parametrize(
    ("annotation", "one", "same", "other"),
    [
        (set[str], '["a","b"]', '["b", "a"]', '["a"]'),
        (dict[str, int], '{"a":1,"b":2}', '{"b":2,"a":1}', '{"a":2,"b":1}'),
        (Decimal, '"1.50"', "1.5", '"15"'),
        (Decimal, '"100"', '"1E+2"', f'"100.{"0" * 40}1"'),
        (
            datetime,
            '"2027-01-02T12:00:00Z"',
            '"2027-01-02T13:00:00+01:00"',
            '"2027-01-02T12:00:00"',
        ),
        (Any, "1", "1.0", "true"),
        (Loose, '{"price":1}', '{"tags":[],"price":1.0,"id":null}', '{"price":1,"tags":["a"]}'),
        (Generated, "{}", "{ }", f'{{"x":"{UUID(int=1)}"}}'),
    ],
)
def test_equal_values_have_one_identity(annotation, one, same, other):
    identity = codec_for(annotation).identity
    assert identity(one) == identity(same) != identity(other)


def test_identity_is_a_stored_format():
    class Order(BaseModel):
        z: set[int]
        at: datetime
        entry: Charge | Refund
        price: Decimal
        note: str = ""

    at = datetime(2027, 1, 2, 1, tzinfo=timezone(timedelta(hours=1)))
    order = Order(z={10, 9}, at=at, entry=Refund(cents=1, reason="é"), price="2.50")
    assert codec_for(Order).identity(order.model_dump_json()) == (
        '{"at":"2027-01-02T00:00:00Z","entry":Refund{"cents":1,"reason":"é"},"price":2.5,"z":[10,9]}'
    )


def test_a_none_that_was_not_given_stays_unset():
    patch = create_model("Patch", name=(str | None, None), email=(str | None, None), v=(int, 1))
    codec = codec_for(dict[str, list[patch]])
    assert codec.encode_as_given({"a": [patch(name=None)]}) == '{"a":[{"name":null,"v":1}]}'


def test_a_json_number_keeps_its_digits_for_a_decimal():
    text = '["0.1234567890123456789", 12345678901234567.89, 0.1234567890123456789]'
    assert codec_for(tuple[str, Decimal, float]).decode(text) == (
        "0.1234567890123456789",
        Decimal("12345678901234567.89"),
        0.1234567890123456789,
    )
