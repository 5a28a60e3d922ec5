# `make help` lists the targets. docs/installing.md explains the variables.

PREFIX ?= /usr/local
# Not every shell expands the tilde in `make install PREFIX=~/photon`.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
MANDIR ?= $(PREFIX)/share/man

BUILD = build
CARGO ?= cargo
export CARGO_TARGET_DIR ?= target
CFLAGS ?= -O2 -g
STRICT_CFLAGS := -Wall -Wextra -Werror

# `make install` and `make deb` keep the choice of the last build, so that they need no cargo under sudo.
last_verbs := $(patsubst $(BUILD)/with-verbs.%,%,$(wildcard $(BUILD)/with-verbs.*))
VERBS ?= $(or $(if $(filter install deb,$(MAKECMDGOALS)),$(last_verbs)),yes)
ifeq ($(filter yes no,$(VERBS)),)
  $(error VERBS must be yes or no, not "$(VERBS)")
endif
with_verbs := $(filter yes,$(VERBS))
features := $(if $(with_verbs),,--no-default-features)

VERSION := $(shell sed -n '1,/^version/s/^version = "\(.*\)"/\1/p' Cargo.toml)
HEADERS := $(wildcard include/*.h)
PROGRAMS := $(basename $(notdir $(wildcard crates/programs/src/bin/*)))
SHARED_LIBRARY := libphoton.so.0.0.0
SHARED_LINKS := libphoton.so.0 libphoton.so
STAGED := $(BUILD)/staged
MAN_PAGES := $(PROGRAMS:%=$(BUILD)/share/man/man1/%.1)
CMAKE_FILES := cmake/Photon/PhotonConfig.cmake cmake/Photon/PhotonConfigVersion.cmake

# Cargo schedules its own jobs, and warns if it is shown a job server that it cannot reach.
cargo := env -u MAKEFLAGS -u MFLAGS $(CARGO)
tested_packages := --package photon --package photon-programs
cargo_output := $(CARGO_TARGET_DIR)/$(CARGO_BUILD_TARGET:%=%/)release
# Compiles a program in $(BUILD)/programs against the staged library.
link_photon := -Iinclude -L$(BUILD)/lib -lphoton -Wl,-rpath,'$$ORIGIN/../lib'

MAKEFLAGS += --no-print-directory
.DELETE_ON_ERROR:

## Building

.PHONY: all headers clean help

all: $(STAGED) $(BUILD)/lib/libphoton.a $(BUILD)/lib/pkgconfig/photon.pc $(CMAKE_FILES:%=$(BUILD)/lib/%) $(MAN_PAGES) ## Build everything into build/ (the default)

# Make knows the sources so that `sudo make install` after `make` does not need cargo.
$(STAGED): Cargo.toml Cargo.lock $(shell find src crates/libphoton crates/programs/src crates/verbs-sys) \
  crates/programs/Cargo.toml $(BUILD)/with-verbs.$(VERBS)
	@command -v $(firstword $(CARGO)) >/dev/null || { \
	  echo "Building needs cargo (https://rustup.rs). Under sudo, run 'make' as yourself first." >&2; \
	  exit 1; }
	@$(if $(with_verbs),scripts/check-verbs-tools)
	$(cargo) build --release $(features)
	install -D "$(cargo_output)/libphoton.so" $(BUILD)/lib/$(SHARED_LIBRARY)
	install -D -m 644 "$(cargo_output)/libphoton.a" $(BUILD)/rust/libphoton.a
	install -D -t $(BUILD)/bin $(PROGRAMS:%="$(cargo_output)/%")
	@for link in $(SHARED_LINKS); do ln -sf $(SHARED_LIBRARY) $(BUILD)/lib/$$link; done
	@touch $@

$(BUILD)/with-verbs.$(VERBS):
	@mkdir -p $(@D)
	@rm -f $(BUILD)/with-verbs.*
	@touch $@

$(BUILD)/lib/libphoton.a: $(STAGED) scripts/seal-archive
	scripts/seal-archive $(BUILD)/rust/libphoton.a $(BUILD)/lib/$(SHARED_LIBRARY) $@

$(BUILD)/lib/pkgconfig/photon.pc: pkgconfig/photon.pc.in scripts/print-pc
	@mkdir -p $(@D)
	scripts/print-pc . $(BUILD)/lib include >$@

$(BUILD)/lib/cmake/Photon/%: cmake/%.in scripts/print-cmake Cargo.toml
	@mkdir -p $(@D)
	scripts/print-cmake $* $(VERSION) $(BUILD)/lib include $(BUILD)/bin >$@

$(BUILD)/share/man/man1/%.1: crates/programs/src/bin/%/help.txt man/%.1.in scripts/print-man Cargo.toml
	@mkdir -p $(@D)
	scripts/print-man $(VERSION) $< man/$*.1.in >$@

headers: ## Regenerate include/ and docs/reference.md from the Rust sources
	$(cargo) run --quiet --package photon-headers -- include docs/reference.md

clean: ## Remove what was built
	rm -rf $(BUILD)
	$(cargo) clean

help: ## Show this list
	@awk -F ':.*## ' '/^## / { printf "\n%s\n", substr($$0, 4) } \
	  /^[a-z-]+:.*## / { printf "  make %-18s %s\n", $$1, $$2 }' Makefile

## Installing

.PHONY: install uninstall dist deb

# The loader finds libraries in /usr/local/lib only through its cache.
refresh_loader_cache = if [ -z "$(DESTDIR)" ] && [ -w /etc/ld.so.cache ]; then $(LDCONFIG); fi
LDCONFIG ?= /sbin/ldconfig

install: all ## Install under PREFIX (/usr/local), inside DESTDIR if that is set
	install -D -t "$(DESTDIR)$(BINDIR)" $(PROGRAMS:%=$(BUILD)/bin/%)
	install -D -t "$(DESTDIR)$(INCLUDEDIR)" -m 644 $(HEADERS)
	install -D -t "$(DESTDIR)$(LIBDIR)" -m 644 $(BUILD)/lib/libphoton.a
	install -D -t "$(DESTDIR)$(LIBDIR)" $(BUILD)/lib/$(SHARED_LIBRARY)
	cp -Pf $(SHARED_LINKS:%=$(BUILD)/lib/%) "$(DESTDIR)$(LIBDIR)"
	pc=$$(scripts/print-pc "$(PREFIX)" "$(LIBDIR)" "$(INCLUDEDIR)") && printf '%s\n' "$$pc" | \
	  install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/photon.pc"
	for file in $(CMAKE_FILES); do \
	  text=$$(scripts/print-cmake $${file##*/} $(VERSION) "$(LIBDIR)" "$(INCLUDEDIR)" "$(BINDIR)") && \
	  printf '%s\n' "$$text" | install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/$$file" || exit; done
	install -D -t "$(DESTDIR)$(MANDIR)/man1" -m 644 $(MAN_PAGES)
	@$(refresh_loader_cache)

