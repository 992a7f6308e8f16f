PREFIX ?= /usr/local
PYTHON ?= python3
VENV ?= .venv
DEMO ?= demo.mp4
# More of Cargo's flags for the other platforms.
CROSS_FLAGS ?=

# Cargo cannot reach make's job server from a recipe, and would warn of that.
unexport MAKEFLAGS MFLAGS

TARGET := $(or $(CARGO_TARGET_DIR),target)
BUILD := $(TARGET)/release
PLUGINS := $(patsubst %,$(BUILD)/librillet_%.so,wan bagel lance hunyuan flood attention_cpu attention_cuda attention_cudnn attention_hopper)
# No test links these crates, so their unit tests need not wait for the optimiser.
UNOPTIMISED := $(patsubst %,--config=profile.release.package.%.opt-level=0,conformance $(addprefix rillet-,core cli wan bagel lance hunyuan flood))
# What only the tests and the build's own tools use.
HOST_ONLY := $(addprefix --exclude=,misuse plain-attention tiny-dit rillet-integration rillet-tools)
PYTEST := RILLET_TEST_BUILD=$(abspath $(BUILD)) $(VENV)/bin/pytest --numprocesses logical --maxprocesses 4

.PHONY: build venv demo-build demo test headers reference freeze lint lint-rust lint-python lint-generated lint-kernels install cross check-msvc test-cross dist test-dist gpu-kit

build:
	cargo build --release --workspace --locked
	ln -sf librillet.so $(BUILD)/librillet.so.1

demo-build:
	cargo build --release --locked $(addprefix --package=rillet-,core cli wan attention-cpu)

demo: demo-build
	$(BUILD)/rillet video -m examples/demo/model --prompts examples/demo/tour.jsonl --frames 125 --device cpu -o $(DEMO)

venv: $(VENV)/installed

$(VENV)/installed: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check $$(grep '^uv==' requirements.txt)
	$(VENV)/bin/uv pip install --quiet --python $(VENV) -r requirements.txt
	touch $@

test: build venv
	RILLET_TEST_BUILD=$(abspath $(BUILD)) cargo test --release --workspace --locked $(UNOPTIMISED)
	$(PYTEST) --dist loadfile

headers: build venv
	$(BUILD)/rillet-tools headers include
	$(VENV)/bin/python tools/csharp_declarations.py > bindings/csharp/Native.cs

reference: build
	$(PYTHON) tools/options_reference.py $(BUILD)/rillet > docs/options.md
	$(PYTHON) tools/releases_reference.py > docs/releases.md
	$(PYTHON) tools/interfaces_reference.py > docs/interfaces.md
	$(PYTHON) tools/python_options.py $(BUILD)/rillet > bindings/python/rillet/_schemas.py

freeze: headers venv
	cp include/* tests/abi
	$(VENV)/bin/python tools/abi_record.py $(BUILD)/rillet > tests/abi/record.txt

lint: lint-rust lint-python lint-generated lint-kernels

lint-rust: build
	cargo fmt --check
	cargo clippy --release --workspace --all-targets --locked -- --deny warnings
	$(PYTHON) tools/check_layers.py

lint-python: venv
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

lint-generated: build venv
	tools/check_interface $(BUILD)
	$(VENV)/bin/python tools/csharp_declarations.py | diff -u bindings/csharp/Native.cs -
	$(VENV)/bin/python tools/options_reference.py $(BUILD)/rillet | diff -u docs/options.md -
	$(VENV)/bin/python tools/releases_reference.py | diff -u docs/releases.md -
	$(VENV)/bin/python tools/interfaces_reference.py | diff -u docs/interfaces.md -
	$(VENV)/bin/python tools/python_options.py $(BUILD)/rillet | diff -u bindings/python/rillet/_schemas.py -

lint-kernels: build venv
	$(VENV)/bin/clang-format --dry-run --Werror $$(find kernels -name '*.cu*')
	$(VENV)/bin/python tools/check_kernels.py --build $(BUILD)

install: build
	$(BUILD)/rillet-tools install $(BUILD) "$(DESTDIR)$(PREFIX)"

cross:
	tools/cross build --release --workspace $(HOST_ONLY) $(CROSS_FLAGS)

check-msvc:
	tools/cross check --release --workspace $(CROSS_FLAGS)

test-cross: build cross check-msvc venv
	tools/cross install
	$(PYTEST) tests/platforms --ignore tests/platforms/test_dist.py

dist: build cross venv
	$(VENV)/bin/python tools/dist.py $(TARGET) dist

test-dist: dist
	tools/cross install
	$(PYTEST) tests/platforms/test_dist.py

gpu-kit: build
	rm -rf gpu-kit && mkdir -p gpu-kit/target/release
	cp $(PLUGINS) $(addprefix $(BUILD)/,librillet.so libconformance.so libmisuse.so rillet rillet-replay) gpu-kit/target/release
	cp "$$(cargo test --release --workspace --locked --test all --no-run --message-format json \
		| sed -n 's/.*"executable":"\([^"]*\/all-[^"]*\)".*/\1/p')" gpu-kit/target/release/tests
	strip gpu-kit/target/release/*
	XZ_OPT="-1 -T0" tar -cJf gpu-kit/kit.tar.xz --exclude __pycache__ bench bindings/python include -C gpu-kit target
	rm -r gpu-kit/target && cp tools/kit/run gpu-kit
