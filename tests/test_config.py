"""`from_config`: a YAML block as the keywords of `sparsify`."""

import copy

import pytest
import yaml
from helpers import MLP, mask_of
from hypothesis import given
from hypothesis import strategies as st

import sparse_layers as sl


def read(text, **options):
    return sl.from_config(yaml.safe_load(text), **options)


def test_a_whole_configuration_gives_the_keywords_of_its_block():
    config = yaml.safe_load("""
        epoch: 3
        Sparsity:
          pattern: {type: Block, sparsity: 80%, shape: [1, 4]}
          schedule: {type: Gradual, begin: 0.1, end: 60%, every: 50}
          exclude: [head]
          include:
    """)
    before = copy.deepcopy(config)

    assert sl.from_config(config, steps=1000) == {
        "pattern": sl.Block(0.8, (1, 4)),
        "schedule": sl.Gradual(begin=100, end=600, every=50),
        "exclude": ["head"],
    }
    assert config == before


def test_a_pattern_for_each_layer_prunes_the_model():
    keywords = read("pattern: {body: {name: nm, N: 1, m: 4}, head: null}")

    model = sl.sparsify(MLP(), **keywords)

    assert mask_of(model.body).mean() == 0.25
    assert not hasattr(model.head, "weight_mask")


@pytest.mark.parametrize(
    "typed", ["{Type: srste, Until: 50 %, decay: 2e-4}", "{name: ' SRSTE', until: '500'}"]
)
def test_values_as_people_type_them(typed):
    assert read(f"schedule: {typed}", steps=1000) == {"schedule": sl.SRSTE(until=500)}


@pytest.mark.filterwarnings("ignore:.*all at once")
@given(st.integers(2, 10**7), st.integers(1, 100), st.integers(1, 100))
def test_shares_are_the_nearest_updates_within_the_run(steps, end, every):
    given = {"type": "Gradual", "begin": "0%", "end": f"{end}%", "every": f"{every}%"}

    schedule = sl.from_config({"schedule": given}, steps=steps)["schedule"]

    assert schedule.begin == 0
    assert 1 <= schedule.end <= steps
    assert abs(schedule.end - max(1, steps * end / 100)) <= 0.5 + 1e-6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shedule: 1", 'Sparsity has no key "shedule"; did you mean "schedule"'),
        ("zzz: 1", "it has pattern, include"),
        ("pattern: 2:4", "in quotes"),
        ("pattern: {type: Blok}", 'did you mean "Block"'),
        ("pattern: {type: Block, sparsity: 0.5, shap: [1, 4]}", 'did you mean "shape"'),
        ("pattern: {sparsity: 0.5}", 'needs one "type"'),
        ("{pattern: 0.5, Pattern: 0.6}", "twice"),
        ("schedule: {type: Gradual, end: 5}", "needs a value for begin and every"),
        ("schedule: {type: SRSTE, until: 1.0}", 'write "100%"'),
        ("schedule: {type: SRSTE, until: 120%}", "between 0% and 100%"),
        ("schedule: {type: SRSTE, until: 101}", "ends after the run, which has 100 updates"),
        ("schedule: Gradual", "must be a mapping with a type"),
        ("Sparsity:", "must be a mapping"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(text, steps=100)


def test_a_share_needs_the_length_of_the_run():
    with pytest.raises(ValueError, match="needs steps="):
        read("schedule: {type: SRSTE, until: 50%}")


def test_a_blocks_shape_may_be_written_as_inspect_prints_it():
    assert read("pattern: {type: Block, sparsity: 0.5, shape: 1x4}") == {
        "pattern": sl.Block(0.5, (1, 4))
    }


def test_a_gradual_schedule_with_a_single_pruning_warns():
    with pytest.warns(sl.SparsityWarning, match="all at once"):
        read("schedule: {type: Gradual, begin: 0, end: 60%, every: 100}", steps=100)
