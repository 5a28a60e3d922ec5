BUILD ?= build
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
export CARGO_TARGET_DIR

STRICT_CFLAGS := -Wall -Wextra -Werror
RELEASE := $(CARGO_TARGET_DIR)/release
PROGRAMS := $(basename $(notdir $(wildcard src/bin/*)))
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find src crates/libphoton)
STAGED := $(BUILD)/staged

.PHONY: all headers
all: $(STAGED)

$(STAGED): $(RUST_SOURCES)
	$(CARGO) build --release
	install -D $(RELEASE)/libphoton.so $(BUILD)/lib/libphoton.so.0.0.0
	ln -sf libphoton.so.0.0.0 $(BUILD)/lib/libphoton.so.0
	ln -sf libphoton.so.0.0.0 $(BUILD)/lib/libphoton.so
	$(foreach program,$(PROGRAMS),install -D $(RELEASE)/$(program) $(BUILD)/bin/$(program);)
	touch $@

headers:
	$(CARGO) run --quiet --package photon-headers -- include

-include c_tests/conformance/suite.mk
