"""Limits that several processes share."""

import sys
import time

import pytest
from psycopg import OperationalError

from resilience import configure
from resilience.postgres import limits
from resilience.postgres.limits import SharedLimits
from tests.waiting import until


@pytest.fixture
def processes(url):
    configure(postgres={"url": url})
    return SharedLimits(), SharedLimits()


def takes(process, holder, size=1):
    return process.take_place("payments", size, holder).result(10)


def test_a_place_is_taken_once_and_goes_to_the_process_that_has_waited(processes):
    first, second = processes
    assert [takes(first, "a", 2), takes(second, "b", 2), takes(first, "c", 2)] == [
        True,
        True,
        False,
    ]
    began = time.monotonic()
    until(lambda: takes(first, "c", 2) or time.monotonic() - began > 0.7)
    second.release_place("payments", "b")
    assert [takes(second, "d", 2), takes(first, "c", 2)] == [False, True]
    first.release_place("payments", "a")
    first.release_place("payments", "c")


def test_turns_are_spaced_over_all_processes(processes):
    first, second = processes
    booked = [each.book_turns("payments", 10, 2, 30).result(10) for each in (first, second, first)]
    assert [is_booked for is_booked, _ in booked] == [True, True, False]
    assert [round(at - booked[0][1]) for _, at in booked] == [0, 20, 40]


def test_a_live_holder_keeps_its_place_and_a_dead_ones_is_freed_and_its_row_pruned(
    processes, served, sql, monkeypatch
):
    served.write(
        "hold.py",
        """
        import time
        from resilience.postgres import limits

        limits.LEASE, limits.RENEW_EVERY = 1, 0.1
        limits._RENEW = limits._RENEW.replace("+ 15", "+ 1").replace("+ 30", "+ 2")
        print(limits.SharedLimits().take_place("payments", 1, "theirs").result(), flush=True)
        time.sleep(60)
        """,
    )
    monkeypatch.setattr(limits, "LEASE", 1)
    holder = served.start("hold.py", command=[sys.executable])
    until(lambda: "True" in holder.output)
    began = time.monotonic()
    until(lambda: takes(processes[0], "ours") or time.monotonic() - began > 2)
    assert not takes(processes[0], "ours")
    holder.kill()
    until(lambda: takes(processes[0], "ours"))
    processes[0].release_place("payments", "ours")
    until(
        lambda: (
            sql("UPDATE resilience.limits SET keep_until = 0") or not sql("TABLE resilience.limits")
        ),
        40,
    )


def test_a_place_outlives_a_restart_and_one_that_ended_meanwhile_is_released(processes, stack):
    first, second = processes
    assert takes(first, "a", 2) and takes(first, "b", 2)
    stack.postgres.crash()
    first.release_place("payments", "a")
    with pytest.raises(OperationalError):
        takes(first, "c", 2)
    stack.postgres.start()
    until(lambda: takes(second, "d", 2))
    assert not takes(second, "e", 2)
    first.release_place("payments", "b")
    second.release_place("payments", "d")
