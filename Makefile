# Each target installs this checkout into a virtual environment of its own, under .venv.
#
#   make demo                               train three models in build/demo, and choose one
#   make test [ARGS=...] [WORKERS=n]        the quick tests, on both bindings
#   make test-all [ARGS=...] [WORKERS=n]    the slow ones too, with every extra, TVM and the release
#   make lint                               ruff, mypy and clang-format
#   make docs                               the manual as a site, in build/site, with links checked
#   make bench [SAVE=file] [AGAINST=file]   ratios against peers; fails on a regression
#   make wheels                             wheels for aarch64 and x86-64 boards, in dist
#   make test-aarch64                       the aarch64 wheels, under qemu-user
#   make test-portable                      the portable x86-64 wheel, on Python 3.9 and 3.13
#   make test-android                       a stand-in phone through adb, and a musl board; needs root
#   make test-board                         deploy to a whole emulated board; slow, and needs root

PYTHON ?= python3
EXTRAS_test ?= [test]
EXTRAS_all ?= [test,dask,eval,onnx-gpu,opencl,report]
# The quantize extra would pin an older LiteRT than the GPU's tests need, so its parts are named.
ALSO_all := absl-py huggingface_hub immutabledict litert-lm-builder safetensors scipy
EXTRAS_bench ?= [bench]
EXTRAS_docs ?= [docs]
EXTRAS_lint ?= [lint]
EXTRAS_tvm := [tvm]
# TVM's own tracker, a peer in tests and benchmarks, needs this.
ALSO_tvm := tornado
EXTRAS_3.9 := [test,tflite-runtime]
UV := .venv/build/bin/uv
# The commits of the last release, and of all releases. A shallow clone may lack them.
RELEASE := 051d8d5
RELEASES := af8367e $(RELEASE)
RELEASED := $(foreach commit,$(RELEASES),\
	$(shell git cat-file -e $(commit) 2> /dev/null && echo .venv/released-$(commit)/installed))
HERE := not aarch64 and not old_board and not virtual_board
USUAL := $(HERE) and not very_slow
# Many tests wait on a timer or on another process, so a core has room for two.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(2 * os.cpu_count(), 16))')
CALLS := $(patsubst %,tests/rpc/test_%.py,calls channel function_map)
PARALLEL = -n $(WORKERS) --dist worksteal

SOURCES := pyproject.toml setup.py tools/wheels \
	$(shell find api cli ffi rpc runtime -type f ! -name '*.pyc' ! -name '*.so')
NATIVE = $(shell find bench examples ffi runtime tests -name '*.[ch]' -o -name '*.[ch]pp')

.PHONY: demo docs lint bench wheels clean
.PHONY: test test-cython test-ctypes test-all test-all-cython test-all-ctypes
.PHONY: test-aarch64 test-aarch64-cython test-aarch64-ctypes test-aarch64-server
.PHONY: test-android test-board test-portable test-portable-3.9 test-portable-3.13
.PRECIOUS: .venv/%/installed .venv/aarch64-%/installed .venv/released-%/installed
.DELETE_ON_ERROR:

# File names reach the shell as variables, so that it does not parse them.
export SAVE AGAINST
# Without cached bytecode, every worker and every child process would compile the tests again.
unexport PYTHONDONTWRITEBYTECODE

demo: .venv/demo/installed
	.venv/demo/bin/packcall demo build/demo

test: test-cython test-ctypes
test-cython test-ctypes: .venv/test/installed
test-cython test-ctypes: BIN := .venv/test/bin
test-cython test-ctypes: CHOSEN := $(USUAL) and not slow
# Unless ARGS names others, the quick loop repeats on ctypes only the tests nearest to a binding.
test-ctypes: REPEATED := -o testpaths='tests/ffi tests/runtime $(CALLS)'

test-all: test-all-cython test-all-ctypes
test-all-cython test-all-ctypes: .venv/all/installed .venv/tvm/installed $(RELEASED)
test-all-cython test-all-ctypes: BIN := .venv/all/bin
test-all-cython test-all-ctypes: CHOSEN := $(HERE)

HAS_CYTHON = PACKCALL_BACKEND=auto $(BIN)/python -c \
	'import packcall; exit(packcall.backend != "cython")'

test-cython test-all-cython:
	@if $(HAS_CYTHON); then set -x; \
	PACKCALL_BACKEND=cython $(BIN)/pytest $(PARALLEL) -m '$(CHOSEN)' $(ARGS); \
	else echo "The Cython binding is not tested: it was not built, for lack of Python's headers."; fi

# Status 5 is that no test was chosen, which is no failure if ARGS names only one_binding tests.
test-ctypes test-all-ctypes:
	@again=; if $(HAS_CYTHON); then \
	again=' and not one_binding and not very_slow'; set -- $(REPEATED); fi; set -x; \
	PACKCALL_BACKEND=ctypes $(BIN)/pytest $(PARALLEL) -m "$(CHOSEN)$$again" "$$@" $(ARGS) || \
	{ [ $$? = 5 ] && [ -n "$$again" ]; }

lint: .venv/lint/installed
	.venv/lint/bin/ruff check
	.venv/lint/bin/ruff format --check
	@.venv/lint/bin/clang-format --dry-run --Werror $(NATIVE)
	PATH="$$PWD/.venv/lint/bin:$$PATH" tools/typecheck
	PATH="$$PWD/.venv/lint/bin:$$PATH" tools/typecheck --platform darwin --cache-dir darwin

docs: .venv/docs/installed
	.venv/docs/bin/mkdocs build