uninstall: ## Remove what `make install` installed
	rm -f $(PROGRAMS:%="$(DESTDIR)$(BINDIR)/%")
	rm -f $(HEADERS:include/%="$(DESTDIR)$(INCLUDEDIR)/%")
	rm -f $(patsubst %,"$(DESTDIR)$(LIBDIR)/%",$(SHARED_LIBRARY) $(SHARED_LINKS) libphoton.a pkgconfig/photon.pc $(CMAKE_FILES))
	[ ! -d "$(DESTDIR)$(LIBDIR)/cmake/Photon" ] || rmdir --ignore-fail-on-non-empty "$(DESTDIR)$(LIBDIR)/cmake/Photon"
	rm -f $(PROGRAMS:%="$(DESTDIR)$(MANDIR)/man1/%.1")
	@$(refresh_loader_cache)

DIST_FILES := $(wildcard .ci .gitignore *.md *.toml Cargo.lock LICENSE Makefile \
  benches c_tests cmake crates docs examples fuzz/Cargo.* fuzz/fuzz_targets fuzz/harness include man pkgconfig proptest-regressions python scripts src)

dist: ## Pack the sources into build/photon-VERSION.tar.gz
	@mkdir -p $(BUILD)
	tar --create --gzip --file $(BUILD)/photon-$(VERSION).tar.gz --sort=name --exclude-backups --exclude=__pycache__ \
	  --owner=0 --group=0 --numeric-owner --transform 's,^,photon-$(VERSION)/,S' $(DIST_FILES)

