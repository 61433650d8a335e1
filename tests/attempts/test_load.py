"""How one job's limit follows the event loop's lag."""

from resilience.attempts.load import FIRST_LIMIT, JobLimit, Reading


def filled(limit):
    while limit.try_acquire("job"):
        pass
    return limit


def test_a_job_that_only_waits_doubles_its_limit_even_while_the_loop_is_late():
    limit = JobLimit()
    for at in range(3):
        filled(limit).adjust(Reading(at, 0.5, False), uses_cpu=False)
    assert limit.limit == 8 * FIRST_LIMIT


def test_a_job_that_makes_the_loop_late_is_halved_and_then_rises_by_one():
    limit = filled(JobLimit())
    limit.adjust(Reading(0, 0.1, False), uses_cpu=True)
    assert limit.limit == FIRST_LIMIT // 2
    limit.adjust(Reading(1, 0, False), uses_cpu=True)
    assert limit.limit == FIRST_LIMIT // 2
    limit.adjust(Reading(2, 0, True), uses_cpu=True)
    assert limit.limit == FIRST_LIMIT // 2 + 1


def test_after_one_body_has_blocked_the_loop_the_next_waits_a_fifth_as_long():
    limit = JobLimit()
    limit.adjust(Reading(0, 10, False), uses_cpu=True)
    limit.adjust(Reading(1.9, 0, True), uses_cpu=False)
    assert limit.limit == 0
    limit.adjust(Reading(2.1, 0, True), uses_cpu=False)
    assert limit.limit == 1
