"""Compress DistilBERT without labels, export it, and measure its accuracy on SST-2.

The weights come from Hugging Face's `distilbert/distilbert-base-uncased-finetuned-sst-2-english`.
This needs the extra `examples`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from paddle import nn
from safetensors.numpy import load_file
from tokenizers import BertWordPieceTokenizer

import sparse_layers as sl

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WIDTH, HEADS, BLOCKS, VOCABULARY, POSITIONS = 768, 12, 6, 30522, 512
CHECKPOINT_NAMES = {
    "words": "distilbert.embeddings.word_embeddings",
    "positions": "distilbert.embeddings.position_embeddings",
    "embedding_norm": "distilbert.embeddings.LayerNorm",
    "encoder.layers": "distilbert.transformer.layer",
    "self_attn": "attention",
    "_proj": "_lin",
    "linear": "ffn.lin",
    "norm1": "sa_layer_norm",
    "norm2": "output_layer_norm",
}

BATCH, SPECS = 16, [paddle.static.InputSpec([None, None], "int64", "input_ids")]

Batch = dict[str, np.ndarray]


class DistilBert(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.embedding_norm = nn.LayerNorm(WIDTH, 1e-12)
        block = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, "gelu", layer_norm_eps=1e-12)
        self.encoder = nn.TransformerEncoder(block, BLOCKS)
        self.pre_classifier, self.classifier = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, input_ids: paddle.Tensor) -> paddle.Tensor:
        positions = self.positions(paddle.arange(paddle.shape(input_ids)[1]))
        x = self.encoder(self.embedding_norm(self.words(input_ids) + positions))
        return self.classifier(nn.functional.relu(self.pre_classifier(x[:, 0])))


def pretrained() -> DistilBert:
    model, stored = DistilBert(), load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    for name, tensor in model.state_dict().items():
        for ours, theirs in CHECKPOINT_NAMES.items():
            name = name.replace(ours, theirs)
        tensor.set_value(stored[name] if "embeddings" in name else stored[name].T.copy())
    model.eval()
    return model


def read(*paths: Path) -> list[tuple[Batch, np.ndarray]]:
    """Return (batch, labels) pairs. A batch's sentences have one length, so none is padded."""
    tokenizer = BertWordPieceTokenizer(hf_hub_download(REPOSITORY, "vocab.txt"))
    by_length: dict[int, list[list[int]]] = {}
    for path in paths:
        try:
            lines = filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
            for label, sentence in [line.split(maxsplit=1) for line in lines]:
                ids = tokenizer.encode(sentence).ids
                by_length.setdefault(len(ids), []).append([int(label), *ids])
        except (OSError, ValueError) as error:
            raise SystemExit(f"cannot read labelled sentences from {path}: {error}") from None
    tables = [
        np.array(rows[start : start + BATCH], "int64")
        for rows in by_length.values()
        for start in range(0, len(rows), BATCH)
    ]
    return [({"input_ids": table[:, 1:].copy()}, table[:, 0]) for table in tables]


def unlabelled(folder: Path) -> list[Batch]:
    """Return the training sentences, in batches in a random order."""
    batches = [batch for batch, _ in read(folder / "stsa.binary.train")]
    return [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]


def test_set(folder: Path) -> list[tuple[Batch, np.ndarray]]:
    return read(folder / "stsa.binary.dev", folder / "stsa.binary.test")


def one_long_input(data: list[Batch]) -> Batch:
    """Return 128 real tokens as one input, which is the size to be fast on."""
    return {"input_ids": np.hstack([batch["input_ids"].ravel() for batch in data])[None, :128]}


def accuracy(run: Callable[[Batch], np.ndarray], test: list[tuple[Batch, np.ndarray]]) -> float:
    return np.concatenate([run(batch).argmax(1) == labels for batch, labels in test]).mean()


def eager(model: nn.Layer) -> Callable[[Batch], np.ndarray]:
    return lambda batch: model(paddle.to_tensor(batch["input_ids"])).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of stsa.binary.train, .dev and .test")
    parser.add_argument("--max-drop", type=float, default=0.01, help="in accuracy")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--out", default="out/distilbert", help="a prefix, or a name.onnx")
    options = parser.parse_args()
    paddle.set_grad_enabled(False)
    data, test = unlabelled(options.data), test_set(options.data)

    result = sl.compress(
        pretrained(),
        data,
        max_drop=options.max_drop,
        portable=options.out.endswith(".onnx") and "onnx",
        minutes=options.minutes,
        example=one_long_input(data),
    )

    print(result)
    sl.export(result.fast, options.out, SPECS)
    print(f"accuracy on dev and test: {accuracy(eager(result.fast), test):.2%}")


if __name__ == "__main__":
    main()
