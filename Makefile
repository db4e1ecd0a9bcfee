PYTHON ?= python3
CLANG_TIDY ?= clang-tidy
BIN := .venv/bin
PREPARE := $(PYTHON) tools/prepare.py
CXX_FILES = $(shell find csrc tests examples benchmarks -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
FRAMEWORKS := accelerate transformers pytorch_lightning
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run wheel test test-cpp test-python test-torch bench report lint format clean
.NOTPARALLEL:

run:
	@$(PREPARE)
	$(BIN)/python tools/run_example.py $(ARGS)

wheel:
	$(PYTHON) -m venv build/wheel/venv
	build/wheel/venv/bin/pip install --quiet auditwheel patchelf
	rm -f build/wheel/*.whl
	build/wheel/venv/bin/pip wheel --no-deps --wheel-dir build/wheel ./launcher
	PATH="$(CURDIR)/build/wheel/venv/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test: test-python test-cpp

test-cpp:
	@command -v mpirun >/dev/null || echo "The MPI tests need Open MPI: apt-get install libopenmpi-dev openmpi-bin"
	@$(PREPARE)
	@mkdir -p build/cpp
	flock build/cpp cmake -S . -B build/cpp -G Ninja -DYALI_TESTS=ON
	cmake --build build/cpp
	$(BIN)/python tools/with_mps.py ctest --test-dir build/cpp --output-on-failure

test-python:
	@$(PREPARE) pytest matplotlib tqdm $(FRAMEWORKS) $(if $(shell command -v mpirun),mpi4py)
	$(BIN)/python -m pytest $(ARGS)

test-torch:
	@$(PREPARE)
	$(BIN)/python tests/torch_suite.py --backend yali $(ARGS)

bench:
	@$(PREPARE) matplotlib tqdm
	$(BIN)/python benchmarks/collectives.py $(ARGS)

report:
	@$(PREPARE) pytest matplotlib tqdm $(if $(shell command -v mpirun),mpi4py)
	$(BIN)/python tools/report.py $(ARGS)

lint:
	@$(PREPARE) ruff mypy matplotlib tqdm
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy
	$(BIN)/python -m mypy launcher/setup.py
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/tidy.py $(CLANG_TIDY)

format:
	@$(PREPARE) ruff
	$(BIN)/python -m ruff format
	clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist yali_torch/*.so yali_torch/_build.json launcher/yali_nccl/*.so *.egg-info launcher/*.egg-info
