/* The library's exports, what it says of itself, and its bad manners. */
#include "wrapper.h"

#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define ADDRESSES (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define EFA                                                                                        \
    .provider = "efa", .domain_format = "rdmap%d-rdm", .key_size = 4, .transmits = 4096,           \
    .receives = 8192, .needs_event_queue = true
#define EFA_PROTOCOLS                                                                              \
    .fabric = "efa", .mr_mode = ADDRESSES, .optional_mr_mode = FI_MR_LOCAL, .inject_size = 4096,   \
    .longest_send = SIZE_MAX, .max_msg_size = SIZE_MAX, .has_shm = true

/*
 * The rules are those of libfabric's source: 1.22 for `efa`, and 2.6 for the rest. The sizes that
 * it asks a device for are assumed. `tight` is no real provider.
 */
static const struct model MODELS[] = {
    {"efa", EFA, EFA_PROTOCOLS, .rdma_version = FI_VERSION(1, 18), .pins_for_writing = true},
    {"efa-without-rdma", EFA, EFA_PROTOCOLS},
    {"efa-direct", EFA, .fabric = "efa-direct", .mr_mode = ADDRESSES | FI_MR_LOCAL,
     .inject_size = 32, .longest_send = 8928, .max_msg_size = 1 << 30, .rdma_version = 1},
    /* It lets 128 ranks share the 16,384 list entries of an adapter. */
    {"cxi", "cxi", "cxi", "cxi%d", .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED,
     .optional_mr_mode = FI_MR_PROV_KEY, .order = FI_ORDER_RMA_WAW, .key_size = 4,
     .inject_size = 192, .longest_send = UINT32_MAX, .max_msg_size = UINT32_MAX, .transmits = 1024,
     .receives = 1024, .most_posted_receives = 128, .rdma_version = 1},
    {"opx", "opx", "opx", "hfi1_%d", .key_size = 8, .inject_size = 16, .longest_send = SIZE_MAX,
     .max_msg_size = SIZE_MAX, .transmits = SIZE_MAX, .receives = SIZE_MAX},
    {"tight", "gni", "gni", "gni%d", .mr_mode = ADDRESSES | FI_MR_LOCAL, .key_size = 8,
     .longest_send = 64 << 10, .max_msg_size = 64 << 10, .transmits = 16, .receives = 16,
     .rdma_version = 1},
};

const struct model *model;
struct fi_info *chosen;

static void *library;
#define REAL(function) ((__typeof__(function) *)dlsym(library, #function))

/* What the real provider offered, for the domain that stands in for the model's. */
static struct fi_info *truth;
static struct fi_ops_fabric real_fabric;
static struct fi_ops_domain real_domain;
static struct fi_ops_av real_vector;
static struct fi_ops real_endpoint;
static struct fi_ops_ep real_options;
static struct fi_ops_cm real_names;

static struct device_address devices[ADAPTERS];
static bool has_event_queue[ADAPTERS];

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
    for (int adapter = 0; adapter < ADAPTERS; adapter++)
        devices[adapter] = open_device(adapter);

    pthread_t thread;
    signal(SIGTERM, on_signal);
    signal(SIGUSR2, SIG_IGN);
    REQUIRE(pthread_create(&thread, NULL, wait_for_signals, NULL) == 0 && eventfd(0, 0) >= 0);
}

uint32_t fi_version(void) { return FI_VERSION(1, 22); }

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }

void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }

const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }

static void rename_to(char **place, const char *name) {
    free(*place);
    *place = strdup(name);
}

static bool can_satisfy(const struct fi_info *hints) {
    const char *wanted = hints->fabric_attr->prov_name;
    return (!wanted || strcmp(wanted, model->provider) == 0) &&
           !(hints->tx_attr->msg_order & ~model->order) && hints->mode & FI_CONTEXT2 &&
           !(model->mr_mode & ~hints->domain_attr->mr_mode);
}

static struct fi_info *describe(int domain, uint32_t version, const struct fi_info *hints) {
    char name[32];
    snprintf(name, sizeof name, model->domain_format, domain);
    struct fi_info *shown = REAL(fi_dupinfo)(truth);
    rename_to(&shown->fabric_attr->prov_name, model->provider);
    rename_to(&shown->fabric_attr->name, model->fabric);
    rename_to(&shown->domain_attr->name, name);
    shown->fabric_attr->api_version = version;
    shown->caps = hints->caps | (hints->caps & FI_REMOTE_COMM ? 0 : FI_LOCAL_COMM | FI_REMOTE_COMM);
    shown->mode = FI_CONTEXT2;
    shown->domain_attr->mr_mode =
        model->mr_mode | (model->optional_mr_mode & hints->domain_attr->mr_mode);
    shown->domain_attr->mr_key_size = model->key_size;
    shown->domain_attr->threading = hints->domain_attr->threading;
    shown->domain_attr->cq_data_size = 0;
    shown->tx_attr->msg_order = shown->rx_attr->msg_order = hints->tx_attr->msg_order;
    shown->tx_attr->inject_size = model->inject_size;
    shown->tx_attr->size = model->transmits;
    shown->rx_attr->size = model->receives;
    shown->ep_attr->max_msg_size = model->max_msg_size;
    shown->ep_attr->max_order_waw_size = model->order ? SIZE_MAX : 0;
    shown->ep_attr->max_order_raw_size = 0;
    return shown;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **found) {
    REQUIRE(version <= fi_version());
    if (!can_satisfy(hints))
        return -FI_ENODATA;
    struct fi_info *inner = REAL(fi_dupinfo)(NULL);
    rename_to(&inner->fabric_attr->prov_name, "tcp;ofi_rxm");
    inner->caps = FI_MSG;
    inner->ep_attr->type = FI_EP_RDM;
    inner->tx_attr->inject_size = model->inject_size;
    inner->domain_attr->resource_mgmt = FI_RM_ENABLED;
    int result = truth ? 0 : REAL(fi_getinfo)(FI_VERSION(1, 9), node, service, flags, inner, &truth);
    REAL(fi_freeinfo)(inner);
    for (int domain = 0; result == 0 && domain < ADAPTERS; domain++) {
        *found = describe(domain, version, hints);
        found = &(*found)->next;
    }
    return result;
}

