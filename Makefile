PREFIX ?= /usr/local
PYTHON ?= python3
VENV ?= .venv
DEMO ?= demo.mp4

BUILD := $(or $(CARGO_TARGET_DIR),target)/release
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
PLUGINS := $(patsubst %,$(BUILD)/librillet_%.so,wan bagel lance hunyuan flood attention_cpu attention_cuda attention_cudnn attention_hopper)
ROOT := $(DESTDIR)$(PREFIX)

.PHONY: build venv demo-build demo test headers reference freeze lint install gpu-kit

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
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r requirements.txt
	touch $@

test: build venv
	RILLET_TEST_BUILD=$(abspath $(BUILD)) cargo test --release --workspace --locked
	RILLET_TEST_BUILD=$(abspath $(BUILD)) $(VENV)/bin/pytest --numprocesses logical --maxprocesses 4 --dist loadfile

headers: build
	$(BUILD)/rillet-tools include

reference: build
	$(PYTHON) tools/options_reference.py $(BUILD)/rillet > docs/options.md
	$(PYTHON) tools/releases_reference.py > docs/releases.md
	$(PYTHON) tools/interfaces_reference.py > docs/interfaces.md
	$(PYTHON) tools/python_options.py $(BUILD)/rillet > bindings/python/rillet/_schemas.py

freeze: headers venv
	cp include/* tests/abi
	$(VENV)/bin/python tools/abi_record.py $(BUILD)/rillet > tests/abi/record.txt

lint: build venv
	cargo fmt --check
	cargo clippy --release --workspace --all-targets --locked -- --deny warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	tools/check_interface $(BUILD)
	$(VENV)/bin/python tools/options_reference.py $(BUILD)/rillet | diff -u docs/options.md -
	$(VENV)/bin/python tools/releases_reference.py | diff -u docs/releases.md -
	$(VENV)/bin/python tools/interfaces_reference.py | diff -u docs/interfaces.md -
	$(VENV)/bin/python tools/python_options.py $(BUILD)/rillet | diff -u bindings/python/rillet/_schemas.py -
	$(VENV)/bin/python tools/check_layers.py
	$(VENV)/bin/clang-format --dry-run --Werror $$(find kernels -name '*.cu*')
	$(VENV)/bin/python tools/check_kernels.py --build $(BUILD)

install: build
	install -D -t "$(ROOT)/bin" $(BUILD)/rillet
	install -D -t "$(ROOT)/lib/rillet" $(PLUGINS)
	install -D -t "$(ROOT)/lib/rillet/tools" $(BUILD)/libconformance.so
	install $(BUILD)/librillet.so "$(ROOT)/lib/librillet.so.1"
	ln -sf librillet.so.1 "$(ROOT)/lib/librillet.so"
	install -D -m 644 -t "$(ROOT)/include" include/*
	install -d "$(ROOT)/lib/pkgconfig" "$(ROOT)/lib/cmake/rillet"
	sed 's/@VERSION@/$(VERSION)/' tools/package/rillet.pc > "$(ROOT)/lib/pkgconfig/rillet.pc"
	sed 's/@VERSION@/$(VERSION)/' tools/package/rillet-config-version.cmake > "$(ROOT)/lib/cmake/rillet/rillet-config-version.cmake"
	install -m 644 tools/package/rillet-config.cmake "$(ROOT)/lib/cmake/rillet"

gpu-kit: build
	rm -rf gpu-kit && mkdir -p gpu-kit/target/release
	cp $(PLUGINS) $(addprefix $(BUILD)/,librillet.so libconformance.so libmisuse.so rillet rillet-replay) gpu-kit/target/release
	cp "$$(cargo test --release --workspace --locked --test all --no-run --message-format json \
		| sed -n 's/.*"executable":"\([^"]*\/all-[^"]*\)".*/\1/p')" gpu-kit/target/release/tests
	strip gpu-kit/target/release/*
	XZ_OPT="-1 -T0" tar -cJf gpu-kit/kit.tar.xz --exclude __pycache__ bench bindings/python include -C gpu-kit target
	rm -r gpu-kit/target && cp tools/kit/run gpu-kit
