/* A libfabric.so.1 with two EFA devices, over the real library's tcp on loopback. It has those traits
 * of libfabric 2.1 to 2.4 that a caller can trip over:
 * - "efa-direct" is listed first if the caller accepts FI_CONTEXT2. Here it cannot be opened.
 * - Every region is registered for writing, so a read-only mapping is refused.
 * - The devices differ only in their domain's name and their GID.
 * REAL is the path of the real library. */

#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CALL(name) ((__typeof__(&name))dlsym(dlopen(REAL, RTLD_NOW), #name))

static struct fi_info *tcp;
static struct fi_ops_fabric real_fabric, fabric_ops;
static struct fi_ops_domain real_domain, domain_ops;
static struct fi_ops_mr real_mr, mr_ops;

uint32_t fi_version(void) { return CALL(fi_version)(); }
struct fi_info *fi_dupinfo(struct fi_info const *info) { return CALL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { CALL(fi_freeinfo)(info); }

int fi_getinfo(uint32_t version, char const *node, char const *service, uint64_t flags,
               struct fi_info const *hints, struct fi_info **list)
{
    if (!hints->fabric_attr->prov_name || strcmp(hints->fabric_attr->prov_name, "efa"))
        return CALL(fi_getinfo)(version, node, service, flags, hints, list);
    if (!tcp) {
        struct fi_info *wanted = fi_dupinfo(hints);
        wanted->fabric_attr->prov_name = "tcp;ofi_rxm";
        wanted->caps = FI_MSG | FI_RMA;
        wanted->mode = 0;
        if (CALL(fi_getinfo)(version, "127.0.0.1", NULL, FI_SOURCE, wanted, &tcp))
            abort();
    }
    for (int entry = hints->mode & FI_CONTEXT2 ? 0 : 2; entry < 4; entry++, list = &(*list)->next) {
        char gid[32] = {0xfe, 0x80, [15] = 0xe0 + entry % 2};
        *list = fi_dupinfo(tcp);
        (*list)->fabric_attr->prov_name = strdup("efa");
        (*list)->fabric_attr->name = strdup(entry < 2 ? "efa-direct" : "efa");
        (*list)->domain_attr->name = strdup(entry % 2 ? "rdmap1s0-rdm" : "rdmap0s0-rdm");
        (*list)->ep_attr->max_msg_size = entry % 2 ? 1 << 16 : 1 << 20;
        (*list)->addr_format = FI_ADDR_EFA;
        (*list)->src_addr = memcpy(malloc(sizeof gid), gid, sizeof gid);
        (*list)->src_addrlen = sizeof gid;
    }
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint, void *context)
{
    fprintf(stderr, "stand-in: an endpoint on %s\n", info->domain_attr->name);
    return real_domain.endpoint(domain, tcp, endpoint, context);
}

static int register_memory(struct fid *domain, void const *start, size_t length, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **region, void *context)
{
    if (madvise((void *)((uintptr_t)start & -4096), 1, MADV_POPULATE_WRITE)) {
        fprintf(stderr, "stand-in: refused read-only memory\n");
        return -FI_EINVAL;
    }
    return real_mr.reg(domain, start, length, access, offset, key, flags, region, context);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
    (void)info;
    if (real_fabric.domain(fabric, tcp, domain, context))
        abort();
    domain_ops = real_domain = *(*domain)->ops;
    mr_ops = real_mr = *(*domain)->mr;
    domain_ops.endpoint = open_endpoint;
    mr_ops.reg = register_memory;
    (*domain)->ops = &domain_ops;
    (*domain)->mr = &mr_ops;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
    if (strcmp(attributes->prov_name, "efa"))
        return CALL(fi_fabric)(attributes, fabric, context);
    if (strcmp(attributes->name, "efa") || CALL(fi_fabric)(tcp->fabric_attr, fabric, context))
        return -FI_EMSGSIZE;
    fabric_ops = real_fabric = *(*fabric)->ops;
    fabric_ops.domain = open_domain;
    (*fabric)->ops = &fabric_ops;
    return 0;
}
