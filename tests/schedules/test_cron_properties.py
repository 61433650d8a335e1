"""Random expressions, each built beside a day-by-day reading that shares no code with `Cron`."""

import datetime as dt
import random
import time
from contextlib import suppress
from itertools import product

import pytest

from resilience.schedules.cron import Cron
from resilience.schedules.spec import to_spec
from tests.schedules.matching import on_server, ours

START, END = (
    dt.datetime(2031, 1, 1, tzinfo=dt.UTC),
    dt.datetime(2032, 12, 31, 23, 59, 59, tzinfo=dt.UTC),
)
DATES = [START.date() + dt.timedelta(n) for n in range(731)]
MONTHS = [
    [date for date in DATES if (date.year, date.month) == (y, m)]
    for y in (2031, 2032)
    for m in range(1, 13)
]


def plain(rng, low, high):
    first, last, step = rng.randint(low, high), rng.randint(low, high), rng.randint(1, 4)
    walk = [first]
    while walk[-1] != last:
        walk.append(low if walk[-1] == high else walk[-1] + 1)
    return rng.choice(
        [
            ("*", range(low, high + 1)),
            (f"{first},{last}", {first, last}),
            (f"{first}/{step}", range(first, high + 1, step)),
            (f"{first}-{last}/{step}", walk[::step]),
        ]
    )


def day_fields(rng):
    """The two day fields, and a function that picks their dates out of a month."""
    n, weekday, nth = rng.randint(1, 30), rng.randint(1, 7), rng.randint(1, 5)
    (day_text, days), (weekday_text, weekdays) = plain(rng, 1, 31), plain(rng, 1, 7)

    def falling_on(month, wanted):
        return [date for date in month if int(date.strftime("%w")) + 1 in wanted]

    def nearest_workday(month, dates):
        workdays = falling_on(month, range(2, 7))
        return [min(workdays, key=lambda workday: abs(workday - date)) for date in dates]

    return rng.choice(
        [
            (day_text, "?", lambda month: [date for date in month if date.day in days]),
            ("L", "?", lambda month: month[-1:]),
            (f"L-{n}", "?", lambda month: month[::-1][n : n + 1]),
            (f"L-{n}W", "?", lambda month: nearest_workday(month, month[::-1][n : n + 1])),
            (f"{n + 1}W", "?", lambda month: nearest_workday(month, month[n : n + 1])),
            ("LW", "?", lambda month: falling_on(month, range(2, 7))[-1:]),
            ("?", weekday_text, lambda month: falling_on(month, weekdays)),
            ("?", f"{weekday}L", lambda month: falling_on(month, [weekday])[-1:]),
            ("?", f"{weekday}#{nth}", lambda month: falling_on(month, [weekday])[nth - 1 : nth]),
        ]
    )


def examples(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        (day, weekday, pick), (month_text, months) = day_fields(rng), plain(rng, 1, 12)
        second, minute, hour = rng.randrange(60), rng.randrange(60), rng.randrange(24)
        clock = dt.time(hour, minute, second, tzinfo=dt.UTC)
        dates = [date for month in MONTHS if month[0].month in months for date in pick(month)]
        text = f"{second} {minute} {hour} {day} {month_text} {weekday} 2031-2032"
        yield text, [dt.datetime.combine(date, clock) for date in dates]


def test_firings_match_a_brute_force_reading():
    for text, expected in examples(seed=1, count=400):
        if expected:
            assert ours(Cron(text).timetable, START, END) == expected, text
        else:
            with pytest.raises(ValueError, match="never fires"):
                Cron(text)


async def test_the_server_matches_a_brute_force_reading(client):
    for text, expected in examples(seed=2, count=40):
        if expected:
            theirs = await on_server(client, Cron(text).timetable, 2031)
            assert await theirs(START, END) == expected, text


def test_any_text_gives_a_value_or_a_value_error_quickly():
    rng = random.Random(3)
    pieces = [*"*?/-,#LW@_ 0125²\0", "31", "FEB", "MON", "2099", "9" * 900, "9" * 5000]
    for text, _ in product(["* * * * *", "0 0 0 1 * ?", "0 0 0 ? * 1 *", "@daily"], range(1000)):
        words = text.split()
        words[rng.randrange(len(words))] = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        started, cron = time.process_time(), None
        with suppress(ValueError):
            cron = Cron(" ".join(words), "Europe/Berlin")
        if cron:
            cron.next_after(START)
            to_spec(cron.timetable, 2031)
        assert time.process_time() - started < 1, words
