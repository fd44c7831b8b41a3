PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin
STUBGEN := $(DEV)/python -m nanobind.stubgen --quiet -m fakelowp._native
CXX_SOURCES := $(shell find bindings tests/native -name '*.cpp' -o -name '*.hpp' -o -name '*.[ch]')
NATIVE_SOURCES := CMakeLists.txt $(CXX_SOURCES) bindings/c/exports.map bindings/c/include/fakelowp_pkg.sv
PY_SOURCES := $(shell find fakelowp pytest_fakelowp -name '*.py')
NATIVE_TESTS := tests/kernels tests/ops tests/recorded tests/caffe2 \
	$(filter-out %/test_verilog.py,$(wildcard tests/c/test_*.py))
WITH_TOOLS := PATH="$(CURDIR)/$(DEV):$$PATH"
SITE := import sysconfig; print(sysconfig.get_path("purelib"))

# Many tests start a Python, which is slow without cached bytecode. Each core has a worker, so the
# idle threads of PyTorch and OpenBLAS must not spin.
QUICK_TESTS := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4

# $(call build_check,FOLDER,PROGRAMS,OPTIONS) builds programs of tests/native.
build_check = export $(WITH_TOOLS) && cmake -B build/$(1) -G Ninja --log-level=WARNING \
	-DCMAKE_BUILD_TYPE=Release -DFAKELOWP_CHECKS=ON -DFAKELOWP_WERROR=ON $(3) \
	&& cmake --build build/$(1) --target $(2) -- --quiet

# $(call run_digests,FOLDER,EMULATOR) collects the checksums that those programs print.
DIGESTS := digest c_library
run_digests = for program in $(DIGESTS); do $(2) build/$(1)/$$program || exit; done > build/$(1).digest

.PHONY: demo test docs lint format bench sanitize asan tsan portable installs dev stub clean

demo: .venv-demo/installed
	@echo "Checking every operator's C++ kernels against the NumPy reference"
	$(DEMO)/fakelowp verify --examples 12 --brief
	@echo "Next: $(DEMO)/fakelowp --help, or docs/tutorial.md"

test: dev
	$(QUICK_TESTS) $(DEV)/pytest -n auto $(PYTEST_ARGS)

# mkdocs.yml makes every warning an error. ruff, on the path, lays out the signatures.
docs: dev
	$(WITH_TOOLS) NO_MKDOCS_2_WARNING=1 $(DEV)/mkdocs build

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

sanitize: asan tsan

# The tests run in an environment that has its own fakelowp, and borrows the rest from .venv.
asan: dev
	$(PYTHON) -m venv --without-pip build/asan/env
	$(DEV)/python -c '$(SITE)' > "$$(build/asan/env/bin/python -c '$(SITE)')/borrowed.pth"
	$(WITH_TOOLS) pip --python build/asan/env/bin/python install --quiet --ignore-installed \
		--no-deps --no-build-isolation . -Cbuild-dir=build/asan/cmake -Cinstall.strip=false \
		-Ccmake.build-type=RelWithDebInfo -Ccmake.define.FAKELOWP_SANITIZE=address,undefined
	PYTHONSAFEPATH=1 ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		build/asan/env/bin/python -m pytest -n auto --capture=sys $(or $(PYTEST_ARGS),$(NATIVE_TESTS))

# ThreadSanitizer cannot cope with the address randomisation of recent kernels.
tsan: .venv/tools
	$(call build_check,tsan,pool c_library,-DFAKELOWP_SANITIZE=thread)
	setarch -R build/tsan/pool
	setarch -R build/tsan/c_library > /dev/null

# Needs clang, g++-aarch64-linux-gnu and qemu-user.
portable: .venv/tools
	$(call build_check,gcc,$(DIGESTS),-DCMAKE_C_COMPILER=gcc -DCMAKE_CXX_COMPILER=g++)
	$(call build_check,clang,$(DIGESTS),-DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++)
	$(call build_check,aarch64,$(DIGESTS),-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64)
	$(call run_digests,gcc)
	$(call run_digests,clang)
	$(call run_digests,aarch64,qemu-aarch64 -L /usr/aarch64-linux-gnu)
	diff build/gcc.digest build/clang.digest
	diff build/gcc.digest build/aarch64.digest
	@echo "$$(wc -l < build/gcc.digest) checksums agree between GCC, Clang and AArch64"

installs: dev
	$(DEV)/python tests/installs/check.py

dev: .venv/installed

stub: dev
	$(STUBGEN) -o fakelowp/_native.pyi

clean:
	rm -rf .venv .venv-demo build dist

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(DEV)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/installed: .venv/tools pyproject.toml $(NATIVE_SOURCES)
	$(WITH_TOOLS) $(DEV)/pip install --quiet --no-build-isolation --editable . \
		--config-settings=build-dir=build/dev --config-settings=cmake.define.FAKELOWP_WERROR=ON
	touch $@

# Of pip's long output, only the packages and the compiler's count are shown, unless it fails.
.venv-demo/installed: SHELL := bash
.venv-demo/installed: pyproject.toml $(NATIVE_SOURCES) $(PY_SOURCES)
	$(PYTHON) -m venv .venv-demo
	@echo "Installing into .venv-demo. Compiling the kernels takes a few minutes."
	@set -o pipefail; $(DEMO)/pip install --verbose . 2>&1 | tee .venv-demo/pip.log \
		| grep --line-buffered -E '^ *(Collecting|Installing collected|\[ *[0-9/%]+\])' \
		|| { tail -n 40 .venv-demo/pip.log; echo "The whole log is .venv-demo/pip.log"; exit 1; }
	touch $@
