"""The main job on Fashion-MNIST (Zalando Research). It takes about half an hour on one core."""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import numpy as np
import paddle
from job import Data, run


def read_idx(folder: Path, name: str, dimensions: int) -> np.ndarray:
    """Read an idx file of bytes, gzipped or not."""
    path = next((p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} holds neither {name}.gz nor {name}")
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if raw[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("wrong header")
        shape = np.frombuffer(raw, ">u4", count=dimensions, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError) as error:
        raise SystemExit(f"{path} is not a whole idx file: {error}") from None


def load(folder: Path | None, mode: str) -> Data:
    if folder is None:
        images, labels = zip(*paddle.vision.datasets.FashionMNIST(mode=mode, backend="cv2"))
    else:
        stem = "train" if mode == "train" else "t10k"
        images = read_idx(folder, f"{stem}-images-idx3-ubyte", 3)
        labels = read_idx(folder, f"{stem}-labels-idx1-ubyte", 1)
    pixels = np.asarray(images, "float32").reshape(-1, 1, 28, 28) / 255
    return Data(pixels, np.asarray(labels, "int64").ravel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of the idx files; else Paddle downloads")
    parser.add_argument("--epochs", type=int, default=8, help="dense epochs before pruning")
    parser.add_argument("--extra-epochs", type=int, default=4, help="epochs of fine-tuning")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="out/fashion", help="prefix of the saved files")
    args = parser.parse_args()
    if min(args.epochs, args.extra_epochs) < 1:
        parser.error("--epochs and --extra-epochs must be at least 1")
    training, test = load(args.data, "train"), load(args.data, "test")
    run(training, test, args.epochs, args.extra_epochs, args.seed, args.out)


if __name__ == "__main__":
    main()
