import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
# Read as text, since importing the package needs Paddle.
INIT = (HERE / "sparse_layers" / "__init__.py").read_text(encoding="utf-8")

setup(
    name="paddle-sparse-layers",
    version=re.search(r'^__version__ = "(.+)"$', INIT, re.MULTILINE)[1],
    description="Weight sparsity for PaddlePaddle, with masks that cannot be lost",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["sparse_layers", "sparse_layers.*"]),
    package_data={"sparse_layers": ["py.typed", "deploy/kernels/csrc/*"]},
    entry_points={"console_scripts": ["sparse-layers = sparse_layers.cli:main"]},
    python_requires=">=3.9",
    # Paddle is an extra: its CPU and GPU distributions overwrite each other.
    install_requires=["numpy>=1.21"],
    extras_require={
        # Paddle imports setuptools without declaring it, and Python 3.12's venvs have none.
        "cpu": ["paddlepaddle>=2.6.2", "setuptools"],
        # That is 2.6.2 unless Paddle's own index is used, and its `fleet.init` fails on protobuf 7.
        "gpu": ["paddlepaddle-gpu>=2.6.2", "setuptools", "protobuf<7"],
        "safetensors": ["safetensors>=0.4"],
        "onnx": ["onnx", "onnxruntime", "paddle2onnx"],
        "pictures": ["opencv-python-headless", "pillow", "pyyaml"],
        "plot": ["matplotlib>=3.6"],
        "examples": [
            "huggingface_hub",
            "matplotlib>=3.6",
            "safetensors",
            "scikit-learn",
            "tokenizers<1",
        ],
        "benchmarks": [
            "ml_dtypes",
            "nncf",
            "onnxruntime",
            "opencv-python-headless",
            "openvino",
            "sympy",
        ],
        "test": [
            "hypothesis",
            "onnxruntime",
            "opencv-python-headless",
            "pillow",
            "polygraphy",
            "pytest",
            "pytest-xdist",
            "pyyaml",
            "scikit-learn",
            "scipy",
            "setuptools>=70.1",
        ],
        "lint": ["mypy", "ruff"],
    },
)
