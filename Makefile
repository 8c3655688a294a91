PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

# The slow tests run the real engines. Each gets an environment of its own unless one is named.
ifndef RENDER_SERVE_TEST_VLLM
VLLM := .venv-vllm/bin/vllm-rs
test-all: export RENDER_SERVE_TEST_VLLM := $(CURDIR)/.venv-vllm/bin/vllm
test-all: export RENDER_SERVE_TEST_VLLM_RS ?= $(CURDIR)/.venv-vllm/bin/vllm-rs
endif
ifndef RENDER_SERVE_TEST_SGLANG
SGLANG := .venv-sglang/.installed
test-all: export RENDER_SERVE_TEST_SGLANG := $(CURDIR)/.venv-sglang/bin/python
endif
# The makers' renderer for Inkling. It runs inside the tests, on the torch of .venv.
ifndef RENDER_SERVE_TEST_TML
TML := .venv-tml/.installed
test-all: export RENDER_SERVE_TEST_TML := $(CURDIR)/.venv-tml
endif
# Prime Intellect's renderers, the peer for masks and continuations. It too runs inside the tests.
ifndef RENDER_SERVE_TEST_RENDERERS
RENDERERS := .venv-renderers/.installed
test-all: export RENDER_SERVE_TEST_RENDERERS := $(CURDIR)/.venv-renderers
endif
# vLLM needs it to load most vision models. Only the tests of those see it.
ifndef RENDER_SERVE_TEST_TORCHVISION
TORCHVISION := .venv-torchvision/.installed
test-all: export RENDER_SERVE_TEST_TORCHVISION := $(CURDIR)/.venv-torchvision
endif
# Arize Phoenix, a real receiver for OpenTelemetry spans.
ifndef RENDER_SERVE_TEST_PHOENIX
PHOENIX := .venv-phoenix/bin/phoenix
test-all: export RENDER_SERVE_TEST_PHOENIX := $(CURDIR)/$(PHOENIX)
endif

.PHONY: run test test-all lint

run: .venv/.installed
	$(BIN)/render-serve up $(MODEL) --workers 2

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-all: test $(VLLM) $(SGLANG) $(TML) $(RENDERERS) $(TORCHVISION) $(PHOENIX)
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[engine,dev]"
	touch $@

.venv-%/.installed: tests/support/%_on_cpu/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --no-deps -r $<
	touch $@

.venv-tml/.installed .venv-renderers/.installed .venv-torchvision/.installed: .venv-%/.installed: \
		tests/support/%_requirements.txt | .venv/.installed
	$(BIN)/pip install --no-deps --upgrade --target $(@D) -r $<
	touch $@

.venv-phoenix/bin/phoenix: tests/support/phoenix_requirements.txt
	$(PYTHON) -m venv --clear .venv-phoenix
	$(@D)/pip install --no-deps -r $<

.venv-vllm/bin/vllm-rs: .venv-vllm/.installed
	cd $(@D) && ln -sf ../lib/python*/site-packages/vllm/vllm-rs .
	touch $@
