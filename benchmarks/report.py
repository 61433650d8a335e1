"""Prints figures and ratios with their spread."""

from statistics import median


def spread(values):
    digits = 0 if median(values) >= 100 else 1 if median(values) >= 10 else 2
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def compare(title, unit, samples, ours="resilience"):
    """`samples` has each contender's figure in each round. Ratios are taken round by round."""
    print(f"\n{title}: {unit}, median (range) of {len(samples[ours])} rounds")
    for name, values in samples.items():
        ratios = [mine / theirs for mine, theirs in zip(samples[ours], values, strict=True)]
        ratio = "" if name == ours else f"ours / this = {spread(ratios)}"
        print(f"  {name:26} {spread(values):28} {ratio}", flush=True)


def in_turns(contenders, rounds):
    """Call each contender once a round, so that a drift in the machine's speed hits all alike."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return samples
