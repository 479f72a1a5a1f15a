"""Saving what a running program feeds each of Paddle's predictors, as files for `--data`."""

from __future__ import annotations

import os
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle

from .._utils.arrays import Array
from .._utils.interrupts import uninterrupted


class Recording:
    """One model's calls, in a `.npz` file whose arrays are named `NUMBER/INPUT`.

    Attributes:
        model: Its program's file, or its folder.
    """

    def __init__(self, model: Path, file: Path, process: int) -> None:
        self.model, self.file, self.calls, self.samples = model, file, 0, 0
        self._archive: zipfile.ZipFile | None = None
        self._lock, self._is_closed, self._process = threading.Lock(), False, process

    def add(self, feed: Mapping[str, Array]) -> None:
        if os.getpid() != self._process:
            return
        with self._lock, uninterrupted():
            if self._is_closed or not feed:
                return
            if not self._archive:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                self._archive = zipfile.ZipFile(self.file, "x")
            for name, array in feed.items():
                with self._archive.open(
                    f"{self.calls}/{name}.npy", "w", force_zip64=True
                ) as member:
                    np.save(member, array)
            self.calls += 1
            self.samples += max(len(np.atleast_1d(array)) for array in feed.values())

    def close(self) -> None:
        with self._lock, uninterrupted():
            self._is_closed = True
            if self._archive and os.getpid() == self._process:
                self._archive.close()


@contextmanager
def recording(folder: Path) -> Iterator[dict[Path, Recording]]:
    """Record every predictor that this process makes inside the block, and yield each model's."""
    process = os.getpid()  # a forked worker must leave the files alone
    create, create_pool = paddle.inference.create_predictor, paddle.inference.PredictorPool
    recordings = dict[Path, Recording]()

    def recording_of(config: Any) -> Recording:
        is_named = not config.model_from_memory()
        model = Path(config.prog_file() or config.model_dir() if is_named else "model/model")
        if (model := model.absolute()) not in recordings:
            stem = model.name if model.is_dir() else model.parent.name
            files = (folder / f"{stem}{f'-{n}' * (n > 1)}.npz" for n in count(1))
            taken = {each.file for each in recordings.values()}
            recordings[model] = Recording(model, next(f for f in files if f not in taken), process)
        return recordings[model]

    def create_recorded(config: Any) -> _Predictor:
        own = recording_of(config)
        return _Predictor(create(config), own)

    class Pool:
        def __init__(self, config: Any, size: int) -> None:
            self._recording, self._pool = recording_of(config), create_pool(config, size)

        def __getattr__(self, name: str) -> Any:
            retrieve = getattr(self._pool, name)  # its one method, which Paddle 2 calls `retrive`
            return lambda index: _Predictor(retrieve(index), self._recording)

    try:
        with patch.multiple(paddle.inference, create_predictor=create_recorded, PredictorPool=Pool):
            yield recordings
    finally:
        for each in recordings.values():
            each.close()


class _Predictor:
    """Stands for a predictor, and reads its inputs whenever it runs."""

    def __init__(self, predictor: Any, recording: Recording) -> None:
        self._predictor, self._recording = predictor, recording

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor, name)

    def run(self, inputs: Sequence[Any] | None = None) -> Any:
        self._record(inputs)
        return self._predictor.run() if inputs is None else self._predictor.run(inputs)

    def zero_copy_run(self, *args: Any) -> Any:
        self._record(None)
        return self._predictor.zero_copy_run(*args)

    def clone(self, *args: Any) -> _Predictor:
        return _Predictor(self._predictor.clone(*args), self._recording)

    def _record(self, inputs: Sequence[Any] | None) -> None:
        names = self._predictor.get_input_names()
        if inputs is None:
            inputs = [self._predictor.get_input_handle(name).copy_to_cpu() for name in names]
        self._recording.add({name: np.asarray(each) for name, each in zip(names, inputs)})
