"""A dense model in each runtime that a user might pick, and the race between them and ours.

Call `_timing.limit_processor` before importing it.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import paddle
from _timing import alternate, seconds
from paddle import inference, nn

import sparse_layers as sl

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], np.ndarray]
THREADS = int(os.environ["OMP_NUM_THREADS"])


def race(
    runs: dict[str, Callable[[], object]],
    repeats: int,
    rounds: int,
    before: Callable[[], object] = lambda: None,
) -> dict[str, np.ndarray]:
    """Each side runs once before it is timed, so that all start with their weights just used."""

    def timing(run: Callable[[], object]) -> Callable[[], float]:
        return lambda: (run(), before(), seconds(run, repeats))[2]

    times = alternate({name: timing(run) for name, run in runs.items()}, rounds)
    return {name: np.array(side) for name, side in times.items()}


def specs_of(feed: Feed) -> list[paddle.static.InputSpec]:
    return [paddle.static.InputSpec(x.shape, x.dtype, name) for name, x in feed.items()]


def predictor(prefix: str, onednn: bool, bfloat16: bool = False) -> Run:
    program = f"{prefix}.json" if Path(f"{prefix}.json").exists() else f"{prefix}.pdmodel"
    config = inference.Config(program, f"{prefix}.pdiparams")
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(THREADS)
    config.enable_mkldnn() if onednn else config.disable_mkldnn()
    if bfloat16:
        config.enable_mkldnn_bfloat16()
    served = inference.create_predictor(config)
    inputs = {name: served.get_input_handle(name) for name in served.get_input_names()}
    output = served.get_output_names()[0]

    def run(feed: Feed) -> np.ndarray:
        for name, handle in inputs.items():
            handle.copy_from_cpu(feed[name])
        served.run()
        return served.get_output_handle(output).copy_to_cpu()

    return run


def ours(fast: nn.Layer, prefix: str, specs: Sequence[object] | None) -> Run:
    """Serve a copy from `accelerate` with the settings that its report names."""
    sl.export(fast, prefix, specs)
    return predictor(prefix, bool(sl.report(fast).onednn))


def onnx_runtime(path: str) -> Run:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = THREADS, 3
    # Or its idle threads would take a core from whichever side runs next.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, settings)
    return lambda feed: session.run(None, feed)[0]


def onnx_runtime_int8(path: str, samples: Sequence[Feed], static: bool) -> Run:
    """Its makers advise static quantisation for convolutions, and dynamic for Transformers."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rest = iter(samples)

        def get_next(self) -> Feed | None:
            return next(self.rest, None)

    logging.disable(logging.WARNING)
    prepared, quantised = f"{path}.prepared.onnx", f"{path}.int8.onnx"
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    if static:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, quantised, Reader(), activation_type=unsigned)
    else:
        quantization.quantize_dynamic(prepared, quantised)
    return onnx_runtime(quantised)


def openvino(path: str, precision: str, samples: Sequence[Feed] = (), is_cnn: bool = True) -> Run:
    """With `samples`, NNCF quantises the model to int8, and `precision` is for the rest of it."""
    os.environ.update(CI="true", NNCF_CI="1")  # which turn off their usage reports
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    if samples:
        import nncf

        nncf.set_log_level(logging.ERROR)
        kind = None if is_cnn else nncf.ModelType.TRANSFORMER
        data = nncf.Dataset(samples)
        model = nncf.quantize(model, data, subset_size=len(samples), model_type=kind)
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": precision}
    settings.update(PERFORMANCE_HINT="LATENCY", ENABLE_CPU_PINNING=False)
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed)[0]


def onnx_runtimes(path: str, samples: Sequence[Feed], is_cnn: bool) -> dict[str, Run]:
    return {
        "ONNX Runtime float32": onnx_runtime(path),
        "ONNX Runtime int8": onnx_runtime_int8(path, samples, static=is_cnn),
        "OpenVINO float32": openvino(path, "f32"),
        "OpenVINO int8": openvino(path, "f32", samples, is_cnn),
    }


def dense_runtimes(
    model: nn.Layer, folder: str, samples: Sequence[Feed], is_cnn: bool, specs: Sequence[object]
) -> dict[str, Run]:
    """Return the model in every runtime and precision. `samples` calibrate the static int8 ones."""
    prefix, path = f"{folder}/dense", f"{folder}/dense.onnx"
    for target in (prefix, path):
        sl.export(model, target, specs)
    runs = {
        "Paddle, oneDNN": predictor(prefix, onednn=True),
        "Paddle, no oneDNN": predictor(prefix, onednn=False),
        **onnx_runtimes(path, samples, is_cnn),
    }
    held_back = os.environ.get("ONEDNN_MAX_CPU_ISA")
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text() and not held_back:
        runs["Paddle bfloat16"] = predictor(prefix, onednn=True, bfloat16=True)
        runs["OpenVINO bfloat16"] = openvino(path, "bf16")
        runs["OpenVINO int8 with bfloat16"] = openvino(path, "bf16", samples, is_cnn)
    return runs
