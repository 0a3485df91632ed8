PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra for this machine's driver: cuda12, cuda13, or none without a GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA [A-Za-z ]*Version: *([0-9]+).*/\1/p' \
	| awk '$$1 >= 12 { print ($$1 == 12 ? "cuda12" : "cuda13"); exit }')
comma := ,
WITH_CUDA := $(if $(CUDA),$(comma)$(CUDA))

.PHONY: demo test lint docs bench

demo: $(VENV)/plain$(CUDA).installed  ## make demo [TRAIN=a.tsv TEST=b.tsv]
	@$(BIN)/python examples/classify.py $${TRAIN:+"$$TRAIN"} $${TEST:+"$$TEST"}

# The tests start many processes, which would each compile distrag anew if bytecode were not kept.
# Files run in the order of conftest.py. Sorted by their number of tests, slow ones would be last.
# Idle BLAS threads would spin on cores that other test processes need.
test: $(VENV)/test$(CUDA).installed  ## make test [ARGS="-k store"]
	PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest \
		--numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(ARGS)

# A cache can hide an error that mypy reports on a fresh machine.
lint: $(VENV)/lint$(CUDA).installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find distrag -name '*.cu' -o -name '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy --no-incremental
	$(BIN)/lint-imports
	$(BIN)/python .ci/compile_kernels.py

docs: $(VENV)/docs$(CUDA).installed  ## into build/html
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/html

# The peers cap Numba and NumPy, so they get an environment of their own.
bench: $(VENV)-bench/installed  ## make bench [ARGS=dtw-cpu]
	$(VENV)-bench/bin/python -m benchmarks $(ARGS)

$(VENV)/plain$(CUDA).installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

# The tests import few of the modules that are installed, and keep the bytecode of those.
$(VENV)/test$(CUDA).installed: INSTALL_OPTIONS := --no-compile

$(VENV)/%$(CUDA).installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(INSTALL_OPTIONS) -c constraints.txt -e ".[$*$(WITH_CUDA)]"
	touch $@

$(VENV)-bench/installed: pyproject.toml | $(VENV)-bench/bin/python
	$(VENV)-bench/bin/python -m pip install --quiet -e ".[bench$(WITH_CUDA)]"
	touch $@

# The pip that comes with Python may take twice as long to choose versions.
$(BIN)/python $(VENV)-bench/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("distrag needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/bin/python=)
	$@ -m pip install --quiet --upgrade -c constraints.txt pip
