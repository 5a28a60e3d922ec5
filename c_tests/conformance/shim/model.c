/* The models of adapter, and the real libraries behind them. */
#include "internal.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct model MODELS[] = {
    /* name, message, inline, queues, completions, reads, MTU, InfiniBand, windows, paging */
    {"plain", ANY, ANY, ANY, ANY, ANY, IBV_MTU_4096, false, true, false},
    {"infiniband", ANY, ANY, ANY, ANY, ANY, IBV_MTU_2048, true, true, false},
    {"no-windows", ANY, ANY, ANY, ANY, ANY, IBV_MTU_4096, false, false, false},
    {"on-demand", ANY, ANY, ANY, ANY, ANY, IBV_MTU_4096, false, true, true},
    /* Its port is down. */
    {"unusable", 0, 0, ANY, ANY, ANY, IBV_MTU_4096, false, true, false},
    /* Longer messages must be cut, and none may go inline. */
    {"short-messages", 16384, 0, ANY, ANY, ANY, IBV_MTU_1024, false, true, false},
    /* Any burst fills every queue. */
    {"shallow-queues", 65536, 32, 16, 127, 1, IBV_MTU_4096, false, true, false},
};

const struct model *model;

__attribute__((constructor)) static void choose_model(void) {
    const char *name = getenv(SHIM_MODEL_VARIABLE);
    REQUIRE(name, SHIM_MODEL_VARIABLE " is not set");
    for (size_t i = 0; i < sizeof MODELS / sizeof *MODELS; i++)
        if (strcmp(name, MODELS[i].name) == 0)
            model = &MODELS[i];
    REQUIRE(model, "there is no model %s", name);
}

/* RTLD_NEXT would not do: Photon loads the libraries outside the global scope. */
void *find_real(const char *name) {
    const char *file = strncmp(name, "rdma_", 5) == 0 ? "librdmacm.so.1" : "libibverbs.so.1";
    void *library = dlopen(file, RTLD_NOW);
    void *function = library ? dlsym(library, name) : NULL;
    REQUIRE(function, "%s", dlerror());
    return function;
}

void violation(const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "verbs shim: %s\n", text);
    abort();
}
