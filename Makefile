# A short way into the CMake project.
#
#   make             the library and the command, in build/
#   make bench       the main job, on a GPU if there is one; ARGS="--tokens 4096" adds flags
#   make dist        a manylinux wheel for every GPU, and a source distribution, in build/dist/
#   make test        installs what is missing, lints, and runs each test once where it matters
#   make test-full   the same with every test in every setting, on Arm, and on other PyTorch releases
#   make format      make install [PREFIX=/usr/local]      make clean
#
# CONTRIBUTING.md lists the steps of the tests, each of which is a target too.

BUILD ?= build
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
PYTHON ?= python3
VENV ?= $(BUILD)/venv
OLDEST_VENV ?= $(BUILD)/venv-oldest
NEWEST_VENV ?= $(BUILD)/venv-newest
DIST_VENV ?= $(BUILD)/venv-dist
MAKEFLAGS += --no-print-directory
# Without cached bytecode, each import of PyTorch takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

SOURCES = $(shell find include src tools tests examples benchmarks -regex '.*\.\(c\|h\|cpp\|cu\|cuh\)')

.PHONY: all bench install clean format configure dist test test-full configure-test build-test \
	build-sanitized build-aarch64 wheel lint lint-style lint-types lint-c check check-sanitized \
	check-aarch64 check-python check-oldest check-newest check-frameworks

all: configure
	cmake --build $(BUILD) -j $(JOBS) --target tokenyard tokenyard_static tokenyard_command

bench: all
	$(BUILD)/tokenyard bench $(ARGS)

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD)

format: needs-lint $(VENV)/ready
	clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

configure: needs-build
	cmake -S . -B $(BUILD) $(CMAKE_FLAGS)

# ---- A release ----------------------------------------------------------------------------------

# Zig's Clang brings the headers and symbols of an old glibc, so this takes no container. Only
# Python's headers come from this machine, and libgcc, since Zig's own __builtin_cpu_supports denies
# every feature. The wheel is built from the source distribution.
GLIBC = 2.28
MACHINE := $(shell uname -m)
COMPLETE = ON
DIST_FLAGS = -DTY_COMPLETE=$(COMPLETE) -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON \
	-DCMAKE_C_STANDARD_LIBRARIES=$(shell $(CC) -print-libgcc-file-name) $(CMAKE_FLAGS)

