PYTHON ?= python3
CLANG_FORMAT ?= clang-format-14
CSRC = sparse_layers/deploy/kernels/csrc
CXX_TESTS = tests/deploy/kernels/sanitized.cc

.PHONY: demo test test-quick test-paddle2 lint benchmarks clean

demo: .venv/ready
	.venv/bin/python examples/digits.py

test: .venv/ready
	.venv/bin/python -m pytest -n 2

test-quick: .venv/ready
	.venv/bin/python -m pytest -n 2 -m "not slow"

# Paddle 2.6.2 carries its own zlib, which crashes beside Python's unless the system's loads first.
test-paddle2: .venv-paddle2/ready
	LD_PRELOAD=libz.so.1 .venv-paddle2/bin/python -m pytest -n 2

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	$(CLANG_FORMAT) --dry-run --Werror $(CSRC)/* $(CXX_TESTS)
	headers=$$(.venv/bin/python -Wignore -c "import paddle; print(paddle.sysconfig.get_include())") && \
	printf '%s\n' $(CSRC)/*.cc $(CXX_TESTS) | xargs -P 2 -I {} \
		$(CXX) -std=c++17 -O2 -fopenmp -Wall -Wextra -Werror -I$(CSRC) \
		-isystem "$$headers" -isystem "$$headers/third_party" -c {} -o /dev/null

benchmarks: .venv/ready
	.venv/bin/python benchmarks/pruning.py
	.venv/bin/python benchmarks/train_step.py
	.venv/bin/python benchmarks/asp_pruning.py
	.venv/bin/python benchmarks/kernels.py
	.venv/bin/python benchmarks/checkpoints.py
	.venv/bin/python benchmarks/permutation.py

clean:
	rm -rf .venv .venv-paddle2 build dist out *.egg-info

.venv/ready: setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[cpu,safetensors,onnx,plot,examples,test,lint]"
	touch $@

# The GPU build falls back to the CPU where there is no GPU.
.venv-paddle2/ready: setup.py
	$(PYTHON) -m venv .venv-paddle2
	.venv-paddle2/bin/python -m pip install --quiet --editable ".[gpu,safetensors,onnx,plot,test]" \
		paddlepaddle-gpu==2.6.2 "paddle2onnx<2"
	touch $@
