PYTHON ?= python3
BIN := .venv/bin
LAYERS := ir trace schedule backends tuning models

.PHONY: demo test test-portable test-arm test-versions docs lint typed corpus fuzz bench bench-wide bench-models clean

# Where OPENBLAS_CORETYPE is set, it may hold NumPy to a slow kernel.
demo: .venv/ready
	env -u OPENBLAS_CORETYPE $(BIN)/loopwright demo --experiment

test: .venv/ready
	$(BIN)/pytest -q -n auto

# The same tests, with nothing that is particular to Linux.
test-portable: .venv/ready
	LOOPWRIGHT_SYSTEM=portable $(BIN)/pytest -q -n auto

test-arm: .venv/ready
	$(BIN)/pytest -q -n auto tests/arm/test_under_qemu.py

# The lowest releases that pyproject.toml allows on the oldest Python, and the highest on the newest. Without the extras,
# the tests that need them skip.
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.15
test-versions: .venv/ready
	$(call test_with,$(OLDEST_PYTHON),lowest-direct)
	$(call test_with,$(NEWEST_PYTHON),highest)

define test_with
	$(BIN)/uv venv -q --clear --python $(1) build/$(2)
	$(BIN)/uv pip install -q --python build/$(2) --resolution $(2) -e .
	$(BIN)/uv pip install -q --python build/$(2) pytest pytest-xdist hypothesis
	$(BIN)/uv pip list -q --python build/$(2) | grep -E '^(numpy|llvmlite) '
	build/$(2)/bin/pytest -q -n auto
endef

N ?= 20000
START ?= 0
FUZZ = $(BIN)/python tests/fuzz/run.py --start $(START)
fuzz: export LOOPWRIGHT_FUZZ_START = $(START)
fuzz: .venv/ready
	$(FUZZ) --accesses --count $$(($(N) / 4))
	$(FUZZ) --borders --count $$(($(N) / 10))
	$(FUZZ) --lengths --count $$(($(N) / 20))
	$(FUZZ) --statements --count $$(($(N) / 5))
	$(FUZZ) --auto --count $$(($(N) / 20))
	$(FUZZ) --auto --large --count $$(($(N) / 80))
	$(FUZZ) --gpu --count $$(($(N) / 10))
	LOOPWRIGHT_FUZZ_EXAMPLES=$(N) $(BIN)/pytest -q tests/trace -k fuzzed
	LOOPWRIGHT_FUZZ_EXAMPLES=$(N) $(BIN)/pytest -q -n auto tests/fuzz/test_index_rules.py tests/fuzz/test_tiers.py tests/fuzz/test_tiled_chains.py
	LOOPWRIGHT_FUZZ_EXAMPLES=$$(($(N) / 20)) $(BIN)/pytest -q -n auto tests/numbers/test_against_numpy.py
	$(FUZZ) --count $(N)

# The corpus runs one case at a time, so its groups run as two halves side by side.
CORPUS ?= ../shared/corpus
CHECK = PYTHONDONTWRITEBYTECODE=1 $(BIN)/python $(CORPUS)/check.py
corpus: .venv/ready
	$(CHECK) programs walks doubtful hazards layout-hazards & half=$$!; \
	$(CHECK) search extended gpu; status=$$?; wait $$half && exit $$status
	$(BIN)/python tools/assemble_corpus.py $(CORPUS)

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/suite.py

# The sweep runs even if a program of the suite fails.
SEED ?= 0
bench-wide: .venv-bench/ready
	.venv-bench/bin/python benchmarks/wide/run.py; status=$$?; \
	.venv-bench/bin/python benchmarks/wide/sweep.py --seed $(SEED) && exit $$status

bench-models: .venv-bench/ready
	.venv-bench/bin/python benchmarks/models/run.py --compile --inductor
	.venv-bench/bin/python benchmarks/models/decoding.py
	.venv-bench/bin/python benchmarks/models/startup.py

lint: typed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p loopwright
	cd build/typed && PYTHONPATH=. ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

# mypy and import-linter cannot follow setuptools' package-dir, so they read this tree of links.
typed: .venv/ready
	rm -rf build/typed && mkdir -p build/typed/loopwright
	for path in $(filter-out %/__pycache__,$(wildcard api/*)) $(LAYERS); do ln -s ../../../$$path build/typed/loopwright/; done

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e '.[bench]'
	touch $@

clean:
	rm -rf .venv .venv-bench build dist *.egg-info

docs: .venv/ready
	$(BIN)/python docs/make_primitives.py
	$(BIN)/pip install -q -e '.[docs]'
	$(BIN)/sphinx-build -q --fail-on-warning docs build/site
