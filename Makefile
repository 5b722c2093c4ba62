# Each target sets up what it needs in .venv. To use an environment of your own instead, name its
# Python: make test PYTHON=python
CUDA ?= cuda12
VENV := .venv
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
PYTHON ?= $(VENV)/bin/python
PARALLEL := -n auto --maxprocesses 12 --dist worksteal
NEWEST := $(VENV)/newest-torch
TORCH_TESTS := $(patsubst %,tests/frameworks/torch/test_%.py,calls inductor overlap storage) \
	$(patsubst %,tests/torch/%.py,rewrite/test_as_eager rewrite/test_regions patch/test_blocks)

ifeq ($(PYTHON),$(VENV)/bin/python)
DEMO_READY := $(VENV)/demo-installed
DEV_READY := $(VENV)/dev-installed
endif

.PHONY: demo test test-gpu test-lowest test-newest-torch sanitize lint

demo: $(DEMO_READY)
	$(PYTHON) -m examples.train_characters

test: $(DEV_READY)
	$(PYTHON) -m pytest $(PARALLEL) $(ARGS)

test-gpu: $(DEV_READY)
	$(MAKE) test ARGS="--require-gpu -m gpu $(ARGS)"
	@# Again, with the plans of a device that has no clusters.
	$(MAKE) test ARGS="--require-gpu -m gpu --as-device 89 tests/ops tests/compat"

test-lowest: $(DEV_READY)
	$(PYTHON) -m tests.lowest $(CUDA)

# A quick share of the torch tests, on the newest release that pip can install.
test-newest-torch: $(NEWEST)/outer-linked
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --upgrade torch
	$(NEWEST)/bin/python -c "import torch; print('torch', torch.__version__)"
	$(NEWEST)/bin/python -m pytest $(PARALLEL) -m "not gpu" -k "not another_process and not aot_inductor" \
		$(TORCH_TESTS) $(ARGS)

sanitize: $(DEV_READY)
	$(PYTHON) -m tests.sanitize

lint: $(DEV_READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as lint; lint()"

$(VENV)/bin/python:
	python3 -m venv $(VENV)

# This environment holds only torch and what that needs, and takes the rest from the main one.
$(NEWEST)/outer-linked: $(DEV_READY)
	$(PYTHON) -m venv $(NEWEST)
	$(PYTHON) -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(NEWEST)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	touch $@

# The demo needs CUDA's packages only where there is a GPU, and its matrix products need cuBLAS,
# which CuPy's `ctk` extra brings. The tests compile kernels anywhere.
$(VENV)/demo-installed: pyproject.toml | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet -e ".[demo]"
	$(if $(HAS_GPU),$(PYTHON) -m pip install --quiet -e ".[$(CUDA)]" "cupy-$(CUDA)x[ctk]")
	touch $@

$(VENV)/dev-installed: pyproject.toml | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet -e ".[dev,$(CUDA)]" $(if $(HAS_GPU),"jax[$(CUDA)]")
	touch $@
