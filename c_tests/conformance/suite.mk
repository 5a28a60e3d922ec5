# The conformance suite. See docs/testing.md.

CONFORMANCE_DIR := c_tests/conformance
CONFORMANCE_SOURCES := $(sort $(wildcard $(patsubst %,$(CONFORMANCE_DIR)/%/*.c,cases harness runner)))
CONFORMANCE_OBJECTS := $(CONFORMANCE_SOURCES:%.c=$(BUILD)/%.o)
CONFORMANCE_HEADERS := $(wildcard $(CONFORMANCE_DIR)/*/*.h include/*.h)
CONFORMANCE_CC = $(CC) -std=c11 -D_GNU_SOURCE -O2 -g -pthread $(STRICT_CFLAGS) \
	-Iinclude -I$(CONFORMANCE_DIR) $(CFLAGS)

$(CONFORMANCE_OBJECTS): $(BUILD)/%.o: %.c $(CONFORMANCE_HEADERS)
	@mkdir -p $(@D)
	$(CONFORMANCE_CC) -fno-optimize-sibling-calls -c $< -o $@

# Lazy binding would run the dynamic linker on the small stacks that some cases use.
$(BUILD)/conformance: $(CONFORMANCE_OBJECTS) | $(STAGED)
	$(CC) -pthread $(LDFLAGS) $^ -L$(BUILD)/lib -lphoton -ldl -Wl,-rpath,'$$ORIGIN/lib' -Wl,-z,now -o $@

# The harness and a few cases, built with a sanitizer. The library is as users have it.
SANITIZED_CASES ?= checkers threads
SANITIZED_SOURCES := $(filter-out $(CONFORMANCE_DIR)/cases/%,$(CONFORMANCE_SOURCES)) \
	$(SANITIZED_CASES:%=$(CONFORMANCE_DIR)/cases/%.c)
SANITIZED := $(BUILD)/conformance-address $(BUILD)/conformance-thread

$(SANITIZED): $(BUILD)/conformance-%: $(SANITIZED_SOURCES) $(CONFORMANCE_HEADERS) | $(STAGED)
	$(CONFORMANCE_CC) -O0 -fsanitize=$*,undefined $(LDFLAGS) $(SANITIZED_SOURCES) -L$(BUILD)/lib -lphoton -ldl \
	  -Wl,-rpath,'$$ORIGIN/lib' -o $@

$(BUILD)/verbs-shim.so: $(wildcard $(CONFORMANCE_DIR)/shim/*.c) $(CONFORMANCE_HEADERS) | $(STAGED)
	$(CONFORMANCE_CC) -shared -fPIC $(LDFLAGS) $(filter %.c,$^) -ldl -o $@

FABRIC_WRAPPER_SOURCES := $(patsubst %,$(CONFORMANCE_DIR)/fabric/%.c,wrapper regions disorder device)
FABRIC_STAND_INS := $(patsubst %,$(BUILD)/fabric-%.so,wrapper stub stub-incomplete dawdle)

$(BUILD)/fabric-wrapper.so: $(FABRIC_WRAPPER_SOURCES) $(CONFORMANCE_HEADERS) | $(STAGED)
	$(CONFORMANCE_CC) -shared -fPIC -Wl,-Bsymbolic $(LDFLAGS) $(FABRIC_WRAPPER_SOURCES) -ldl -o $@

$(BUILD)/fabric-dawdle.so: $(CONFORMANCE_DIR)/fabric/dawdle.c | $(STAGED)
	$(CONFORMANCE_CC) -shared -fPIC $(LDFLAGS) $< -ldl -o $@

$(BUILD)/fabric-stub.so $(BUILD)/fabric-stub-incomplete.so: $(CONFORMANCE_DIR)/fabric/stub.c | $(STAGED)
	$(CONFORMANCE_CC) -shared -fPIC $(if $(findstring incomplete,$(@F)),-DINCOMPLETE) $(LDFLAGS) $< -o $@

# A few cases sleep for seconds, and a second job keeps the processors busy meanwhile.
CONFORMANCE := $(BUILD)/conformance --jobs 2 $(CONFORMANCE_FLAGS)

.PHONY: test-conformance test-failures test-verbs test-fabric test-rdma-whole soak memcheck
test-conformance: $(BUILD)/conformance $(STAGED)
	$(CONFORMANCE) --transport shm --ranks 1,2,3,8
	$(CONFORMANCE) --transport shm --ranks 2 --jobs 1 fast_path/
	$(CONFORMANCE) --transport shm --ranks 3,2 --once --deny-cross-memory
	$(CONFORMANCE) --transport tcp --ranks 1,2,3,8
	$(CONFORMANCE) --transport shm,tcp --ranks 8 --hosts 4 --scale 4
	$(CONFORMANCE) --transport shm,tcp --ranks 8 --hosts 4 --jobs 1 networks/
	$(CONFORMANCE) --transport tcp --ranks 2 --hosts 2 --jobs 4 paths_

test-failures: $(BUILD)/conformance $(SANITIZED) $(STAGED)
	$(CONFORMANCE_DIR)/under-stress $(BUILD) $(CONFORMANCE_FLAGS)

soak: $(BUILD)/conformance $(STAGED)
	STRESS_PASSES="$${STRESS_PASSES:-long-soak many-deaths many-endings huge}" $(MAKE) test-failures

memcheck: $(BUILD)/conformance $(STAGED)
	STRESS_PASSES=memcheck-whole $(MAKE) test-failures

test-verbs: $(BUILD)/conformance $(BUILD)/verbs-shim.so $(EXAMPLES) $(STAGED)
	$(CONFORMANCE_DIR)/over-verbs $(BUILD) $(CONFORMANCE_FLAGS)

test-fabric: $(BUILD)/conformance $(FABRIC_STAND_INS) $(STAGED)
	MAKEFLAGS= CARGO="$(CARGO)" CARGO_FEATURES=$(features) \
	  $(CONFORMANCE_DIR)/over-fabric $(BUILD) $(CONFORMANCE_FLAGS)

test-rdma-whole:
	VERBS_PASSES="plain-4 cma-whole stuck crowd iwarp" $(MAKE) test-verbs
	FABRIC_PASSES="sockets-whole rdma-whole" $(MAKE) test-fabric
