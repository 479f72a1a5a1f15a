import json
import os
import signal
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    ROOT,
    assert_close,
    assert_stored_zeros,
    batch,
    mask_of,
    mlp_reference,
    small_cnn,
    snapshot,
    train,
    values,
    warm_momentum,
    write_behind_masks,
)
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn
from safetensors import numpy as safetensors

import sparse_layers as sl

PATTERNS = [
    "2:4",
    "3:8",
    0.9,
    sl.NM(2, 4, transposable=True),
    sl.Block(0.5, (2, 4)),
    sl.Unstructured(0.7, allocation="global"),
    sl.Unstructured(0.6, allocation="erk"),
]


def bits(model):
    return {key: (t.dtype, t.shape, t.numpy().tobytes()) for key, t in model.state_dict().items()}


@pytest.fixture
def path(tmp_path):
    sl.save(sl.sparsify(MLP()), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


@given(
    st.sampled_from(PATTERNS),
    st.sampled_from(["float32", "float16", "bfloat16", "float64"]),
    st.tuples(st.integers(8, 21), st.integers(3, 9), st.integers(1, 3)),
    st.sampled_from([None, *PATTERNS]),
)
def test_a_round_trip_is_bit_exact(tmp_path_factory, pattern, dtype, sizes, present):
    def build(pattern):
        inputs, outputs, kernel = sizes
        layers = [nn.Linear(inputs, outputs), nn.Conv2D(2 * inputs, 2 * outputs, kernel, groups=2)]
        model = nn.Sequential(*layers, nn.Conv1DTranspose(inputs, 8, kernel), nn.LayerNorm(3))
        for parameter in model.parameters():
            parameter.set_value(np.random.normal(size=parameter.shape).astype("float32"))
        model.to(dtype=dtype)
        return sl.sparsify(model, pattern) if pattern else model

    file, saved = tmp_path_factory.getbasetemp() / "新 folder" / "net", build(pattern)
    sl.save(saved, file)

    loaded = sl.load(build(present), str(file))

    assert bits(loaded) == bits(saved)
    assert sl.report(loaded) == sl.report(saved)
    assert sl.report(loaded).ok


def test_kept_zeros_and_odd_values_survive(tmp_path):
    model = sl.sparsify(MLP())
    weight, kept = values(model.body.weight), mask_of(model.body)
    weight[kept] = np.resize(np.float32([0.0, -0.0, np.nan, np.inf, 1e-45]), kept.sum())
    model.body.weight.set_value(weight)
    model.register_buffer("steps", paddle.to_tensor(7))
    model.register_buffer("flags", paddle.to_tensor([True, False]))
    target = MLP()
    target.register_buffer("steps", paddle.to_tensor(0))
    target.register_buffer("flags", paddle.to_tensor([False, False]))

    sl.save(model, tmp_path / "net")

    assert bits(sl.load(target, tmp_path / "net")) == bits(model)
    np.testing.assert_array_equal(mask_of(target.body), kept)


def test_non_zeros_behind_a_mask_are_not_saved(tmp_path):
    model = sl.sparsify(MLP())
    write_behind_masks(model)

    sl.save(model, tmp_path / "net")

    loaded = sl.load(MLP(), tmp_path / "net")
    assert_stored_zeros(loaded)
    assert_close(loaded(batch()), mlp_reference(model, batch()))


def test_loaded_masks_hold_in_training_and_in_an_earlier_trace(path):
    model = MLP()
    optimizer = sl.decorate(warm_momentum(model))
    traced = paddle.jit.to_static(model, full_graph=True)
    traced(batch())

    train(sl.load(model, path), optimizer)

    assert_stored_zeros(model)
    write_behind_masks(model)
    assert_close(traced(batch()), mlp_reference(model, batch()))


def tied():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    return model


def untied():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


def test_a_shared_weight_is_stored_once(tmp_path):
    model = sl.sparsify(tied())
    sl.save(model, tmp_path / "net")

    assert (tmp_path / "net").stat().st_size < 64 * 64 * 4 * 0.65
    loaded = sl.load(tied(), tmp_path / "net")
    assert loaded[0].weight is loaded[1].weight
    assert bits(loaded) == bits(model) == bits(sl.load(untied(), tmp_path / "net"))


@pytest.mark.parametrize(("pattern", "share"), [("2:4", 0.53125), (0.9, 0.13125)])
def test_the_report_foretells_the_size(pattern, share, tmp_path):
    model = sl.sparsify(nn.Linear(320, 320, bias_attr=False), pattern)

    sl.save(model, tmp_path / "net")

    stored = sum(array.nbytes for array in safetensors.load_file(tmp_path / "net").values())
    assert stored == sl.report(model).packed_bytes == share * 320 * 320 * 4


@pytest.mark.parametrize("pattern", ["2:4", "3:8", 0.75, sl.Block(0.5, (4, 8))], ids=str)
def test_a_finalized_model_is_packed_and_loads_with_masks(pattern, tmp_path):
    masked = sl.sparsify(untied(), pattern)
    expected, patterns = bits(masked), [layer.pattern for layer in sl.report(masked).layers]

    sl.save(sl.finalize(masked), tmp_path / "net")

    loaded = sl.load(untied(), tmp_path / "net")
    assert bits(loaded) == expected
    assert [layer.pattern for layer in sl.report(loaded).layers] == patterns


def test_a_weight_that_starts_at_zero_gets_no_mask(tmp_path):
    model = MLP()
    model.head.weight.set_value(np.zeros((16, 4), "float32"))

    with pytest.warns(UserWarning, match="no weight of this model is sparse"):
        sl.save(model, tmp_path / "net")

    assert bits(sl.load(MLP(), tmp_path / "net")) == bits(model)


def test_a_weight_that_the_file_has_dense_loses_its_mask_aloud(tmp_path):
    model = sl.sparsify(MLP(), exclude="head")
    sl.save(model, tmp_path / "net")

    with pytest.warns(UserWarning, match=r'(?s)lose their masks.*"head"'):
        loaded = sl.load(sl.sparsify(MLP()), tmp_path / "net")

    assert bits(loaded) == bits(model)
    assert_close(loaded(batch()), values(model(batch())))


def test_the_version_1_file_still_loads():
    stored = ROOT / "tests" / "stored" / "packed-v1"
    expected = np.load(stored / "state.npz")

    model = sl.load(small_cnn()[0], stored / "net.safetensors")

    assert model.state_dict().keys() == expected.keys()
    for key, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor.numpy(), expected[key])
    patterns = [layer.pattern for layer in sl.report(model).layers]
    assert patterns == [None, "2:4", "50% blocks of 2x4", "70% global"]


