/* Registers memory as programs for NVIDIA's XLIO do, in place of xlio_socket_register_memory. */
#include <infiniband/verbs.h>
#include <mellanox/xlio_extra.h>

#pragma GCC diagnostic ignored "-Waddress"

__attribute__((weak)) int own(xlio_socket_t sock, const void *start, size_t len, uint32_t *key) {
    struct ibv_pd *domain = xlio_get_api()->xlio_socket_get_pd(sock);
    struct ibv_mr *region = domain ? ibv_reg_mr(domain, (void *)start, len, 0) : NULL;
    return region ? *key = region->lkey, 0 : -1;
}
