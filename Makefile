# A short way into the CMake project.
#
#   make           the library and the command, in build/
#   make bench     the main job, on a GPU if there is one; ARGS="--tokens 4096" adds flags
#   make test      installs what is missing, then lint, the C tests, the same under sanitizers,
#                  and the Python tests, in a virtual environment of their own
#   make lint      make format      make install [PREFIX=/usr/local]      make clean

BUILD ?= build
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
PYTHON ?= python3
VENV ?= $(BUILD)/venv
MAKEFLAGS += --no-print-directory

SOURCES = $(shell find include src tools tests examples -regex '.*\.\(c\|h\|cpp\|cu\|cuh\)')
CTEST = ctest --output-on-failure --no-tests=error

.PHONY: all bench test check check-sanitized check-python lint format install clean configure everything
.NOTPARALLEL:

all: configure
	cmake --build $(BUILD) -j $(JOBS) --target tokenyard tokenyard_static tokenyard_command

bench: all
	$(BUILD)/tokenyard bench $(ARGS)

# Each step can also be run by itself.
test: needs-test lint check check-sanitized check-python

check: everything
	$(CTEST) --test-dir $(BUILD)

# The sanitizers see only host code, and the model's checks have none.
check-sanitized: needs-build
	cmake -S . -B $(BUILD)/sanitized $(CMAKE_FLAGS) -DTY_CUDA=OFF -DTY_SANITIZE=address,undefined
	cmake --build $(BUILD)/sanitized -j $(JOBS)
	$(CTEST) --test-dir $(BUILD)/sanitized --exclude-regex '^model' --label-exclude slow

check-python: $(VENV)/ready
	$(VENV)/bin/pip install -q --no-deps --force-reinstall -Cbuild-dir=$(BUILD)/wheel . ./deep_ep
	$(VENV)/bin/pytest tests/python tests/deep_ep

lint: needs-lint $(VENV)/ready
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(PYTHON) tools/check_layers.py
	clang-format --dry-run --Werror $(SOURCES)
	cmake -S . -B $(BUILD)/lint $(CMAKE_FLAGS) -DTY_PYTHON=ON -DPython_ROOT_DIR=$(abspath $(VENV))
	run-clang-tidy -quiet -p $(BUILD)/lint -j $(JOBS) > $(BUILD)/clang-tidy.log 2>&1 || \
		{ grep -v -e '^clang-tidy' -e ' generated\.$$' $(BUILD)/clang-tidy.log; exit 1; }

format: needs-lint $(VENV)/ready
	clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD)

configure: needs-build
	cmake -S . -B $(BUILD) $(CMAKE_FLAGS)

everything: configure
	cmake --build $(BUILD) -j $(JOBS)

$(VENV)/ready: pyproject.toml | needs-python
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q 'pip>=25.1'
	$(VENV)/bin/pip install -q --group test
	touch $@

needs-%:
	@.ci/needs $*