def refused(model, path, match):
    before = snapshot(model)
    with pytest.raises(ValueError, match=match):
        sl.load(model, path)
    assert snapshot(model) == before


def test_a_file_for_another_model_is_refused(path, tmp_path):
    wide, half, longer = MLP(), MLP(), MLP()
    wide.head, longer.tail = nn.Linear(16, 5), nn.Linear(4, 4)
    half.to(dtype="float16")
    refused(sl.sparsify(wide), path, r'"head.weight" is float32\[16, 4\] in the file and .*5\]')
    refused(half, path, r"float32\[8, 16\] in the file and float16")
    refused(longer, path, 'the file lacks "tail.weight"')
    refused(nn.Linear(8, 16), path, 'the model lacks "body.weight"')

    sl.save(sl.sparsify(untied()), tmp_path / "untied")
    refused(tied(), tmp_path / "untied", "one tensor in the model")
    sl.save(sl.sparsify(nn.Conv2D(8, 8, 1)), tmp_path / "conv")
    refused(nn.Conv2DTranspose(8, 8, 1), tmp_path / "conv", "reduces over another axis")


def test_a_foreign_truncated_or_damaged_file_is_refused(path, tmp_path):
    data, other = path.read_bytes(), tmp_path / "other"
    for content, cause in [
        (b"", "truncated"),
        (data[:100], "truncated"),
        (data[:-1], "truncated"),
        (data[:-1] + bytes([data[-1] ^ 0x33]), "checksum|one value for each bit"),
        (data.replace(b'n\\": 2', b'n\\": 3'), "checksum"),
        (b"a text file, not a checkpoint", "not a packed checkpoint"),
        (safetensors.save({"w": np.ones(3)}), "not one from sparse_layers.save"),
    ]:
        other.write_bytes(content)
        refused(MLP(), other, cause)
    paddle.save(MLP().state_dict(), str(other))
    refused(MLP(), other, "try paddle.load")


