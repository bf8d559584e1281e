PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
GL_PACKAGES := libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglib2.0-0 libosmesa6

.PHONY: demo test lint system-packages

demo: .venv/core
	$(BIN)/gar demo

test: .venv/dev
	@if command -v apt-get >/dev/null && ! dpkg -s $(GL_PACKAGES) >/dev/null 2>&1; then $(MAKE) system-packages; fi
	$(BIN)/pytest --numprocesses 2 --quiet

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What robosuite needs to render without a screen, on Debian and Ubuntu.
system-packages: SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
system-packages:
	$(SUDO) apt-get update -qq
	$(SUDO) apt-get install -y -qq $(GL_PACKAGES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/core
