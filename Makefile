# The tests' libraries have no builds for the newest Python.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/bin
# Container images often set it, and then each process of the tests compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
NATIVE_SOURCES := pyproject.toml CMakeLists.txt $(shell find cmake csrc -type f)
SOURCES := $(NATIVE_SOURCES) $(shell find python -type f ! -name '*.pyc' ! -name '*.so')
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# The Python whose cmake, ninja and pybind11 make the builds that only the tests use.
BUILD_PYTHON ?= $(abspath $(BIN))/python
CMAKE = PATH="$(dir $(BUILD_PYTHON)):$$PATH" cmake
CONFIGURE = -S . -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE=$(BUILD_PYTHON) -Dpybind11_DIR="$$($(BUILD_PYTHON) -m pybind11 --cmakedir)"

# The tests' installation has CUDA if there is an nvcc, and in CI it must.
ifneq ($(shell command -v nvcc)$(filter true,$(CI)),)
TEST_CUDA := FASTRNN_CUDA=ON CUDAARCHS=$(if $(wildcard /dev/nvidiactl),native,90-real)
endif

# $(VENV) holds one installation at a time, a user's or an editable one, and its stamp says which.
EITHER_STAMP := $(or $(wildcard $(VENV)/editable.stamp),$(VENV)/test.stamp)
LIBRARIES := $(VENV)/has-libraries

.PHONY: demo editable quick test test-slow test-huge fuzz sanitize portability wheels test-wheels lint bench format clean
.PHONY: suite quick-sanitize strict-emulator emulator check-barriers check-headers check-cupy check-libraries gpu-check sass

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/char_rnn.py

editable: $(VENV)/editable.stamp strict-emulator

# Left out: the files that compile, start other processes or import a peer other than PyTorch.
QUICK ?= kernels $(patsubst %,api/test_%.py,calls changed_params errors param_names optimisers params train) \
	$(patsubst %,runtime/test_%.py,extension plans threads) gpu/test_cuda_calls.py gpu/test_cuda_routes.py \
	$(patsubst %,pytorch/test_torch_%.py,cells errors losses modules) convert/test_convert_to_onnx.py
quick: editable
	$(BIN)/pytest -q -n auto --maxprocesses 4 --sample 2 $(addprefix tests/,$(QUICK))

# Side by side, since pip, mypy and the end of each build would leave cores idle.
test:
	$(MAKE) --jobs lint strict-emulator $(VENV)/test.stamp
	$(MAKE) suite

suite: $(VENV)/test.stamp
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

quick-sanitize: $(VENV)/test.stamp
	$(BIN)/python tests/programs/sanitize.py --quick

test-slow: $(VENV)/test.stamp strict-emulator
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal --every-case -m "slow or (emulated and pairwise)"

test-huge: $(VENV)/test.stamp strict-emulator
	$(BIN)/pytest -q -m huge

fuzz: $(VENV)/test.stamp strict-emulator
	$(BIN)/pytest -q tests/kernels/test_properties.py --hypothesis-profile=thorough --hypothesis-show-statistics

sanitize: $(VENV)/test.stamp
	$(BIN)/python tests/programs/sanitize.py

lint: $(LIBRARIES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

portability:
	tests/programs/portability.sh $(ARGS)

wheels:
	PYTHON=$(PYTHON) wheels/build.sh

test-wheels:
	PYTHON=$(PYTHON) wheels/test.sh $(ARGS)

bench: $(VENV)/test.stamp
	$(BIN)/python -m benchmarks $(ARGS)

format: $(LIBRARIES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

strict-emulator: $(LIBRARIES)
	$(MAKE) emulator STRICT=ON

emulator:
	FASTRNN_CUDA=OFF $(CMAKE) $(CONFIGURE) -B build/emulator -DFASTRNN_EMULATOR=ON -DFASTRNN_WERROR=$(STRICT)
	FASTRNN_CUDA=OFF $(CMAKE) --build build/emulator --target emulator

check-barriers: $(VENV)/test.stamp
	$(BIN)/python tests/programs/check_barriers.py

HEADERS ?= build/nvidia-headers
check-headers: | $(HEADERS)
	nvcc -std=c++20 -c -o /dev/null tests/emulator/check_headers.cpp -Icsrc \
		-isystem $(HEADERS)/cutlass_library/source/include -isystem $(HEADERS)/nvidia/cu13/include

build/nvidia-headers: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ "nvidia-cutlass==4.2.*" "nvidia-cublas==13.*"

sass: $(VENV)/test.stamp | build/disassembler
	PATH="build/disassembler/nvidia/cu13/bin:$$PATH" $(BIN)/python tests/programs/count_sass.py \
		$$($(BIN)/python -c "import fastrnn._cuda as module; print(module.__file__)")

build/disassembler: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm

check-cupy: $(VENV)/test.stamp | build/cupy
	PYTHONPATH=build/cupy:tests $(BIN)/python tests/programs/check_cupy.py

build/cupy: | $(BIN)/python
	$(BIN)/pip install --quiet --target $@ "cupy-cuda13x==14.*"

check-libraries: $(EITHER_STAMP)
	$(BIN)/pip install --quiet -r tests/libraries/requirements.txt
	$(BIN)/pytest -q -m libraries -rP tests/libraries tests/scan

gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) tests/programs/gpu_check.py $(PARTS)

clean:
	rm -rf build dist tests/emulator/*.so $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=26.2"

# The tests import a small part of these, so compiling them all to bytecode would be a waste.
$(LIBRARIES): pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --only-deps ".[test]"
	touch $@

$(VENV)/demo.stamp: $(SOURCES) | $(BIN)/python
	rm -f $(VENV)/*.stamp
	$(BIN)/pip install --quiet ".[examples]"
	touch $@

# Warnings are errors here, and a spill in a persistent kernel is a warning.
$(VENV)/wheel: $(SOURCES) | $(BIN)/python
	rm -rf $@
	$(TEST_CUDA) SKBUILD_CMAKE_DEFINE=FASTRNN_WERROR=ON \
		$(BIN)/pip wheel --quiet --no-deps --wheel-dir $@.new .
	mv $@.new $@

$(VENV)/test.stamp: $(VENV)/wheel $(LIBRARIES)
	rm -f $(VENV)/*.stamp
	$(BIN)/pip install --quiet --no-deps --force-reinstall $</*.whl
	touch $@

# Without isolation the build tools stay where they are, and so the objects in build/ stay valid.
$(VENV)/editable.stamp: $(NATIVE_SOURCES) $(LIBRARIES)
	rm -f $(VENV)/*.stamp
	SKBUILD_BUILD_DIR=build/editable SKBUILD_CMAKE_DEFINE=FASTRNN_WERROR=ON \
		$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
