/* The call sequences that SPDK's socket back end relies on, as docs/ultra.md lists them.
 * Arguments: our address, the peer's, and a port. The peer connects to that port, sends "ping",
 * reads the answer, closes, and then sends us SIGUSR1. It listens on nothing. */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <mellanox/xlio.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition), exit(1)))
#define UNTIL(condition) \
    while (!(condition)) xlio_poll_group_flush(group), xlio_poll_group_poll(group)

struct connection {
    xlio_socket_t sock;
    struct ibv_pd *domain;
    size_t received;
    int error, completions, is_terminated;
};

static xlio_poll_group_t group;
static struct connection accepted;
static volatile sig_atomic_t has_peer_closed;

static void on_signal(int number) { has_peer_closed = number; }

/* A close that returns only once the socket is gone, even when it is made from a callback. */
static void close_now(struct connection *connection) {
    CHECK(xlio_socket_destroy(connection->sock) == 0);
    while (!connection->is_terminated) xlio_poll_group_poll(group);
}

static void on_event(xlio_socket_t sock, uintptr_t userdata, int event, int value) {
    struct connection *connection = (struct connection *)userdata;
    CHECK(sock == connection->sock && !connection->is_terminated);
    connection->is_terminated = event == XLIO_SOCKET_EVENT_TERMINATED;
    if (event == XLIO_SOCKET_EVENT_ERROR) connection->error = value, close_now(connection);
}

static void on_completion(xlio_socket_t sock, uintptr_t userdata, uintptr_t operation) {
    CHECK(sock == accepted.sock && userdata == (uintptr_t)&accepted && operation == 7);
    accepted.completions++;
}

static void on_data(xlio_socket_t sock, uintptr_t userdata, void *data, size_t len,
                    struct xlio_buf *buf) {
    CHECK(sock == accepted.sock && userdata == (uintptr_t)&accepted);
    CHECK(accepted.received + len <= 4 && !memcmp(data, &"ping"[accepted.received], len));
    accepted.received += len;
    xlio_poll_group_buf_free(group, buf);
}

static void on_accept(xlio_socket_t sock, xlio_socket_t parent, uintptr_t userdata) {
    CHECK(parent == ((struct connection *)userdata)->sock);
    CHECK(xlio_socket_update(sock, 0, (uintptr_t)&accepted) == 0);
    accepted.sock = sock;
    CHECK((accepted.domain = xlio_socket_get_pd(sock)));
}

static void set(struct connection *connection, int level, int name, int value) {
    CHECK(xlio_socket_setsockopt(connection->sock, level, name, &value, sizeof value) == 0);
}

static void open_bound(struct connection *connection, struct sockaddr_in address) {
    *connection = (struct connection){0};
    struct xlio_socket_attr attr = {
        .domain = AF_INET, .group = group, .userdata_sq = (uintptr_t)connection};
    CHECK(xlio_socket_create(&attr, &connection->sock) == 0);
    set(connection, SOL_SOCKET, SO_REUSEADDR, 1);
    set(connection, IPPROTO_TCP, TCP_NODELAY, 1);
    set(connection, IPPROTO_TCP, TCP_QUICKACK, 1);
    CHECK(xlio_socket_bind(connection->sock, (void *)&address, sizeof address) == 0);
}

static void open_listener(struct connection *listener, struct sockaddr_in address) {
    struct sockaddr_storage name;
    socklen_t len = sizeof name;
    open_bound(listener, address);
    CHECK(xlio_socket_listen(listener->sock) == 0);
    CHECK(xlio_socket_getsockname(listener->sock, (void *)&name, &len) == 0);
    CHECK(len == sizeof address && !memcmp(&name, &address, len));
}

/* A copied header, then one request in two registrations, of which only the last asks to complete. */
static void answer(void) {
    static char first[] = "second,", last[] = "third";
    set(&accepted, SOL_SOCKET, SO_RCVBUF, 2 << 20);
    set(&accepted, SOL_SOCKET, SO_SNDBUF, 2 << 20);
    struct ibv_mr *regions[] = {ibv_reg_mr(accepted.domain, first, 7, IBV_ACCESS_LOCAL_WRITE),
                                ibv_reg_mr(accepted.domain, last, 5, IBV_ACCESS_LOCAL_WRITE)};
    CHECK(regions[0] && regions[1]);
    struct iovec header[] = {{"fir", 3}, {"st,", 3}};
    struct xlio_socket_send_attr copied = {.flags = XLIO_SOCKET_SEND_FLAG_INLINE},
                                 silent = {.mkey = regions[0]->lkey},
                                 reported = {.mkey = regions[1]->lkey, .userdata_op = 7};
    CHECK(xlio_socket_sendv(accepted.sock, header, 2, &copied) == 0);
    CHECK(xlio_socket_send(accepted.sock, first, 7, &silent) == 0);
    CHECK(xlio_socket_send(accepted.sock, last, 5, &reported) == 0);
    UNTIL(accepted.completions);
    xlio_socket_flush(accepted.sock);
    close_now(&accepted);
    CHECK(accepted.completions == 1 && !ibv_dereg_mr(regions[0]) && !ibv_dereg_mr(regions[1]));
}

int main(int argc, char **argv) {
    struct sockaddr_in ours = {.sin_family = AF_INET}, peer = ours;
    CHECK(argc == 4 && inet_aton(argv[1], &ours.sin_addr) && inet_aton(argv[2], &peer.sin_addr));
    ours.sin_port = peer.sin_port = htons(atoi(argv[3]));
    struct xlio_poll_group_attr attr = {.flags = XLIO_GROUP_FLAG_DIRTY,
                                        .socket_event_cb = on_event,
                                        .socket_comp_cb = on_completion,
                                        .socket_rx_cb = on_data,
                                        .socket_accept_cb = on_accept};
    CHECK(xlio_init() == 0 && xlio_poll_group_create(&attr, &group) == 0);

    static struct connection listener, outgoing;
    open_listener(&listener, ours);
    CHECK(signal(SIGUSR1, on_signal) != SIG_ERR && puts("listening") >= 0 && !fflush(stdout));
    UNTIL(accepted.received == 4);
    answer();
    UNTIL(has_peer_closed);
    close_now(&listener);
    open_listener(&listener, ours);
    close_now(&listener);

    ours.sin_port = 0;
    open_bound(&outgoing, ours);
    CHECK(xlio_socket_connect(outgoing.sock, (void *)&peer, sizeof peer) == 0);
    CHECK(xlio_socket_get_pd(outgoing.sock) == accepted.domain);
    UNTIL(outgoing.is_terminated);
    CHECK(outgoing.error == ECONNREFUSED);
    CHECK(xlio_poll_group_destroy(group) == 0 && xlio_exit() == 0);
    return puts("done") < 0;
}
