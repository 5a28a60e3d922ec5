# The conformance suite. See docs/testing.md.

CONFORMANCE_DIR := c_tests/conformance
CONFORMANCE_SOURCES := $(sort $(wildcard $(CONFORMANCE_DIR)/*/*.c))
CONFORMANCE_OBJECTS := $(CONFORMANCE_SOURCES:%.c=$(BUILD)/%.o)
CONFORMANCE_HEADERS := $(wildcard $(CONFORMANCE_DIR)/*/*.h include/*.h)
CONFORMANCE := $(BUILD)/conformance $(CONFORMANCE_FLAGS)

$(CONFORMANCE_OBJECTS): $(BUILD)/%.o: %.c $(CONFORMANCE_HEADERS)
	@mkdir -p $(@D)
	$(CC) -std=c11 -D_GNU_SOURCE -O2 -g -fno-optimize-sibling-calls -pthread $(STRICT_CFLAGS) \
		-Iinclude -I$(CONFORMANCE_DIR) $(CFLAGS) -c $< -o $@

# Lazy binding would run the dynamic linker on the small stacks that some cases use.
$(BUILD)/conformance: $(CONFORMANCE_OBJECTS) | $(STAGED)
	$(CC) -pthread $(LDFLAGS) $^ -L$(BUILD)/lib -lphoton -Wl,-rpath,'$$ORIGIN/lib' -Wl,-z,now -o $@

.PHONY: test-conformance
test-conformance: $(BUILD)/conformance $(STAGED)
	$(CONFORMANCE) --transport shm --ranks 1,2,3,8
	$(CONFORMANCE) --transport shm --ranks 2,3 --deny-cross-memory
