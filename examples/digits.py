"""The main job on scikit-learn's 8 x 8 handwritten digits, which need no download."""

import argparse
from pathlib import Path

from job import Data, run
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="out/digits", help="prefix of the saved files")
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    x, test_x, y, test_y = train_test_split(images, digits.target.astype("int64"), random_state=0)
    out = parser.parse_args().out
    run(Data(x, y), Data(test_x, test_y), epochs=12, extra_epochs=6, seed=0, out=out)


if __name__ == "__main__":
    main()