bool uses_rdma(void) {
    return model->rdma_version && chosen->fabric_attr->api_version >= model->rdma_version;
}

static int open_completions(struct fid_domain *domain, struct fi_cq_attr *wanted,
                            struct fid_cq **queue, void *context) {
    if (wanted->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    REQUIRE(wanted->format == FI_CQ_FORMAT_MSG);
    REQUIRE(wanted->size > 0 && wanted->size <= 1 << 20);
    struct fi_cq_attr smaller = {.format = wanted->format};
    REQUIRE(real_domain.cq_open(domain, &smaller, queue, context) == 0);
    set_adapter(&(*queue)->fid, adapter_of(&domain->fid));
    wrap_completions(*queue);
    return 0;
}

/* An endpoint's name is the real provider's, and then the device's address. */
static int get_name(fid_t endpoint, void *name, size_t *size) {
    struct device_address device = devices[adapter_of(endpoint)];
    REQUIRE(*size >= truth->src_addrlen + sizeof device);
    REQUIRE(real_names.getname(endpoint, name, size) == 0 && *size == truth->src_addrlen);
    memcpy((char *)name + *size, &device, sizeof device);
    *size += sizeof device;
    return 0;
}

static int insert_name(struct fid_av *vector, const void *name, size_t count, fi_addr_t *peer,
                       uint64_t flags, void *context) {
    struct device_address theirs;
    REQUIRE(count == 1 && real_vector.insert(vector, name, count, peer, flags, context) == 1);
    memcpy(&theirs, (const char *)name + truth->src_addrlen, sizeof theirs);
    add_peer(adapter_of(&vector->fid), *peer, theirs);
    return 1;
}

static int open_vector(struct fid_domain *domain, struct fi_av_attr *wanted, struct fid_av **vector,
                       void *context) {
    REQUIRE(real_domain.av_open(domain, wanted, vector, context) == 0);
    set_adapter(&(*vector)->fid, adapter_of(&domain->fid));
    INTERPOSE((*vector)->ops, real_vector, copy.insert = insert_name);
    return 0;
}

/* It knows FI_OPT_EFA_EMULATED_READ and FI_OPT_EFA_EMULATED_WRITE. */
static int get_option(fid_t endpoint, int level, int option, void *value, size_t *size) {
    (void)endpoint;
    int number = option + (0xefa << 16);
    REQUIRE(level == FI_OPT_ENDPOINT && (number == 1 || number == 2) && *size >= sizeof(bool));
    *(bool *)value = !uses_rdma();
    return 0;
}

static int bind_endpoint(struct fid *endpoint, struct fid *other, uint64_t flags) {
    has_event_queue[adapter_of(endpoint)] |= other->fclass == FI_CLASS_EQ;
    return real_endpoint.bind(endpoint, other, flags);
}

static int close_endpoint(struct fid *endpoint) {
    REQUIRE(has_event_queue[adapter_of(endpoint)] || !model->needs_event_queue);
    REQUIRE(count_bound_regions(adapter_of(endpoint)) == 0);
    return real_endpoint.close(endpoint);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint,
                         void *context) {
    truth->tx_attr->op_flags = info->tx_attr->op_flags;
    REQUIRE(real_domain.endpoint(domain, truth, endpoint, context) == 0);
    set_adapter(&(*endpoint)->fid, adapter_of(&domain->fid));
    INTERPOSE((*endpoint)->fid.ops, real_endpoint, copy.bind = bind_endpoint,
              copy.close = close_endpoint);
    INTERPOSE((*endpoint)->ops, real_options, copy.getopt = get_option);
    INTERPOSE((*endpoint)->cm, real_names, copy.getname = get_name);
    wrap_transfers(*endpoint);
    signal(SIGBUS, on_signal);
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    chosen = REAL(fi_dupinfo)(info);
    REQUIRE(real_fabric.domain(fabric, truth, domain, context) == 0);
    int adapter;
    REQUIRE(sscanf(info->domain_attr->name, model->domain_format, &adapter) == 1);
    set_adapter(&(*domain)->fid, adapter);
    INTERPOSE((*domain)->ops, real_domain, copy.av_open = open_vector,
              copy.cq_open = open_completions, copy.endpoint = open_endpoint);
    wrap_regions(*domain);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *wanted, struct fid_fabric **fabric, void *context) {
    (void)wanted;
    REQUIRE(REAL(fi_fabric)(truth->fabric_attr, fabric, context) == 0);
    INTERPOSE((*fabric)->ops, real_fabric, copy.domain = open_domain);
    return 0;
}
