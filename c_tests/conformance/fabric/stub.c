/*
 * A libfabric with no provider, of the version in FABRIC_STUB_VERSION. With -DINCOMPLETE it lacks
 * a function. It starts only if the variable that FABRIC_STUB_REQUIRES names, if any, is set.
 */
#include <rdma/fabric.h>
#include <stdio.h>
#include <stdlib.h>

uint32_t fi_version(void) {
    unsigned major, minor;
    if (sscanf(getenv("FABRIC_STUB_VERSION"), "%u.%u", &major, &minor) != 2)
        abort();
    return FI_VERSION(major, minor);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **found) {
    (void)node, (void)service, (void)flags, (void)hints, (void)found;
    const char *required = getenv("FABRIC_STUB_REQUIRES");
    if (required && !getenv(required))
        return -FI_EINVAL;
    return version > fi_version() ? -FI_ENOSYS : -FI_ENODATA;
}

struct fi_info *fi_dupinfo(const struct fi_info *original) {
    static struct fi_tx_attr transmit;
    static struct fi_rx_attr receive;
    static struct fi_ep_attr endpoint;
    static struct fi_domain_attr domain;
    static struct fi_fabric_attr fabric;
    static struct fi_info only = {.tx_attr = &transmit,
                                  .rx_attr = &receive,
                                  .ep_attr = &endpoint,
                                  .domain_attr = &domain,
                                  .fabric_attr = &fabric};
    (void)original;
    return &only;
}

void fi_freeinfo(struct fi_info *info) {
    free(info->fabric_attr->prov_name);
    info->fabric_attr->prov_name = NULL;
}

const char *fi_strerror(int code) {
    (void)code;
    return "the stub's error";
}

#ifndef INCOMPLETE
int fi_fabric(struct fi_fabric_attr *wanted, struct fid_fabric **fabric, void *context) {
    (void)wanted, (void)fabric, (void)context;
    return -FI_ENODATA;
}
#endif
