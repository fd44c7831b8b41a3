PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin
STUBGEN := $(DEV)/python -m nanobind.stubgen --quiet -m fakelowp._native
CXX_SOURCES := $(shell find bindings -name '*.cpp' -o -name '*.hpp')
PY_SOURCES := $(shell find fakelowp pytest_fakelowp -name '*.py')

.PHONY: demo test lint format bench dev stub clean

demo: .venv-demo/installed
	$(DEMO)/fakelowp verify

test: dev
	$(DEV)/pytest -n auto $(PYTEST_ARGS)

lint: dev
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(STUBGEN) -o build/_native.pyi && diff build/_native.pyi fakelowp/_native.pyi
	$(DEV)/mypy
	$(DEV)/lint-imports
	$(DEV)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/tools
	$(DEV)/ruff format .
	$(DEV)/clang-format -i $(CXX_SOURCES)
	$(DEV)/ruff check --fix .

# These variables hold OpenBLAS to an older kernel, which would flatter the ratios.
bench: dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(DEV)/python -m benchmarks $(BENCH_ARGS)

dev: .venv/installed

stub: dev
	$(STUBGEN) -o fakelowp/_native.pyi

clean:
	rm -rf .venv .venv-demo build dist

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(DEV)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/installed: .venv/tools pyproject.toml CMakeLists.txt $(CXX_SOURCES)
	PATH="$(CURDIR)/$(DEV):$$PATH" $(DEV)/pip install --quiet --no-build-isolation --editable . \
		--config-settings=build-dir=build/dev --config-settings=cmake.define.FAKELOWP_WERROR=ON
	touch $@

.venv-demo/installed: pyproject.toml CMakeLists.txt $(CXX_SOURCES) $(PY_SOURCES)
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install --quiet .
	touch $@
