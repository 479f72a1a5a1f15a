"""Which setting `compress` tries next."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse_layers.compression.plan import Option, Setting, first_trial, next_trial, settings_for

# Each costs twice as much as the one before, and takes 5% less time.
LINE = [Setting({}, 2.0**index, 0.95**index) for index in range(20)]
OPTIONS = {
    "cheap": [Option(0.5, 2, 0.1), Option(0.9, 3, 1)],
    "dear": [Option(0.5, 1, 0.5), Option(0.9, 2, 9)],
}


def test_settings_add_the_cheapest_saving_first():
    settings = settings_for(OPTIONS, 10)

    sparsities = [[option.sparsity for option in each.options.values()] for each in settings]
    assert sparsities == [[0, 0], [0.5, 0], [0.5, 0.5], [0.9, 0.5], [0.9, 0.9]]
    assert [each.seconds for each in settings] == [10, 8, 7, 6, 5]
    assert [each.cost for each in settings] == pytest.approx([0, 0.1, 0.6, 1.5, 10])


def test_the_first_trial_saves_what_half_of_every_layer_would():
    assert first_trial(settings_for(OPTIONS, 10), OPTIONS) == 2


def test_nothing_is_tried_for_a_gain_within_the_noise():
    assert first_trial(settings_for(OPTIONS, 1000), OPTIONS) is None


@pytest.mark.parametrize(
    ("drops", "exponent", "expected"),
    [
        ({8: 0.005}, 1, 9),  # twice the cost is allowed
        ({8: 0.005}, 0.5, 10),  # and four times, if the drop grows as its root
        ({8: 1e-9}, 1, 10),  # but never over five times
        ({8: 0.08}, 1, 5),
        ({8: float("inf")}, 1, 1),
        ({4: 0.001, 12: 0.1}, 1, 8),  # halfway between, whatever the exponent
        ({4: 0.001, 12: 0.1}, 0.1, 8),
        ({4: 0.001, 6: 0.1, 12: 0.1}, 1, 5),
        ({4: 0.1, 8: 0.005}, 1, 9),  # a trial that holds outranks a milder one that failed
        ({8: 0.005, 9: 0.02}, 1, None),
        ({19: 0.0}, 1, None),
        ({1: 0.5}, 1, None),
    ],
)
def test_the_next_trial_aims_at_the_allowed_drop(drops, exponent, expected):
    assert next_trial(LINE, drops, 0.01, 1, exponent) == expected


@given(st.floats(0.3, 2), st.floats(1.1, 18.9), st.integers(1, 19))
def test_trials_end_at_the_fastest_setting_that_holds(power, border, first):
    drops, index = {}, first
    while index is not None:
        assert index not in drops
        drops[index] = 0.01 * 2 ** (power * (index - border))
        index = next_trial(LINE, drops, 0.01, 0.85, 1)

    assert max(index for index, drop in drops.items() if drop <= 0.01) == int(border + 1e-12)
