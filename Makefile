PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
SITE = $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
NATIVE = $(wildcard src/octavo/backends/cpu/native/*)
CPP = $(NATIVE) tests/cpu/avx512.h benchmarks/contest/peak.cpp
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why do leaves change colour in autumn?

AREAS = $(addprefix test-,accuracy gpu graph lora models planning pooling ranks server speculation tiers tpu weights)

.PHONY: $(AREAS)
.PHONY: run serve test test-avx512 test-neon lint format sanitize bench overheads soak served costs stress harness clients

run: $(VENV)/.native
	$(BIN)/octavo generate $(MODEL) "$(PROMPT)" --chat --kv-cache-dtype fp8 --temperature 0

serve: $(VENV)/.native
	$(BIN)/octavo serve $(MODEL) --kv-cache-dtype fp8

# libtpu is not to be had everywhere. Without it, the tests that compile for TPUs are skipped.
test: $(VENV)/.octavo $(VENV)/.group-test
	-$(MAKE) $(VENV)/.group-tpu
	$(BIN)/pytest -q -n 2 --dist loadfile -rfEs

# One area's tests with the slow ones, such as every chip and format. None needs special hardware.
$(AREAS): $(VENV)/.octavo $(VENV)/.group-test
	$(BIN)/pytest -q tests/$(@:test-%=%) -m "" -rP

test-tpu: $(VENV)/.group-tpu

# The kernels of processors that are not here.
test-avx512: $(VENV)/.octavo $(VENV)/.group-test
	$(BIN)/pip install --no-deps --upgrade --target build/emulated . \
		-C build-dir=build/emulate -C cmake.define.OCTAVO_EMULATE_AVX512=ON
	PYTHONPATH=build/emulated:$(SITE) $(BIN)/python -S -m pytest -q tests/cpu -k "avx512 or amx"

test-neon: $(VENV)/.pip
	tests/cpu/neon.sh $(BIN)/python -k neon

lint: $(VENV)/.octavo $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.group-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

# The kernels' tests under ASan and UBSan (GCC), on a copy of the package that is built with them.
sanitize: $(VENV)/.octavo $(VENV)/.group-test
	$(BIN)/pip install --no-deps --upgrade --target build/sanitized . \
		-C build-dir=build/sanitize -C cmake.define.OCTAVO_SANITIZE=ON
	PYTHONPATH=build/sanitized:$(SITE) \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -S -m pytest -q --capture=sys tests/cpu

bench: $(VENV)/.octavo $(VENV)/.group-test
	$(BIN)/python benchmarks/side_by_side.py

overheads soak served costs: $(VENV)/.octavo $(VENV)/.group-test
	$(BIN)/python benchmarks/$@.py

stress: $(VENV)/.octavo $(VENV)/.group-test
	PYTHONPATH=tests $(BIN)/python -m server.stress $(FLAGS)

harness: $(VENV)/.octavo build/harness/.installed
	$(BIN)/python benchmarks/harness.py build/harness/bin/lm_eval

clients: $(VENV)/.octavo build/clients/.installed
	$(BIN)/python benchmarks/clients.py build/clients/bin/python $(FLAGS)

# lm-evaluation-harness and the agent frameworks pin much, so they have environments of their own.
build/%/.installed: pyproject.toml
	$(PYTHON) -m venv build/$*
	build/$*/bin/pip install --quiet "pip>=25.1"
	build/$*/bin/pip install --quiet --group $*
	touch $@

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	touch $@

# Running needs only this processor's kernels. Tests take every instruction set.
$(VENV)/.native: $(VENV)/.pip pyproject.toml CMakeLists.txt $(NATIVE)
	rm -f $(VENV)/.octavo
	$(BIN)/pip install --editable . -C cmake.define.OCTAVO_NATIVE=ON -C build-dir=build/native
	touch $@

$(VENV)/.octavo: $(VENV)/.pip pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/pip install --editable .
	touch $@ $(VENV)/.native

$(VENV)/.group-%: $(VENV)/.pip pyproject.toml
	$(BIN)/pip install --quiet --group $*
	touch $@