deb: packages-for-deb all ## Build a Debian package, as build/photon-rdma_VERSION_ARCHITECTURE.deb
	scripts/build-deb $(BUILD) $(VERSION) $(VERBS)

## Trying and checking (these first install the system packages that they lack)

# These spend their time compiling, and under -j run side by side.
COMPILING_SUITES := test-packaging test-loom test-abi
# These have deadlines and ranks that spin, and run one at a time.
SUITES := test-rust test-conformance test-failures $(if $(with_verbs),test-verbs) test-fabric \
  test-launchers test-mpi test-examples test-python
GOALS_WITH_PACKAGES := deb demo test test-verbs test-fabric test-slurm test-aarch64 lint bench bench-verbs bench-fabric

.PHONY: demo examples test test-slurm test-aarch64 fuzz lint rust-tests $(COMPILING_SUITES) $(SUITES) $(GOALS_WITH_PACKAGES:%=packages-for-%)

$(GOALS_WITH_PACKAGES:%=packages-for-%): packages-for-%:
	@scripts/install-packages $* $(if $(with_verbs),verbs)

# Building needs some of the packages, so for these goals it waits for them.
$(STAGED): | $(if $(filter test-%,$(MAKECMDGOALS)),packages-for-test) \
  $(if $(filter duel sweep bench%,$(MAKECMDGOALS)),packages-for-bench)

demo: packages-for-demo ## Move and check data between two ranks; print latency and bandwidth
	@$(MAKE) $(BUILD)/programs/demo
	$(BUILD)/bin/photon-run -n 2 $(BUILD)/programs/demo

EXAMPLES := $(addprefix $(BUILD)/programs/,hello halo gups hash_table active_messages block_server block_client)

examples: $(EXAMPLES) ## Build the examples in C into build/programs

