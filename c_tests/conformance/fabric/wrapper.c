/* The library's exports, what it says of itself, and its bad manners. */
#include "wrapper.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define PINNED (FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

static const struct model MODELS[] = {
    {"offsets", "cxi", PINNED | FI_MR_ENDPOINT, 0, 64 << 10, 16},
    {"addresses", "gni", PINNED | FI_MR_VIRT_ADDR, 64, 256 << 10, 256},
};

const struct model *model;

static void *library;
#define REAL(function) ((__typeof__(function) *)dlsym(library, #function))

/* What the real provider offered, for the one domain that is presented. */
static struct fi_info *truth;
static struct fi_ops_fabric real_fabric;
static struct fi_ops_domain real_domain;

void violated(const char *rule) {
    fprintf(stderr, "the provider requires: %s\n", rule);
    abort();
}

static void on_signal(int number) {
    (void)number;
    violated("that its handlers are never left in place");
}

static void *wait_for_signals(void *unused) {
    pause();
    return unused;
}

__attribute__((constructor)) static void at_load(void) {
    const char *name = getenv("FABRIC_MODEL");
    for (size_t i = 0; name && i < sizeof MODELS / sizeof *MODELS; i++)
        if (strcmp(MODELS[i].name, name) == 0)
            model = &MODELS[i];
    REQUIRE(model);
    REQUIRE(library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_DEEPBIND));

    pthread_t thread;
    signal(SIGTERM, on_signal);
    signal(SIGUSR2, SIG_IGN);
    REQUIRE(pthread_create(&thread, NULL, wait_for_signals, NULL) == 0 && eventfd(0, 0) >= 0);
}

uint32_t fi_version(void) { return FI_VERSION(1, 9); }

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }

void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }

const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }

static void rename_provider(struct fi_info *info, const char *name) {
    free(info->fabric_attr->prov_name);
    info->fabric_attr->prov_name = strdup(name);
}

static bool can_satisfy(const struct fi_info *hints) {
    const char *wanted = hints->fabric_attr->prov_name;
    return (!wanted || strcmp(wanted, model->provider) == 0) && !hints->tx_attr->msg_order &&
           hints->mode & FI_CONTEXT2 && !(model->mr_mode & ~hints->domain_attr->mr_mode);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **found) {
    REQUIRE(version <= fi_version());
    if (!can_satisfy(hints))
        return -FI_ENODATA;
    struct fi_info *inner = REAL(fi_dupinfo)(hints);
    rename_provider(inner, "tcp;ofi_rxm");
    inner->domain_attr->mr_mode = model->mr_mode & FI_MR_VIRT_ADDR ? FI_MR_BASIC : 0;
    int result = REAL(fi_getinfo)(version, node, service, flags, inner, &truth);
    REAL(fi_freeinfo)(inner);
    if (result)
        return result;

    struct fi_info *shown = *found = REAL(fi_dupinfo)(truth);
    rename_provider(shown, model->provider);
    shown->mode = FI_CONTEXT2;
    shown->domain_attr->mr_mode = model->mr_mode;
    shown->domain_attr->cq_data_size = 0;
    shown->tx_attr->msg_order = shown->rx_attr->msg_order = 0;
    shown->tx_attr->inject_size = model->inject_size;
    shown->tx_attr->size = shown->rx_attr->size = model->queue_size;
    shown->ep_attr->max_msg_size = model->max_msg_size;
    return 0;
}

static int open_completions(struct fid_domain *domain, struct fi_cq_attr *wanted,
                            struct fid_cq **queue, void *context) {
    if (wanted->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    REQUIRE(wanted->format == FI_CQ_FORMAT_MSG);
    REQUIRE(real_domain.cq_open(domain, wanted, queue, context) == 0);
    wrap_completions(*queue);
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint,
                         void *context) {
    truth->tx_attr->op_flags = info->tx_attr->op_flags;
    REQUIRE(real_domain.endpoint(domain, truth, endpoint, context) == 0);
    wrap_endpoint(*endpoint);
    signal(SIGBUS, on_signal);
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    (void)info;
    REQUIRE(real_fabric.domain(fabric, truth, domain, context) == 0);
    INTERPOSE((*domain)->ops, real_domain, copy.cq_open = open_completions,
              copy.endpoint = open_endpoint);
    wrap_regions(*domain);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *wanted, struct fid_fabric **fabric, void *context) {
    (void)wanted;
    REQUIRE(REAL(fi_fabric)(truth->fabric_attr, fabric, context) == 0);
    INTERPOSE((*fabric)->ops, real_fabric, copy.domain = open_domain);
    return 0;
}
