PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# What `make run` installs as torch; empty takes the newest that the package allows.
TORCH ?= torch==2.13.0
MODE := $(or $(XFERBENCH_BUILD_MODE),release)
CORE_SOURCES := $(wildcard xferbench/core/*.[ch] xferbench/core/CMakeLists.txt backends/*.[ch])

.PHONY: run install test lint clean FORCE

run: install
	$(BIN)/xferbench run --plot results/runs/latest.png $(ARGS)

install: $(VENV)/.core

test: install lint
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist

$(VENV)/.dependencies: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

# Rebuilt when the mode or the commit changes, since results record both.
$(VENV)/.build-id: FORCE | $(VENV)/.dependencies
	@id="$(MODE) $$(git rev-parse HEAD 2>/dev/null)"; test "$$id" = "$$(cat $@ 2>/dev/null)" || echo "$$id" > $@

$(VENV)/.core: $(VENV)/.dependencies $(VENV)/.build-id $(CORE_SOURCES)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
