PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
TESTS ?= tests
TORCH ?= torch
SUITE ?= inference

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PARTS := torch_ext tuning data serving cli

.PHONY: help setup demo test test-all other-torch test-torch lint format docs protos bench gpu

help:
	@echo "make demo    run MiniLM through the backend, beside eager"
	@echo "make test    run the quick tests (TESTS=path, JOBS=n)"
	@echo "make test-all    run those, and then the slow ones"
	@echo "make test-torch  run all of them on the newest torch, or on another (TORCH=torch==2.11.0)"
	@echo "make lint    ruff and mypy"
	@echo "make format  apply ruff's fixes and formatting"
	@echo "make docs    build the manual into build/site, and check its links"
	@echo "make protos  compile the server's .proto files, after a change to one"
	@echo "make bench   race eager, Inductor and kiln (SUITE=inference|training|others, ARGS=--quick)"
	@echo "Each of those sets up $(VENV) first if need be."
	@echo "make gpu     the GPU's tests and benchmark, with the packages that $(PYTHON) has"

# Compiling every installed module takes most of a set-up, so these leave each to its first import. That bytecode must be
# stored, or every process that the tests start would compile its imports again.
demo test test-all other-torch test-torch lint docs: export PIP_COMPILE = 0
unexport PYTHONDONTWRITEBYTECODE

setup: $(INSTALLED)

# pip picks torch, since users set it up for their hardware. uv installs the rest several times faster.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install uv torch torchvision
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[dev,bench]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# With a worker on every core, an OpenMP thread that spins while it waits only delays the one that it waits for.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 --dist worksteal $(TESTS)
MARKS ?= not slow

# Status 5 says that TESTS has none of this kind.
test: $(INSTALLED)
	$(PYTEST) -m "$(MARKS)" || test $$? = 5

test-all: test
	$(PYTEST) -m slow || test $$? = 5

# The other torch goes in front of the environment's own, so that nothing else is installed twice.
OTHER = $(CURDIR)/build/$(subst =,,$(TORCH))

other-torch: $(INSTALLED)
	$(BIN)/uv pip install --quiet --upgrade --python $(BIN)/python --target $(OTHER) "$(TORCH)" torchvision

test-torch: other-torch
	PYTHONPATH=$(OTHER) $(BIN)/python -c 'import torch; print("On torch", torch.__version__)'
	PYTHONPATH=$(OTHER) $(MAKE) test MARKS=

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

# mypy has to see the folders under the names that they are installed as.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/typecheck/torchkiln
	@for part in $(PARTS); do ln -sfn ../../../$$part build/typecheck/torchkiln/$$part; done
	MYPYPATH=build/typecheck $(BIN)/mypy -p torchkiln -p benchmarks -p examples

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: $(INSTALLED)
	cd serving/frontend/grpc/protos && $(abspath $(BIN))/python -m grpc_tools.protoc -I. -odescriptors.binpb *.proto

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.race $(SUITE) $(ARGS)

gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)