$(BUILD)/programs/demo $(EXAMPLES): $(BUILD)/programs/%: examples/%.c $(wildcard examples/*.h) $(HEADERS) \
  $(STAGED)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -pthread $< $(link_photon) -o $@

# It is built as the Rust tests are, which spares them and it a second build of the library.
$(BUILD)/programs/ring: examples/ring.rs $(STAGED)
	$(cargo) build $(tested_packages) $(features) --example ring
	install -D "$(cargo_output:%/release=%/debug)/examples/ring" $@

test: packages-for-test ## Run each test- target below but test-rdma-whole and those that say otherwise, then the demo
	@$(MAKE) --output-sync=target rust-tests $(COMPILING_SUITES) python-dev
	@for goal in $(SUITES) demo; do $(MAKE) $$goal || exit; done

rust-tests: packages-for-test
	$(cargo) test $(tested_packages) $(features) --no-run

test-rust: packages-for-test ## The unit and property tests, and those of the programs and the Rust interface
	$(cargo) test $(tested_packages) $(features)

test-loom: packages-for-test ## The models of the lock-free code
	RUSTFLAGS="--cfg loom" \
	  $(cargo) test --target-dir "$(CARGO_TARGET_DIR)/loom" --package photon --no-default-features \
	  --lib loom_models

test-abi: packages-for-test all $(BUILD)/conformance ## Layouts, signatures, exports and headers
	CARGO="$(cargo)" c_tests/abi/run.sh $(BUILD)

test-conformance: packages-for-test ## The behaviour of every call, from C
test-failures: packages-for-test ## Deaths, stops and exhaustion with many seeds, and a part under Valgrind
test-verbs: packages-for-test-verbs ## The conformance suite over verbs: on this machine's RDMA device, or in a virtual machine
test-fabric: packages-for-test-fabric ## The same over libfabric's providers, and stand-ins for others
test-rdma-whole: ## The passes over an RDMA device that take too long for `make test`
soak: packages-for-test ## 100 million checked operations, 1,000 killings, and transfers of over 4 GiB
memcheck: packages-for-test ## The conformance suite under Valgrind
include c_tests/conformance/suite.mk

test-launchers: packages-for-test $(STAGED) ## Programs with and without MPI, under the launchers of both MPIs
	c_tests/launchers/run.sh $(BUILD)
	c_tests/launchers/across-hosts.sh $(BUILD)

test-slurm: packages-for-test packages-for-test-slurm $(STAGED) ## The same under a real Slurm; needs root, so not part of `make test`
	c_tests/launchers/slurm.sh $(BUILD)

test-mpi: packages-for-test $(STAGED) ## The collectives against MPI's, and late-form programs under both MPIs
	c_tests/mpi/run.sh $(BUILD)

test-examples: packages-for-test $(BUILD)/lib/pkgconfig/photon.pc $(EXAMPLES) $(BUILD)/programs/ring ## The examples, which check their own results
	c_tests/examples.sh $(BUILD)
	c_tests/tutorial.sh $(BUILD)

test-packaging: packages-for-test all ## Installing, and linking MPI programs in each way
	c_tests/packaging/run.sh "$(cargo_output)"

test-aarch64: packages-for-test-aarch64 ## Build for aarch64, and run what qemu-user allows; not part of `make test`
	c_tests/on-aarch64 $(BUILD) $(CONFORMANCE_FLAGS)

wheel: ## Build the Python package into build/wheels
test-python: packages-for-test ## The Python package, its type stubs and its example
test-python-install: packages-for-test ## Install it from the wheel and from the git URL; slow, so not part of `make test`
include python/package.mk

.PHONY: test-tsan test-miri

nightly := $(cargo) +nightly
host = $(shell rustc +nightly --print host-tuple)

# The sanitizer must see each munmap, or it takes the next mapping at that address for the same memory.
test-tsan: ## Jobs and endpoints in one process, under ThreadSanitizer; needs nightly Rust, so not part of `make test`
	rustup +nightly component add rust-src
	RUSTFLAGS="-Zsanitizer=thread --cfg rustix_use_libc" $(nightly) test -Zbuild-std --target $(host) \
	  --target-dir "$(CARGO_TARGET_DIR)/tsan" --package photon --no-default-features --lib -- \
	  job::tests endpoint::tests abi::tests --skip fabric

test-miri: ## The model of two links, under Miri; needs nightly Rust, so not part of `make test`
	rustup +nightly component add rust-src miri
	MIRIFLAGS="-Zmiri-ignore-leaks -Zmiri-permissive-provenance" $(nightly) miri test \
	  --target-dir "$(CARGO_TARGET_DIR)/miri" --package photon --no-default-features --lib rma::tests

FUZZ_SECONDS ?= 60

fuzz: ## Fuzz each decoder for FUZZ_SECONDS; needs cargo-fuzz
	@$(cargo) fuzz --version >/dev/null 2>&1 || { echo "Run 'cargo install cargo-fuzz' first." >&2; exit 1; }
	for target in $$($(cargo) fuzz list); do \
	  $(cargo) fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=10 || exit; done

lint: packages-for-lint ## rustfmt, clippy, the C compiler's warnings, shellcheck, ruff and mypy
	$(cargo) fmt --all --check
	$(cargo) clippy --locked --workspace --all-targets -- -D warnings
	$(cargo) clippy --locked --no-default-features -- -D warnings
	scripts/lint-c $(STRICT_CFLAGS)
	scripts/lint-shell
	@$(MAKE) lint-python

## Measuring

UCX ?= $(BUILD)/ucx
DUEL_TRANSPORT ?= shm
DUEL_CASES ?=

.PHONY: bench duel duel-program sweep bench-instructions bench-model bench-halo bench-transfers bench-collectives bench-updates bench-neighbours bench-pool \
  bench-openshmem bench-windows bench-blocks bench-load bench-scale bench-start-up bench-verbs bench-fabric

bench: duel ## The duel, then each bench- target below that needs no device or provider
	@$(MAKE) -j1 bench-halo bench-transfers bench-collectives bench-updates bench-neighbours bench-pool \
	  bench-openshmem bench-windows bench-blocks bench-kv-cache bench-load bench-scale bench-start-up

open_mpi_pair := mpirun.openmpi --allow-run-as-root --host localhost:2 --bind-to core:overload-allowed \
  --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader -n 2

bench-collectives: packages-for-bench $(BUILD)/programs/collectives ## Race Open MPI's barrier and allreduce on two ranks
	$(open_mpi_pair) $(BUILD)/programs/collectives

bench-transfers: packages-for-bench $(BUILD)/programs/transfers ## Gets and rendezvous, beside puts and Open MPI
	$(open_mpi_pair) $(BUILD)/programs/transfers

bench-updates: packages-for-bench $(BUILD)/programs/updates ## Random atomics, beside Open MPI's shared windows
	$(open_mpi_pair) $(BUILD)/programs/updates

bench-openshmem: packages-for-bench $(addprefix $(BUILD)/programs/,gups hash_table openshmem-gups openshmem-hash_table) ## GUPS and a locked hash table, beside OpenSHMEM's: speed and lines
	benches/against-openshmem $(BUILD) $(open_mpi_pair)

$(BUILD)/programs/openshmem-%: benches/openshmem/%.c examples/workload.h | packages-for-bench
	@mkdir -p $(@D)
	oshcc $(CFLAGS) $< -o $@

$(addprefix $(BUILD)/programs/,collectives transfers updates): $(BUILD)/programs/%: benches/%.c benches/rounds.h \
  $(HEADERS) $(STAGED)
	@mkdir -p $(@D)
	mpicc.openmpi $(CFLAGS) $< $(link_photon) -o $@

bench-halo: packages-for-bench $(BUILD)/programs/halo-race ## A halo exchange by strided puts, beside packing by hand and MPI_Put: speed and lines
	$(open_mpi_pair) $(BUILD)/programs/halo-race
	PHOTON_TRANSPORT=tcp $(subst vader,tcp,$(open_mpi_pair)) --mca btl_tcp_if_include lo --mca osc pt2pt \
	  $(BUILD)/programs/halo-race
	@echo "Lines of code: $$(scripts/count-lines examples/halo.c) with strided puts, and $$(scripts/count-lines examples/halo_mpi.c) with MPI_Put"

$(BUILD)/programs/halo-race: benches/halo.c benches/rounds.h $(wildcard examples/halo*) $(HEADERS) $(STAGED)
	@mkdir -p $(@D)
	mpicc.openmpi $(CFLAGS) $< $(link_photon) -o $@

bench-neighbours: packages-for-bench $(BUILD)/programs/neighbours ## A target that makes no call, and a shared processor
	$(BUILD)/bin/photon-run -n 2 $(BUILD)/programs/neighbours

bench-pool: packages-for-bench $(BUILD)/programs/pool ## Compare the pool with allocating and registering
	$(BUILD)/bin/photon-run -n 2 $(BUILD)/programs/pool

bench-windows: packages-for-bench $(BUILD)/programs/windows ## Compare an endpoint's windows with puts and gets, over tcp
	PHOTON_TRANSPORT=tcp $(BUILD)/bin/photon-run -n 2 $(BUILD)/programs/windows

bench-blocks: packages-for-bench $(BUILD)/programs/blocks ## 10,000 scattered blocks from a window, beside a plain socket
	PHOTON_TRANSPORT=shm $(BUILD)/programs/blocks
	PHOTON_TRANSPORT=tcp $(BUILD)/programs/blocks

bench-kv-cache: packages-for-bench ## 10,000 scattered blocks from Python, beside a plain socket

bench-load: packages-for-bench $(BUILD)/programs/load ## What ten times the registrations, requests and bytes cost
	$(BUILD)/bin/photon-run -n 2 $(BUILD)/programs/load

$(addprefix $(BUILD)/programs/,neighbours pool windows blocks load): $(BUILD)/programs/%: benches/%.c benches/rounds.h $(HEADERS) \
  $(STAGED)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $< $(link_photon) -o $@

bench-scale: packages-for-bench $(BUILD)/programs/scale ## Start-up, an empty probe and memory, at 2 and 256 ranks
	for ranks in 2 256; do GLIBC_TUNABLES=glibc.malloc.tcache_count=0 \
	  $(BUILD)/bin/photon-run -n $$ranks $(BUILD)/programs/scale || exit; done

bench-start-up: packages-for-bench $(BUILD)/programs/start ## Requests, bytes and sockets of start-up, at 16 and 1,024 ranks
	benches/start-up $(BUILD)/programs/start 16 1024

bench-verbs: packages-for-bench-verbs $(BUILD)/programs/write ## Compare puts over verbs with ib_write_lat and ib_write_bw
	scripts/with-rdma-device benches/against-perftest $(BUILD)

bench-fabric: packages-for-bench-fabric $(BUILD)/programs/write ## Compare puts over libfabric with fi_pingpong
	benches/against-pingpong $(BUILD)

$(BUILD)/programs/write $(BUILD)/programs/scale $(BUILD)/programs/start: $(BUILD)/programs/%: benches/%.c $(HEADERS) $(STAGED)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $< $(link_photon) -o $@

# Always compiled afresh, since UCX may name another prefix than last time.
duel-program: packages-for-bench $(STAGED) | $(UCX)/include/ucp
	@mkdir -p $(BUILD)/programs
	$(CC) $(CFLAGS) -pthread benches/duel.c $(link_photon) -o $(BUILD)/programs/duel \
	  -isystem $(UCX)/include -L$(UCX)/lib -lucp -lucs -Wl,-rpath,"$(abspath $(UCX))/lib"

duel: duel-program ## Race UCX; DUEL_CASES="latency:8 stream:65536" picks the rows
	$(if $(filter verbs,$(DUEL_TRANSPORT)),scripts/with-rdma-device) $(BUILD)/programs/duel $(DUEL_TRANSPORT) $(DUEL_CASES)

bench-instructions: packages-for-bench-verbs duel-program ## Count the instructions of a post, beside UCX's, over shm and verbs
	benches/instructions $(BUILD)/programs/duel shm
	scripts/with-rdma-device benches/instructions $(BUILD)/programs/duel verbs

bench-model: ## How full streams keep a modelled link of 200 Gb/s
	$(cargo) test --package photon $(features) --lib fast_link -- --nocapture

sweep: duel-program ## The duel at every size, over shm and tcp; redraws docs/speed.svg
	benches/sweep $(BUILD)/programs/duel docs/speed.svg

$(BUILD)/ucx/include/ucp:
	@command -v micromamba >/dev/null || { \
	  echo "The duel needs UCX 1.22. Install micromamba, which will fetch it, or name an" >&2; \
	  echo "installation with UCX=prefix. 'make help' lists the benchmarks that need none." >&2; \
	  exit 1; }
	micromamba create --yes --quiet --prefix "$(abspath $(BUILD))/ucx" --channel conda-forge ucx=1.22

%/include/ucp:
	@echo "There is no UCX under $*: $@ is missing." >&2; exit 1
