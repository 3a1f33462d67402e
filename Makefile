# Needs Python 3.11 or later and a C++20 compiler. All else is installed into .venv.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find src/bitlane/kernels -type f)
# With an NVIDIA driver, add what the GPU needs.
EXTRAS := $(if $(wildcard /dev/nvidiactl),[cuda])

.PHONY: demo test lint wheel

demo: .venv/built
	$(BIN)/bitlane run -p "What is the capital of France?" --temp 0 -n 64

test: .venv/built .venv/test-tools
	$(BIN)/pytest -n auto

lint: .venv/test-tools .venv/lint-tools .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter %.h %.c %.cpp %.cu,$(SOURCES))

# Into dist/, with the oldest manylinux tag that this system's libraries allow.
wheel: .venv/wheel-tools
	rm -rf build/wheel
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"

.venv/built: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(EXTRAS)"
	touch $@

.venv/%-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --group $*
	touch $@
