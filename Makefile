# Each target installs and builds what it needs, so any of them works first on a fresh machine.
#
#   make setup        install what is missing, and build the package into .venv/
#   make demo         generate text with a small model
#   make selftest     check each device of this machine, and write build/selftest.txt
#   make test         run the C++ and Python tests
#   make test-metal   run the Metal back end's tests against the stand-in, on Linux
#   make test-cuda-mock  compile the CUDA kernels for each card, and check them against its limits
#   make test-ecosystem  run packages from PyPI on ferrule and on MLX, and compare the results
#   make cross-macos  compile and link for macOS, and test the NEON kernels under qemu, on Linux
#   make lint         check format, style, types and include layers; `make format` mends the format
#   make bench        compare with PyTorch, MLX or JAX, and transformers (DEVICE=gpu for the GPU)
#   make sanitize     run the C++ tests under the thread, address and undefined-behaviour sanitizers
#   make fuzz         fuzz each parser of files and sizes, for FUZZ_SECONDS
#   make docs         write the API reference and the chart of speeds again
#   make wheel        build a wheel and a source distribution into dist/
#   make clean        remove what was built, but keep .venv/

ifeq ($(shell uname),Darwin)
# Apple's own Python is too old.
PYTHON ?= python3.12
endif
PYTHON ?= python3
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
WERROR ?= OFF
DEVICE ?= cpu
FUZZ_SECONDS ?= 600
# NVIDIA's libraries are large, so they are installed only where there is a driver.
EXTRAS ?= llm,examples,dev$(addprefix $(comma),$(shell scripts/cuda-extra.sh))

# Or ccache would pass over files that use a precompiled header.
export CCACHE_SLOPPINESS ?= pch_defines,time_macros
# Or it would hash that header, of 100 MB, again for each file.
export CCACHE_INODECACHE ?= true

comma := ,
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
BUILD := build/release
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DFERRULE_BUILD_TESTS=ON \
  -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)
CTEST = ctest --output-on-failure --timeout 1200 --parallel $(JOBS)
# Python finds the NVRTC that pip installed by itself; the C++ tests are told.
WITH_NVRTC = LD_LIBRARY_PATH="$$(echo "$(VENV)"/lib/python*/site-packages/nvidia/cu13/lib)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"
PYTEST = "$(BIN)/pytest" --quiet --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal
CPP_FILES = $(shell find include src python/src tests examples bench -name '*.cpp' -o -name '*.h')

.PHONY: setup system configure demo selftest test test-metal test-cuda-mock test-ecosystem cross-macos lint format bench sanitize fuzz docs wheel clean
.DELETE_ON_ERROR:

setup: configure
	@cmake --build $(BUILD) --parallel $(JOBS) --target ferrule_stubs
	@cmake --install $(BUILD) --component python --prefix python >/dev/null

system:
	@PYTHON="$(PYTHON)" scripts/install-system-packages.sh build

# pip installs the dependencies, the command and a path to python/. The extension is left to CMake,
# so that the package and the C++ tests share one incremental build.
.venv/installed: pyproject.toml | system
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	SKBUILD_WHEEL_CMAKE=false SKBUILD_EDITABLE_MODE=inplace \
	  "$(BIN)/pip" install --quiet --editable '.[$(EXTRAS)]'
	@touch $@

configure: .venv/installed | system
	@$(CONFIGURE) -B $(BUILD) -DFERRULE_WERROR=$(WERROR) -DFERRULE_BUILD_PYTHON=ON \
	  -DPython_EXECUTABLE="$(BIN)/python" >/dev/null

demo: setup
	@"$(BIN)/python" scripts/demo.py

selftest: setup
	@rm -f build/selftest.txt
	"$(BIN)/ferrule" selftest --report build/selftest.txt

test: setup
	@cmake --build $(BUILD) --parallel $(JOBS)
	$(WITH_NVRTC) $(CTEST) --test-dir $(BUILD) --label-exclude metal
	$(PYTEST)

test-metal: setup
	@scripts/install-system-packages.sh metal
	@cmake --build $(BUILD) --parallel $(JOBS)
	$(CTEST) --test-dir $(BUILD) --label-regex metal --no-tests=error
	LD_PRELOAD="$(CURDIR)/$(BUILD)/tests/metal/libmetal_stand_in.so" \
	  $(PYTEST) --capture=sys --stand-in tests/python tests/metal

# The oldest NVRTC that the extra `cuda12` allows.
build/nvrtc12/installed: | .venv/installed
	"$(BIN)/pip" install --quiet --upgrade --target build/nvrtc12 'nvidia-cuda-nvrtc-cu12==12.4.*'
	@touch $@

# CUDA_MOCK=all runs every workload on every card.
test-cuda-mock: setup build/nvrtc12/installed
	@cmake --build $(BUILD) --parallel $(JOBS) --target cuda_mock
	$(PYTEST) tests/cuda_mock

# An environment of its own, unless ECOSYSTEM names one, sees this tree's package. The real MLX lies
# beside it. mflux pins versions that the others refuse, so it comes without its dependencies.
ECOSYSTEM ?= $(CURDIR)/build/ecosystem
ECOSYSTEM_PIP = "$(ECOSYSTEM)/bin/python" -m pip install --quiet --no-compile

