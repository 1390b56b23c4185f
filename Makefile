PYTHON ?= python3
BIN := .venv/bin
# A compiler takes up to 1.5 GiB.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemAvailable/ { n = int($$2 / 1500000); \
	print (n < 1 ? 1 : n < cores ? n : cores) }' /proc/meminfo)

.PHONY: build test demo bench lint format packages clean

build: .venv/requirements-dev.txt
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --verbose --no-build-isolation --no-deps \
		--editable . --config-settings=build-dir=build $(BUILD_SETTINGS)

test lint bench: BUILD_SETTINGS += --config-settings=cmake.define.GRADWELD_TESTS=ON
test: build
	ctest --test-dir build --output-on-failure --no-tests=error --timeout 300
	$(BIN)/python -m pytest

demo: BUILD_SETTINGS += --config-settings=cmake.define.GRADWELD_TESTS=OFF
demo: build
	$(BIN)/python examples/demo.py $(if $(value TEXT),--text "$$TEXT")

bench: build
	$(BIN)/python bench/run.py
	$(BIN)/python bench/collectives.py

lint: build
	scripts/lint

format: .venv/requirements-dev.txt
	scripts/lint --fix

packages:
	@scripts/install-packages

.venv/requirements-dev.txt: requirements-dev.txt | packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-dev.txt
	cp requirements-dev.txt $@

clean:
	rm -rf build .venv
