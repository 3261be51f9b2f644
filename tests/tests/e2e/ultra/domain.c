/* Uses the API as programs for NVIDIA's XLIO do: one registration with libibverbs, made at the first
 * connection and undone after the last group is gone. Arguments: an echo server's address and port. */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <mellanox/xlio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition), exit(1)))

static char message[4096], other[4096];
static size_t established, terminated, echoed;

static void on_event(xlio_socket_t sock, uintptr_t userdata, int event, int value) {
    (void)sock, (void)userdata;
    CHECK(value == 0);
    established += event == XLIO_SOCKET_EVENT_ESTABLISHED;
    terminated += event == XLIO_SOCKET_EVENT_TERMINATED;
}

static void on_data(xlio_socket_t sock, uintptr_t userdata, void *data, size_t len,
                    struct xlio_buf *buf) {
    (void)userdata;
    for (size_t at = 0; at < len; at++) CHECK(((char *)data)[at] == 'x');
    echoed += len;
    xlio_socket_buf_free(sock, buf);
}

static xlio_poll_group_t new_group(void) {
    struct xlio_poll_group_attr attr = {.socket_event_cb = on_event, .socket_rx_cb = on_data};
    xlio_poll_group_t group;
    CHECK(xlio_poll_group_create(&attr, &group) == 0);
    return group;
}

/* Queues far more than SO_SNDBUF before it polls. */
static void echo(xlio_poll_group_t group, xlio_socket_t sock, const char *data, uint32_t key) {
    struct xlio_socket_send_attr attr = {.mkey = key, .flags = XLIO_SOCKET_SEND_FLAG_FLUSH};
    size_t sent = echoed = 0;
    for (; sent < 1 << 20; sent += sizeof message)
        CHECK(xlio_socket_send(sock, data, sizeof message, &attr) == 0);
    while (echoed < sent) xlio_poll_group_poll(group);
}

int main(int argc, char **argv) {
    struct sockaddr_in server = {.sin_family = AF_INET};
    CHECK(argc == 3 && inet_aton(argv[1], &server.sin_addr));
    server.sin_port = htons(atoi(argv[2]));
    memset(message, 'x', sizeof message), memset(other, 'x', sizeof other);
    CHECK(xlio_init() == 0);
    struct ibv_mr *region = NULL;
    for (size_t round = 1; round <= 2; round++) {
        xlio_poll_group_t first = new_group(), second = new_group();
        struct xlio_socket_attr attr = {.domain = AF_INET, .group = first};
        xlio_socket_t sock;
        CHECK(xlio_socket_create(&attr, &sock) == 0);
        CHECK(xlio_socket_connect(sock, (void *)&server, sizeof server) == 0);
        int small = 4096, names[] = {SO_SNDBUF, SO_RCVLOWAT, SO_ZEROCOPY};
        for (int at = 0; at < 3; at++)
            CHECK(xlio_socket_setsockopt(sock, SOL_SOCKET, names[at], &small, sizeof small) == 0);
        struct ibv_pd *domain = xlio_socket_get_pd(sock);
        CHECK(domain);
        int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
        if (!region) region = ibv_reg_mr(domain, message, sizeof message, access);
        CHECK(region && region->pd == domain && region->addr == message);
        while (established < round) xlio_poll_group_poll(first);
        uint32_t key;
        CHECK(xlio_socket_register_memory(sock, other, sizeof other, &key) == 0);
        echo(first, sock, message, region->lkey);

        CHECK(xlio_socket_detach_group(sock) == 0 && xlio_socket_attach_group(sock, second) == 0);
        CHECK(xlio_socket_get_pd(sock) == domain);
        echo(second, sock, other, key);
        CHECK(xlio_socket_deregister_memory(sock, key) == 0 && xlio_poll_group_destroy(first) == 0);
        int status;
        if (fork() == 0) _exit(0);
        CHECK(wait(&status) > 0 && status == 0);
        echo(second, sock, message, region->lkey);

        CHECK(xlio_socket_destroy(sock) == 0);
        while (terminated < round) xlio_poll_group_poll(second);
        CHECK(xlio_poll_group_destroy(second) == 0);
    }
    CHECK(xlio_exit() == 0 && ibv_dereg_mr(region) == 0);
    return puts("done") < 0;
}