def rewritten(path, change):
    """The file's bytes, with a change to its index and a checksum that agrees with that."""
    data = path.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    index, tensors = json.loads(header["__metadata__"]["sparse_layers"]), safetensors.load(data)
    del index["crc32"]
    change(index)
    covered = [json.dumps(index, sort_keys=True).encode()]
    covered += [tensors[name].tobytes() for name in sorted(tensors)]
    index["crc32"] = zlib.crc32(b"".join(covered))
    return safetensors.save(tensors, {"sparse_layers": json.dumps(index)})


def test_a_newer_version_asks_for_an_upgrade(path):
    path.write_bytes(rewritten(path, lambda index: index.update(version=2, tensors="anything")))

    refused(MLP(), path, "format version 2.*upgrade")


def test_absurd_sizes_are_refused_without_allocating_them(path):
    data, model = path.read_bytes(), MLP()
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**31], "data_offsets": [0, 2**33]}})
    claims = [
        rewritten(path, lambda index: index["tensors"][0].update(shape=[2**16, 2**16])),
        (2**60).to_bytes(8, "little") + data[8:],
        len(header).to_bytes(8, "little") + header.encode(),
    ]
    for content in claims:
        path.write_bytes(content)
        tracemalloc.start()
        refused(model, path, "damaged")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**20


def slots_of(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from slots_of(value[key])


@pytest.mark.filterwarnings("ignore:.*lose their masks")
def test_fuzzing_gives_only_clean_errors_and_valid_loads(tmp_path):
    rng, sound, file = np.random.default_rng(0), tmp_path / "sound", tmp_path / "fuzzed"
    model = sl.sparsify(MLP(), {"body": "2:4", "head": sl.Block(0.5, (2, 2))})
    sl.save(model, sound)
    data, expected = sound.read_bytes(), values(model(batch()))
    oddities = [None, True, -1, 0, 1, 3, 2**40, 10**400, 0.5, "", "nm", "body.bias", [], [4], {}]

    def damaged_bytes():
        content = bytearray(data)
        at = rng.integers(len(content))
        content[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
        return content[: rng.integers(len(content))] if rng.random() < 0.1 else content

    def damage_index(index):
        slots = list(slots_of(index))
        holder, key = slots[rng.integers(len(slots))]
        holder[key] = oddities[rng.integers(len(oddities))]
        if rng.random() < 0.2:
            del holder[key]

    outcomes = []
    for turn in range(1500):
        file.write_bytes(damaged_bytes() if turn % 2 else rewritten(sound, damage_index))
        before = snapshot(model)
        try:
            sl.load(model, file)
        except ValueError as error:
            outcomes.append((str(file) in str(error), snapshot(model) == before))
        else:
            assert_close(model(batch()), expected)
            outcomes.append(("loaded", sl.report(model).sparsity == 0.5))
    assert set(outcomes) == {(True, True), ("loaded", True)}


def test_a_full_disk_leaves_the_old_file_whole(path, disk_limit):
    old = path.read_bytes()

    with disk_limit(100_000), pytest.raises(OSError, match="unchanged"):
        sl.save(sl.sparsify(nn.Linear(512, 512)), path)

    assert [file.read_bytes() for file in path.parent.iterdir()] == [old]


KILLED_WHILE_WRITING = """
import resource, signal, sys, paddle, sparse_layers as sl
model = sl.sparsify(paddle.nn.Linear(512, 512))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sl.save(model, sys.argv[1])
"""


@pytest.mark.slow
def test_a_kill_leaves_the_old_file_whole(path):
    old, command = path.read_bytes(), [sys.executable, "-c", KILLED_WHILE_WRITING, path]

    done = subprocess.run(command, cwd=ROOT, capture_output=True)

    assert done.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old


def test_saving_again_keeps_links_and_permissions(path, tmp_path):
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    os.symlink(path, tmp_path / "latest")
    model = sl.sparsify(MLP())

    sl.save(model, tmp_path / "latest")

    assert (tmp_path / "latest").is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert bits(sl.load(MLP(), path)) == bits(model)
