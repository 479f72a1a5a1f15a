"""Which setting `compress` tries next."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse_layers.compression.costs import Curve
from sparse_layers.compression.plan import (
    GroupOptions,
    LayerOptions,
    Options,
    Setting,
    Way,
    first_trial,
    next_trial,
)
from sparse_layers.patterns.channel_groups import ChannelGroup

# Each costs twice as much as the one before, and takes 5% less time.
LINE = [Setting({}, {}, 2.0**index, 0.95**index) for index in range(20)]
WAYS = [Way(0, False, 4), Way(0, True, 2), Way(0.5, True, 1.2), Way(0.8, True, 0.7)]
GROUP, COUNTS = ChannelGroup(8), np.array([8, 6, 4, 2])


def two_layers(first, second, channel):
    """Two layers with these gains, and between them a group whose cuts cost as much as given."""
    curves = {"first": Curve(first, (0.5,), (0.25,)), "second": Curve(second, (0.5,), (0.25,))}
    layers = {k: LayerOptions(WAYS, c, 1e-4 * c.gain, [{GROUP: 1 / 8}]) for k, c in curves.items()}
    return Options(layers, {GROUP: GroupOptions(COUNTS, channel * (8.0 - COUNTS) ** 2)}, 1)


def test_the_gains_of_channels_and_blocks_multiply():
    setting = two_layers(1, 1, 1).setting({"first": WAYS[1], "second": WAYS[2]}, {GROUP: 4})

    assert setting.seconds == pytest.approx(1 + (2 + 1.2) / 2)
    assert setting.cost == pytest.approx(16 + 2e-4 + 0.75**4 - 0.5**4)


@given(*[st.floats(-3, 0).map(lambda power: 10**power)] * 3)
def test_no_other_choice_beats_a_setting_on_the_line(first, second, channel):
    options = two_layers(first, second, channel)
    choices = product(WAYS, WAYS, COUNTS)
    others = [options.setting({"first": a, "second": b}, {GROUP: n}) for a, b, n in choices]

    line = options.line()

    assert (line[0].seconds, line[-1].seconds) == pytest.approx((9, 1 + 1.4 / 4))
    for setting, other in product(line, others):
        assert other.seconds > setting.seconds - 1e-9 or other.cost > setting.cost * (1 - 1e-9)


def test_the_first_trial_is_the_nearest_to_a_cost():
    assert [first_trial(LINE, cost) for cost in (1e-9, 33, 1e9)] == [1, 5, 19]


def test_nothing_is_tried_for_a_gain_within_the_noise():
    assert first_trial([LINE[0], Setting({}, {}, 2, 0.99)], 2) is None


@pytest.mark.parametrize(
    ("drops", "expected"),
    [
        ({8: 0.005}, 9),  # twice the cost is allowed
        ({8: 1e-9}, 10),  # but never over five times
        ({8: 0.08}, 5),
        ({8: float("inf")}, 1),
        ({4: 0.001, 12: 0.1}, 8),  # halfway between
        ({4: 0.001, 6: 0.1, 12: 0.1}, 5),
        ({4: 0.1, 8: 0.005}, 9),  # a trial that holds outranks a milder one that failed
        ({8: 0.005, 9: 0.02}, None),
        ({19: 0.0}, None),
        ({1: 0.5}, None),
    ],
)
def test_the_next_trial_aims_at_the_allowed_drop(drops, expected):
    assert next_trial(LINE, drops, 0.01, 1) == expected


@given(st.floats(0.3, 2), st.floats(1.1, 18.9), st.integers(1, 19))
def test_trials_end_at_the_fastest_setting_that_holds(power, border, first):
    drops, index = {}, first
    while index is not None:
        assert index not in drops
        drops[index] = 0.01 * 2 ** (power * (index - border))
        index = next_trial(LINE, drops, 0.01, 0.85)

    assert max(index for index, drop in drops.items() if drop <= 0.01) == int(border + 1e-12)
