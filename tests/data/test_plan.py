import random
from collections import Counter

import pytest

from torchkiln.data.plan import Plan, Step, echoed_length


@pytest.mark.parametrize("seed", range(40))
def test_uses_sizes_and_lengths_are_exact_and_copies_never_meet(seed):
    rng = random.Random(seed)
    factor, held = rng.choice([1, 1.1, 1.5, 2, 2.75, 3, 7]), rng.choice([0, 3, 20, 1000])
    batches = [(rng.choice("aab"), rng.choice([1, 3, 8, 8, 8])) for _ in range(rng.randint(1, 30))]
    plan, drawn, sizes = Plan([seed]), [], Counter()
    for number, (kind, rows) in enumerate(batches):
        uses = plan.count_uses(factor, len(batches))
        plan.add(Step(kind, rows, rows, 1), [(kind, number, row) for row in range(rows)], uses)
        sizes[rows] += uses
        while len(plan.steps) > (held if number + 1 < len(batches) else 0):
            drawn.append(plan.draw())

    assert len(drawn) == echoed_length(factor, len(batches))
    assert Counter(len(items) for _, items in drawn) == sizes
    assert all(len(set(items)) == len(items) and {item[0] for item in items} == {step.kind} for step, items in drawn)
    counts = Counter(item for _, items in drawn for item in items)
    assert len(counts) == sum(rows for _, rows in batches)
    assert all(abs(count - factor) < 1 for count in counts.values())
    assert (plan.examples, plan.nbytes, list(plan.kinds)) == (0, 0, [])


def test_a_factor_is_read_as_the_decimal_that_was_typed():
    assert [echoed_length(factor, 10) for factor in (1.1, 1.15, 2.3, 4 / 3)] == [11, 12, 23, 13]


def test_a_fractional_factor_favours_other_batches_in_other_epochs():
    plans = [Plan([0, epoch]) for epoch in range(10)]
    assert {tuple(plan.count_uses(1.5, 4) for _ in range(4)) for plan in plans} == {(1, 2, 1, 2), (2, 1, 2, 1)}
