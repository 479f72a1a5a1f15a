"""Reading `--data`: files and folders as users save them, and dealing their batches into parts."""

import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from architectures import noise
from hypothesis import given
from hypothesis import strategies as st

from sparse_layers.data.batches import Batch, dealt
from sparse_layers.data.files import open_data
from sparse_layers.graph.graph import Input

IMAGES = noise(10, 3, 8, 8)
IMAGE, IDS = Input("image", (-1, 3, -1, -1), "float32"), Input("ids", (-1, -1), "int64")


def read(paths, inputs):
    with open_data(paths, inputs, Path("model")) as data:
        batches = (batch for part in data._parts for batch in part.split(4))
        return [{name: np.array(a) for name, a in batch.inputs.items()} for batch in batches]


def batches_of(folder, inputs, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return read([folder / "data.npz"], inputs)


@pytest.mark.parametrize(
    ("spec", "array", "sizes"),
    [
        (IMAGE, IMAGES, [4, 4, 2]),
        (IMAGE, IMAGES.astype(">f8").reshape(2, 5, 3, 8, 8), [4, 4, 2]),
        (IMAGE, IMAGES[0], [1]),
        (Input("image", (3, 3, 8, 8), "float32"), IMAGES, [3, 3, 3]),
        (IDS, np.arange(12.0).reshape(2, 6), [2]),
    ],
)
def test_data_is_converted_and_split_as_the_model_needs(tmp_path, spec, array, sizes):
    batches = [batch[spec.name] for batch in batches_of(tmp_path, [spec], any_name=array)]

    joined = np.concatenate(batches)
    assert (list(map(len, batches)), joined.dtype) == (sizes, np.dtype(spec.dtype))
    assert np.array_equal(joined.ravel(), array.ravel()[: joined.size])


def test_an_input_without_samples_goes_into_every_batch(tmp_path):
    inputs = [IMAGE, Input("threshold", (1,), "float32")]

    batches = batches_of(tmp_path, inputs, image=IMAGES, threshold=0.5)

    assert [batch["threshold"].tolist() for batch in batches] == [[0.5]] * 3


@pytest.mark.parametrize(
    ("inputs", "arrays", "message"),
    [
        ([IMAGE], {"image": IMAGES.transpose(0, 2, 3, 1)}, "put the channels first"),
        ([IMAGE], {"image": IMAGES[:0]}, "no samples"),
        ([IMAGE], {"image": IMAGES * np.nan}, "holds NaN"),
        ([IMAGE], {"image": IMAGES.astype("float64") * 1e300}, "too large for float32"),
        ([IDS], {"ids": np.full((2, 2), 0.5)}, "does not fit"),
        ([IDS], {"ids": np.array([["a"]])}, "takes int64, not str"),
        ([IDS], {"ids": np.array([[None]])}, "not a whole"),
        ([IMAGE, IDS], {"image": IMAGES}, r"include \['ids'\]"),
        ([IMAGE, IDS], {"image": IMAGES, "ids": np.ones((3, 2))}, "numbers of samples"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_the_cause(tmp_path, inputs, arrays, message):
    with pytest.raises(ValueError, match=message):
        batches_of(tmp_path, inputs, **arrays)


@pytest.mark.parametrize(
    ("spec", "raw"),
    [
        (IMAGE, np.full((1, 3, 4, 4), 200, "uint8")),
        (IMAGE, np.full((1, 3, 4, 4), 200, "int64")),
        (Input("sound", (-1, -1), "float32"), np.full((2, 400), 9000, "int16")),
    ],
)
def test_raw_signals_are_refused_until_they_are_saved_as_floats(tmp_path, spec, raw):
    with pytest.raises(ValueError, match=r'raw pixels.*astype\("float32"\)'):
        batches_of(tmp_path, [spec], x=raw)

    (batch,) = batches_of(tmp_path, [spec], x=raw.astype("float32"))
    assert np.array_equal(batch[spec.name], raw)


def test_integer_sizes_and_flags_are_not_taken_for_raw_signals(tmp_path):
    inputs = [IMAGE, Input("im_shape", (-1, 2), "float32")]

    (batch,) = batches_of(
        tmp_path, inputs, image=np.ones((1, 3, 4, 4), "uint8"), im_shape=np.int16([[640, 480]])
    )

    assert batch["im_shape"].tolist() == [[640, 480]]


def test_every_array_of_every_file_is_read_once(tmp_path):
    parts = [noise(count, 3, 4 + count, 8) for count in range(1, 7)]
    (tmp_path / "deep" / ".hidden").mkdir(parents=True)
    with open(tmp_path / "appended.NPY", "wb") as file:
        np.save(file, parts[0])
        np.save(file, np.asfortranarray(parts[1]))
    np.savez_compressed(tmp_path / "deep" / "listed.npz", *parts[2:4])
    np.savez(tmp_path / "deep" / "named.npz", image=parts[4], labels=np.arange(5))
    np.save(tmp_path / "deep" / "one.npy", parts[5])
    np.save(tmp_path / "deep" / ".hidden" / "cache.npy", parts[5])
    (tmp_path / "notes.txt").write_text("no array")

    batches = read([tmp_path, tmp_path / "deep" / "one.npy"], [IMAGE])

    found = np.concatenate([batch["image"].ravel() for batch in batches])
    assert np.array_equal(found, np.concatenate([part.ravel() for part in parts]))


def test_what_holds_no_whole_arrays_is_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("0.jpg", b"\xff\xd8")
    np.save(tmp_path / "cut.npy", IMAGES)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-1])

    for name in ("empty", "photos.zip", "cut.npy"):
        with pytest.raises(ValueError, match=f"{name}.*numpy.save"):
            read([tmp_path / name], [IMAGE])


def test_a_large_file_is_never_held_whole(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", np.zeros((800, 3, 64, 64)))  # 79 MB
    tracemalloc.start()
    try:
        with open_data([tmp_path], [IMAGE], Path("model")) as data:
            samples = sum(len(batch.inputs["image"]) for batch in data.small_batches())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert (samples, peak < 8e6) == (800, True)


@given(st.lists(st.integers(5, 30), min_size=1, max_size=4))
def test_each_part_leads_with_every_file_and_shares_no_batch(counts):
    batches = [
        Batch(np.full((1, 1), 100 * file + index), file=str(file))
        for file, count in enumerate(counts)
        for index in range(count)
    ]

    parts = dealt(batches, (2, 1, 2, 0, 0))

    found = sorted(batch.inputs.item() for part in parts for batch in part)
    assert found == [batch.inputs.item() for batch in batches]
    assert [len({b.file for b in part[: len(counts)]}) for part in parts] == [len(counts)] * 3


@pytest.mark.parametrize("others", range(20, 25))
def test_a_file_of_one_batch_is_dealt_to_the_first_turn(others):
    x = np.zeros((8, 4))
    batches = [Batch(x, file="common.npy")] * others + [Batch(x, file="rare.npy")]

    assert "rare.npy" in [batch.file for batch in dealt(batches, (2, 1, 2, 0, 0))[2]]