test-ecosystem: setup
	test -x "$(ECOSYSTEM)/bin/python" || $(PYTHON) -m venv "$(ECOSYSTEM)"
	"$(ECOSYSTEM)/bin/python" -c 'import site, sys; print(sys.argv[1], file=open(site.getsitepackages()[0] + "/ferrule.pth", "w"))' "$(CURDIR)/python"
	"$(ECOSYSTEM)/bin/python" -m ferrule provide-mlx
	$(ECOSYSTEM_PIP) --requirement tests/ecosystem/requirements.txt
	$(ECOSYSTEM_PIP) --no-deps mflux
	$(ECOSYSTEM_PIP) --upgrade --target "$(ECOSYSTEM)/real-mlx" 'mlx[cpu]'
	"$(ECOSYSTEM)/bin/python" -m pytest --quiet tests/ecosystem

cross-macos: | system
	@scripts/install-system-packages.sh cross
	PYTHON="$(PYTHON)" JOBS=$(JOBS) scripts/cross.sh macos
	PYTHON="$(PYTHON)" JOBS=$(JOBS) scripts/cross.sh neon

# mypy reads the extension's stubs, and clang-tidy the build's flags and generated headers.
lint: setup
	@scripts/install-system-packages.sh lint
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	"$(BIN)/python" scripts/check_layers.py
	@echo clang-format; clang-format --dry-run --Werror $(CPP_FILES)
	"$(BIN)/python" scripts/tidy.py $(BUILD) --jobs $(JOBS)

format: .venv/installed
	@scripts/install-system-packages.sh lint
	"$(BIN)/ruff" check --select I --fix --quiet
	"$(BIN)/ruff" format
	@echo clang-format; clang-format -i $(CPP_FILES)

# The peers get an environment of their own, unless PEER_PYTHON names one that has them.
ifndef PEER_PYTHON
export PEER_PYTHON := $(CURDIR)/build/peers/bin/python
bench: build/peers/installed-$(DEVICE)
endif
PEERS = torch torch-compile $(if $(filter gpu,$(DEVICE)),jax,mlx)

build/peers/installed-%: | system
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet numpy torch transformers \
	  '$(if $(filter gpu,$*),jax[cuda13],mlx[cpu])' jax
	@touch $@

bench: setup
	for skew in 0 1; do \
	  "$(BIN)/python" bench/yardstick.py --device $(DEVICE) --skew $$skew ferrule $(PEERS) && \
	  "$(BIN)/python" bench/bandwidth.py --device $(DEVICE) --skew $$skew || exit; \
	done
	"$(BIN)/python" bench/host.py
	-"$(BIN)/python" bench/sweep.py --device $(DEVICE)
	"$(BIN)/python" bench/programs.py --device $(DEVICE) ferrule torch jax
	"$(BIN)/python" bench/networks.py --device $(DEVICE)
	"$(BIN)/python" bench/training.py --device $(DEVICE)
	"$(BIN)/python" bench/models.py --device $(DEVICE) \
	  $(if $(filter gpu,$(DEVICE)),,--prompt 128 --context 512 smollm2 smollm2-4bit)
	"$(BIN)/python" bench/generation.py --device $(DEVICE) gpt2-shape smollm2-shape
	"$(BIN)/python" bench/pressure.py --device $(DEVICE) train distances lora stream experts
	-mpirun -np 2 --bind-to none "$(BIN)/python" bench/distributed.py

sanitize: sanitize-thread sanitize-address

SANITIZE = -DCMAKE_BUILD_TYPE=Sanitize \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -fno-omit-frame-pointer -fsanitize=$(1) -fno-sanitize-recover=all"

configure-thread: | system
	@$(CONFIGURE) -B build/sanitize-thread $(call SANITIZE,thread) >/dev/null

# With clang, for libFuzzer. Debian 12's default one is too old for the library.
configure-address: | system
	@scripts/install-system-packages.sh fuzz
	@$(CONFIGURE) -B build/sanitize-address $(call SANITIZE,address$(comma)undefined) \
	  -DCMAKE_CXX_COMPILER=$$(command -v clang++-22 || command -v clang++) \
	  -DFERRULE_BUILD_FUZZER=ON >/dev/null

sanitize-%: configure-%
	@cmake --build build/$@ --parallel $(JOBS)
	ctest --test-dir build/$@ --output-on-failure --timeout 3600 --label-exclude metal

fuzz: setup configure-address
	@cmake --build build/sanitize-address --parallel $(JOBS) --target fuzzer
	PYTHONPATH=tests/python "$(BIN)/python" tests/fuzz/run.py \
	  build/sanitize-address/tests/fuzz/fuzzer build/fuzz --seconds $(FUZZ_SECONDS) --jobs $(JOBS)

docs: setup
	"$(BIN)/python" scripts/write_reference.py docs/api
	"$(BIN)/python" scripts/chart.py

build/packaging/installed: | system
	$(PYTHON) -m venv build/packaging
	build/packaging/bin/pip install --quiet build \
	  'auditwheel; sys_platform == "linux"' 'patchelf; sys_platform == "linux"'
	@touch $@

# auditwheel checks that the wheel needs only what every Linux has, and tags it with the oldest.
wheel: build/packaging/installed
	@rm -rf dist build/untagged
	CMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache) CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  build/packaging/bin/python -m build --sdist --wheel --outdir dist \
	  -Cbuild-dir=build/wheel -Ccmake.define.FERRULE_WERROR=$(WERROR)
ifeq ($(shell uname),Linux)
	@mkdir build/untagged && mv dist/*.whl build/untagged
	PATH="$(CURDIR)/build/packaging/bin:$$PATH" auditwheel repair --wheel-dir dist build/untagged/*.whl
endif
	@ls -l dist

clean:
	rm -rf build dist python/ferrule/core python/ferrule/licenses
	rm -f python/ferrule/*.so python/ferrule/*.so.* python/ferrule/*.dylib