dist: needs-dist $(DIST_VENV)/ready
	rm -rf $(BUILD)/dist $(BUILD)/untagged && mkdir -p $(BUILD)/dist
	CC='$(abspath $(DIST_VENV))/bin/python-zig cc -target $(MACHINE)-linux-gnu.$(GLIBC)' \
	CFLAGS='-idirafter /usr/include' ZIG_GLOBAL_CACHE_DIR=$(abspath $(BUILD))/zig \
	CMAKE_ARGS='$(DIST_FLAGS)' CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
		$(LOW) $(DIST_VENV)/bin/python -m build --no-isolation -o $(BUILD)/untagged \
		> $(BUILD)/dist.log 2>&1 || { cat $(BUILD)/dist.log; exit 1; }
	PATH=$(abspath $(DIST_VENV))/bin:"$$PATH" auditwheel repair -w $(BUILD)/dist --only-plat \
		--plat manylinux_$(subst .,_,$(GLIBC))_$(MACHINE) $(BUILD)/untagged/*.whl
	mv $(BUILD)/untagged/*.tar.gz $(BUILD)/dist

# ---- All tests ----------------------------------------------------------------------------------

STEPS = lint check-python check check-sanitized

test: needs-test
	@$(MAKE) -j --output-sync=line TOGETHER=1 $(STEPS)

test-full: needs-test-full
	@$(MAKE) -j --output-sync=line --keep-going TOGETHER=1 FULL=1 $(STEPS) check-aarch64 \
		check-oldest check-newest check-frameworks

# Tests have deadlines, so their steps take turns. The time that they leave idle goes to the builds
# for later steps, and then to the linters.
ifdef TOGETHER
LOW = nice -n 19
IDLE := $(shell chrt --idle 0 true 2>/dev/null && echo chrt --idle 0 || echo $(LOW))
IN_TURN = flock -o $(BUILD)
endif

# ---- Builds for the tests -----------------------------------------------------------------------

# Kernels are compiled for this machine's GPU only. Without one they never run, so their machine
# code is not optimised, which would take most of the time. The wheel has all architectures.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
	sed -n 's/^\([0-9]*\)\.\([0-9]\)$$/sm_\1\2/p' | sort -u | paste -sd ';')
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING \
	$(if $(shell command -v ccache),$(foreach l,C CXX,-DCMAKE_$l_COMPILER_LAUNCHER=ccache))

configure-test: needs-test
	$(CONFIGURE) -B $(BUILD)/test '-DTY_CUDA_ARCHS=$(or $(GPU),sm_90)' -DTY_PYTHON=ON \
		-DTY_NEWEST_FABRIC=$(NEWEST_FABRIC) \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(CMAKE_FLAGS)

build-test: configure-test
	$(if $(GPU),,NVCC_APPEND_FLAGS=-Xptxas=-O0) $(IN_TURN) cmake --build $(BUILD)/test -j $(JOBS)
	cmake --install $(BUILD)/test --component python --prefix python

# The sanitizers see only host code.
build-sanitized: needs-test
	$(CONFIGURE) -B $(BUILD)/sanitized $(CMAKE_FLAGS) -DTY_CUDA=OFF \
		-DTY_SANITIZE=address,undefined -DCMAKE_C_FLAGS_RELEASE=-O1
	$(LOW) cmake --build $(BUILD)/sanitized -j $(JOBS)

# The CUDA back end's host code is compiled too, around the kernels that cost least.
build-aarch64: needs-test-full
	CMAKE_TOOLCHAIN_FILE=$(abspath cmake/aarch64.cmake) \
		$(CONFIGURE) -B $(BUILD)/aarch64 -DTY_CUDA_ARCHS=compute_90 $(CMAKE_FLAGS)
	$(LOW) cmake --build $(BUILD)/aarch64 -j $(JOBS) --target tokenyard tokenyard_command suite

# The release's, with as much as this machine can build. All environments import it from installed/.
wheel: COMPLETE = OFF
wheel: dist $(VENV)/ready
	rm -rf $(BUILD)/installed
	$(VENV)/bin/pip install -q --no-deps --target $(BUILD)/installed $(BUILD)/dist/*.whl ./deep_ep

# ---- Lint ---------------------------------------------------------------------------------------

lint: lint-style lint-types lint-c

lint-style: needs-lint $(VENV)/ready
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/python tools/check_layers.py
	@clang-format --dry-run --Werror $(SOURCES)

lint-types: $(VENV)/ready
	$(IDLE) $(VENV)/bin/mypy

# Every check runs on every file. The static analyzer takes most of the time, so without FULL it
# follows fewer paths through each function.
SHALLOW = $(addprefix -extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=10000)

lint-c: configure-test
	$(IDLE) run-clang-tidy -quiet -p $(BUILD)/test -j $(JOBS) $(if $(FULL),,$(SHALLOW)) \
		> $(BUILD)/clang-tidy.log 2>&1 || \
		{ grep -v -e '^clang-tidy' -e ' generated\.$$' $(BUILD)/clang-tidy.log; exit 1; }

# ---- C tests. tests/CMakeLists.txt explains the labels ------------------------------------------

# $(call ctest,DIRECTORY,LABELS TO LEAVE OUT,FLAGS): first the tests that sleep, then the others.
CTEST = $(IN_TURN) ctest --output-on-failure
define ctest
	$(CTEST) --test-dir $1 $3 -j $$((2 * $(JOBS))) -L timed -LE '$2'
	$(CTEST) --test-dir $1 $3 -j $$((1 + $(JOBS))) -LE 'timed|$2' --no-tests=error
endef

# Without FULL, this runs only what the sanitized build cannot, and the CPU's optimised loops.
check: build-test
ifdef FULL
	$(call ctest,$(BUILD)/test,short)
else
	$(call ctest,$(BUILD)/test,full|slow,-R '^(cuda|emulator|model|cpu_avx|cpu_portable)')
endif

# libfabric 2 comes from conda-forge, if there is a program to install it with.
ifdef FULL
CONDA := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
NEWEST_FABRIC = $(if $(CONDA),$(abspath $(BUILD))/libfabric)
check: $(NEWEST_FABRIC)
$(abspath $(BUILD))/libfabric:
	$(CONDA) create -q -y -p $@ --override-channels -c conda-forge 'libfabric>=2'
endif

check-sanitized: build-sanitized
	$(call ctest,$(BUILD)/sanitized,$(if $(FULL),short,full)|slow,-E ^model)

check-aarch64: build-aarch64
	$(call ctest,$(BUILD)/aarch64,short,-R ^qemu)

# ---- Python tests -------------------------------------------------------------------------------

IN_PLACE = PYTHONPATH=$(abspath python):$(abspath deep_ep/src)
# Python runs the drop-in's import hook only in site-packages, so its folder is named too.
INSTALLED = PYTHONPATH=$(abspath $(BUILD)/installed):$(abspath $(BUILD)/installed/tokenyard_deep_ep) \
	PATH=$(abspath $(BUILD)/installed/bin):"$$PATH"
# A test's ranks count on having the GPU to themselves. More workers would mostly import PyTorch.
PYTEST = bin/pytest -q --durations=5 $(if $(GPU),,-n 2 --dist worksteal)

ifdef FULL
check-python: build-test build-sanitized wheel
	$(INSTALLED) $(IN_TURN) $(VENV)/$(PYTEST) --build=$(BUILD)/test \
		--wheel="$$(ls $(BUILD)/dist/*.whl)"
	$(INSTALLED) $(IN_TURN) $(VENV)/$(PYTEST) --build=$(BUILD)/sanitized tests/cli
else
check-python: build-test $(VENV)/ready
	$(IN_PLACE) $(IN_TURN) $(VENV)/$(PYTEST) --build=$(BUILD)/test -m 'not slow'
endif

check-oldest: $(OLDEST_VENV)/ready wheel
check-newest: $(NEWEST_VENV)/ready wheel
check-oldest check-newest:
	$(INSTALLED) $(IN_TURN) $(<D)/$(PYTEST) tests/python/test_nn*

check-frameworks: $(BUILD)/frameworks/ready wheel
	CUDA_VISIBLE_DEVICES= $(INSTALLED) $(IN_TURN) $(VENV)/$(PYTEST) --frameworks=$(<D) \
		tests/deep_ep/frameworks tests/python/test_microscaling.py::test_as_torchao

# ---- What the machine needs ---------------------------------------------------------------------

$(VENV)/ready: GROUP = test
$(OLDEST_VENV)/ready: GROUP = test-oldest
$(NEWEST_VENV)/ready: GROUP = test-newest
$(DIST_VENV)/ready: GROUP = dist
$(addsuffix /ready,$(VENV) $(OLDEST_VENV) $(NEWEST_VENV) $(DIST_VENV)): pyproject.toml | needs-python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q 'pip>=25.1'
	$(@D)/bin/pip install -q --no-compile --group $(GROUP)
	touch $@

# Only their Python source is used, so the version of Python that a wheel is for does not matter.
$(BUILD)/frameworks/ready: pyproject.toml | $(VENV)/ready
	rm -rf $(@D)
	$(VENV)/bin/pip install -q --no-compile --no-deps --only-binary :all: --python-version 3.12 \
		--target $(@D) --group frameworks
	touch $@

needs-%:
	@.ci/needs $*