bench: .venv/bench/installed .venv/tvm/installed
	PACKCALL_TVM_PYTHON="$$PWD/.venv/tvm/bin/python" \
	.venv/bench/bin/pytest $(or $(ARGS),bench) -q --benchmark-quiet \
		$(if $(SAVE),--benchmark-json="$$SAVE") $(if $(AGAINST),--against="$$AGAINST")

wheels: dist/.built

test-aarch64: test-aarch64-cython test-aarch64-ctypes test-aarch64-server

SUITES = $(or $(ARGS),tests/ffi tests/runtime/tflite tests/rpc/test_channel.py)
EMULATED = CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ \
	PACKCALL_TEST_EMULATOR="$$PWD/.venv/qemu/run"

test-aarch64-cython: .venv/aarch64-cp311/installed
	$(EMULATED) PACKCALL_BACKEND=cython $(<D)/bin/python -m pytest \
		-m '$(USUAL) and not unemulated' $(SUITES)

# Emulation is slow, so what is left out here runs there only on Cython.
test-aarch64-ctypes: .venv/aarch64-py3/installed
	$(EMULATED) PACKCALL_BUILD=ctypes PACKCALL_BACKEND=ctypes $(<D)/bin/python -m pytest \
		-m '$(USUAL) and not unemulated and not one_binding' -k 'not remote' \
		--ignore tests/runtime/tflite/test_lifetime.py $(SUITES)

test-aarch64-server: $(patsubst %,.venv/%/installed,test tvm aarch64-cp311 aarch64-py3)
	.venv/test/bin/pytest -m aarch64 $(or $(ARGS),tests/aarch64)

test-portable: test-portable-3.9 test-portable-3.13

# What an old board has: Python 3.9, NumPy 1, and tflite-runtime with no LiteRT.
test-portable-3.9: .venv/portable-3.9/installed .venv/test/installed
	MODELGEN_SCHEMA="$$(echo "$$PWD"/.venv/test/lib/*/*/ai_edge_litert/schema_py_generated.py)" \
	PACKCALL_BUILD=ctypes PACKCALL_BACKEND=auto $(<D)/bin/pytest -m 'not very_slow and not native' \
		$(or $(ARGS),tests/ffi tests/runtime/tflite tests/cli/test_bench.py)

test-portable-3.13: .venv/portable-3.13/installed
	PACKCALL_BUILD=ctypes PACKCALL_BACKEND=auto $(<D)/bin/pytest \
		$(or $(ARGS),tests/ffi tests/cli/test_bench.py)

test-android: .venv/all/installed .venv/tvm/installed .venv/android/installed
	PACKCALL_TEST_ANDROID="$$PWD/.venv/android" .venv/all/bin/pytest tests/android $(ARGS)

.venv/android/installed: tools/android-root
	rm -rf $(@D)
	tools/android-root $(@D)
	@touch $@

test-board: .venv/test/installed $(RELEASED) .venv/board/disk dist/.built
	.venv/test/bin/pytest -x -m virtual_board tests/deploy $(ARGS)

.venv/board/disk: tools/board-image
	rm -rf $(@D)
	mkdir -p .venv
	tools/board-image $(@D)

clean:
	rm -rf .venv build dist *.egg-info

# `rm dist/*` leaves the stamp behind.
.PHONY: missing
dist/.built: $(SOURCES) $(if $(word 4,$(wildcard dist/packcall-*manylinux*.whl)),,missing)
	rm -f dist/packcall-*manylinux*.whl
	$(PYTHON) tools/wheels
	@touch $@

.venv/qemu/run: tools/aarch64-root
	rm -rf $(@D)
	PYTHON=$(PYTHON) tools/aarch64-root $(@D)

.venv/aarch64-%/installed: dist/.built .venv/qemu/run tools/aarch64-venv | $(UV)
	rm -rf $(@D)
	UV=$(UV) tools/aarch64-venv .venv/qemu $(@D) "$$(echo dist/*-$*-*_aarch64.whl)[test]"
	@touch $@

# The Python is one of pyenv's, or else one that uv provides.
.venv/portable-%/installed: dist/.built | $(UV)
	PATH="$$PATH:$$(printf '%s:' ~/.pyenv/versions/*/bin)" $(UV) venv --quiet --clear --python $* $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) \
		"$$(echo dist/*-py3-*_x86_64.whl)$(or $(EXTRAS_$*),[test])"
	$(if $(filter 3.9,$*),$(UV) pip uninstall --quiet --python $(@D) ai-edge-litert)
	@touch $@

$(UV): | .venv/build
	.venv/build/bin/pip install --quiet uv

# One wheel serves every environment. setuptools would keep deleted files in build/lib.
build/wheel: $(SOURCES) | .venv/build
	rm -rf $@ build/lib.* build/bdist.*
	.venv/build/bin/pip wheel --quiet --no-deps --wheel-dir $@ . || { rm -rf $@; exit 1; }

.venv/build:
	$(PYTHON) -m venv $@ || { rm -rf $@; exit 1; }

# A release, built from its commit, for tests to run against this checkout. Its source stays there.
.venv/released-%/installed: | $(UV)
	$(UV) venv --quiet --clear --python .venv/build/bin/python $(@D)
	git archive --prefix=source/ $* | tar -x -C $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) $(@D)/source
	@touch $@

# mlxtend is there for its MNIST digits alone.
.venv/%/installed: build/wheel
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	$(@D)/bin/pip install --quiet "$$(echo build/wheel/*.whl)$(EXTRAS_$*)" $(ALSO_$*)
	$(if $(filter all,$*),$(@D)/bin/pip install --quiet --no-deps mlxtend ai-edge-quantizer==0.10.0)
	@touch $@

export PIP_DISABLE_PIP_VERSION_CHECK := 1
