# Each target sets up what it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test quick code-diff lint fuzz bench bench-akg bench-apps bench-budget bench-cuda bench-decoding bench-depth bench-forests bench-generation bench-gguf-agreement bench-memory-cap bench-new-sizes bench-operators bench-perplexity bench-precision bench-qsa bench-quantised bench-sdxl bench-callers bench-serving bench-serving-soak bench-session-calls bench-soak bench-speculation bench-startup bench-tiles bench-tool-files bench-torch bench-torch-memory bench-tuning clean
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST) $(ARGS)

quick: $(VENV)/.has-quick
	$(PYTEST) --quick -rfE $(ARGS)

code-diff: $(VENV)/.has-dev
	$(BIN)/python -m scripts.code_diff diff $(or $(ARGS),HEAD)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/.has-fuzz
	$(BIN)/python -m fuzz $(or $(ARGS),all)

bench: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

bench-akg: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.akg $(ARGS)

bench-apps:
	$(MAKE) VENV=$(VENV)-apps $(VENV)-apps/.has-apps
	$(VENV)-apps/bin/python -m benchmarks.apps $(ARGS)

bench-budget: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.budget $(ARGS)

# Installs nothing: a GPU machine has the PyTorch that suits its driver, and may have no network.
bench-cuda:
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.cuda $(ARGS)

bench-decoding: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.decoding $(ARGS)

bench-depth: $(VENV)/.has-demo
	$(BIN)/python -m benchmarks.depth $(ARGS)

bench-forests: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.forests $(ARGS)

bench-generation: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.generation $(ARGS)

bench-gguf-agreement: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.gguf_agreement $(ARGS)

bench-memory-cap: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.memory_cap $(ARGS)

bench-qsa: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.qsa $(ARGS)

bench-perplexity: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.perplexity $(ARGS)

bench-precision: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.precision $(ARGS)

bench-quantised: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.quantised $(ARGS)

bench-sdxl: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.sdxl $(ARGS)

bench-callers: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.callers $(ARGS)

bench-new-sizes: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.new_sizes $(ARGS)

bench-operators: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.operators $(ARGS)

bench-session-calls: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.session_calls $(ARGS)

bench-serving: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-serving-soak: $(VENV)/.has-serve
	$(BIN)/python -m benchmarks.serving_soak $(ARGS)

bench-soak: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench-speculation: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.speculation $(ARGS)

bench-startup: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.startup $(ARGS)

bench-tiles: $(VENV)/.has-demo
	$(BIN)/python -m benchmarks.tiles $(ARGS)

bench-tool-files: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.tool_files $(ARGS)

bench-torch: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.torch_compile $(ARGS)

bench-torch-memory: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.torch_memory $(ARGS)

bench-tuning: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.tuning $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-apps build dist src/*.egg-info

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Kernweave needs Python 3.11 or later: try make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

# One stamp per extra, so that the demo never waits for PyTorch.
$(VENV)/.has-%: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
