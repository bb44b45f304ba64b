# The front door. Everything is installed into .venv and built in build/.
#
#   make demo    run a real model, on the GPU if there is one
#   make test    run the C and Python tests (test-c and test-python run one half)
#   make lint    check formatting, lints, types and layering (make format repairs the first)
#   make fuzz    run each parser's libFuzzer target, with clang
#
# PYTHON=/path/to/python uses an environment that has the packages already, and installs nothing.
# SANITIZE=address,undefined (or thread) builds the C tests with sanitizers.
# C_TEST=test_cache builds and runs that C test alone.

PYTHON = .venv/bin/python
SANITIZE =
WERROR = OFF
JOBS := $(shell nproc)
C_TEST =
PYTEST_FLAGS =
FUZZ_SECONDS = 300
CLANG_FORMAT = clang-format-14
CLANG_TIDY = clang-tidy-14

ifeq ($(origin PYTHON),file)
  packages = .venv/$(1).installed
endif
interpreter := $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(shell command -v $(PYTHON)))
export PATH := $(dir $(interpreter)):$(PATH)

comma := ,
c_build := build/$(or $(subst $(comma),-,$(SANITIZE)),release)
configure = cmake -G Ninja --log-level=WARNING -DSF_TESTS=ON -DSF_WERROR=$(WERROR)
c_files = $(shell find $(wildcard include src python/ext cli tests examples bench) \
                       -name '*.[ch]' -o -name '*.cuh')

.PHONY: build demo test test-c test-python format fuzz clean
.PHONY: lint lint-python lint-c lint-c-style lint-c-analysis
.NOTPARALLEL:

build: build/release/build.ninja
	cmake --build build/release -j $(JOBS)

demo: $(call packages,demo) build/release/build.ninja
	cmake --build build/release -j $(JOBS) --target _C
	PYTHONPATH=python $(interpreter) examples/demo.py

test: test-c test-python

test-c: $(c_build)/build.ninja
	cmake --build $(c_build) -j $(JOBS) $(if $(C_TEST),--target $(C_TEST))
	cd $(c_build) && OMP_WAIT_POLICY=passive ctest -j $(JOBS) --output-on-failure --no-tests=error \
	  $(if $(C_TEST),-R '^$(C_TEST)$$')

test-python: $(call packages,test) build
	OMP_WAIT_POLICY=passive $(interpreter) -m pytest -q --dist=loadfile -n $(JOBS) --maxprocesses=8 \
	  $(PYTEST_FLAGS)

lint: lint-python lint-c

lint-python: $(call packages,test) $(call packages,lint)
	$(interpreter) -m ruff format --check .
	$(interpreter) -m ruff check .
	$(interpreter) -m mypy
	$(interpreter) .ci/check_imports.py

lint-c: lint-c-style lint-c-analysis

lint-c-style: $(call packages,build)
	$(interpreter) .ci/check_layers.py
	@echo $(CLANG_FORMAT) --dry-run; $(CLANG_FORMAT) --dry-run -Werror $(c_files)

lint-c-analysis: build
	@echo $(CLANG_TIDY); printf '%s\n' $(filter %.c,$(c_files)) | \
	  xargs -n 4 -P $(JOBS) $(CLANG_TIDY) --quiet -p build/release --extra-arg=-fno-caret-diagnostics

format: $(call packages,lint)
	@$(CLANG_FORMAT) -i $(c_files)
	$(interpreter) -m ruff format .

fuzz: $(call packages,build)
	CC=clang $(configure) -B build/fuzz -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	  -DSF_SANITIZE=fuzzer-no-link,address,undefined -DSF_FUZZ_SECONDS=$(FUZZ_SECONDS)
	cmake --build build/fuzz -j $(JOBS) --target fuzz

clean:
	rm -rf build python/shapefuse/*.so

# Configured on every run, so that a changed PYTHON or WERROR takes effect.
build/release/build.ninja: $(call packages,build) FORCE
	$(configure) -B $(@D) -DSF_PYTHON=ON -DPython_EXECUTABLE=$(interpreter)

build/%/build.ninja: $(call packages,build) FORCE
	$(configure) -B $(@D) -DSF_SANITIZE=$(SANITIZE) -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS='-O1 -g1'

FORCE:

.venv/bin/uv:
	@python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed")'
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet uv

# One of pyproject.toml's dependency groups, and the package's entry points. The extension is left
# to the rules above.
.PRECIOUS: .venv/%.installed
.venv/%.installed: pyproject.toml .venv/bin/uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python --group $* --editable . \
	  --config-settings-package shapefuse:wheel.cmake=false
	touch $@
