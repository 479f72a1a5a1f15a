"""Reading pictures into stored arrays for an exported model's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._utils import files
from .._utils.arrays import Array
from .._utils.extras import imported
from ..graph.graph import Input
from .arrays import StoredArray
from .preprocessing import RECORD, Preprocessing

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_TALLEST_LINE = 200  # pixels, for the middle one of pictures that are hardly wider than high
_JPEG = b"\xff\xd8"


def preprocessed(
    pictures: Sequence[Path], config: Path, inputs: Sequence[Input], folder: Path
) -> list[dict[Input, StoredArray]]:
    """Write the pictures' arrays into a new folder, and return those of each size together.

    Raises:
        ValueError: If a picture cannot be read, or `config` cannot make the model's inputs of it.
    """
    prepare, sizes = Preprocessing(config), []
    counts = defaultdict[tuple[tuple[int, ...], ...], int](int)
    folder.mkdir()
    for picture in pictures:
        sizes.append((rgb := _read(picture)).shape[:2])
        arrays = _for_inputs(prepare(rgb), inputs)
        shapes = tuple(array.shape for array in arrays)
        counts[shapes] += 1
        for index, array in enumerate(arrays):
            with (folder / f"{hash(shapes)}-{index}").open("ab") as file:
                file.write(array.tobytes())
    height, width = np.median(sizes, axis=0)
    if prepare.reads_lines and height > max(_TALLEST_LINE, width / 2):
        raise ValueError(
            f"the model reads single lines, and the pictures look like pages; {RECORD}"
        )
    float32 = np.dtype("float32")
    return [
        {
            spec: StoredArray(
                folder / f"{hash(shapes)}-{index}", 0, (count, *shape), float32, False
            )
            for index, (spec, shape) in enumerate(zip(inputs, shapes))
        }
        for shapes, count in counts.items()
    ]


def _read(picture: Path) -> Array:
    """Return a picture as RGB, turned as its camera recorded."""
    cv2 = imported("cv2", "pictures")
    stored = np.fromfile(picture, "uint8")  # OpenCV cannot open every name on Windows
    bgr = cv2.imdecode(stored, cv2.IMREAD_COLOR) if stored.size else None
    if bgr is None or _is_cut_short(picture):
        raise ValueError(f'"{picture}" is not a whole picture; move it out of the data')
    return np.asarray(bgr[..., ::-1])


def _is_cut_short(picture: Path) -> bool:
    """Whether a JPEG file ends early. OpenCV 4 would make up the rest of its pixels."""
    if not files.first_bytes(picture).startswith(_JPEG):
        return False
    try:
        with imported("PIL.Image", "pictures").open(picture) as image:
            image.draft(None, (1, 1))
            image.load()
    except OSError:
        return True
    return False


def _for_inputs(found: dict[str, Array], inputs: Sequence[Input]) -> list[Array]:
    if len(inputs) == 1:
        return [found["image"]]
    if others := [spec.name for spec in inputs if spec.name not in found]:
        raise ValueError(f"the model takes {others}, which a picture does not give; {RECORD}")
    return [found[spec.name] for spec in inputs]
