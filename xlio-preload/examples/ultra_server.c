/* An echo server on the Ultra API that sleeps when idle. It is linked with the library:
 *
 *     cc ultra_server.c $(pkg-config --cflags --libs libxlio) -o ultra_server
 *     XLIO_INTERFACES=eth0 ./ultra_server PORT
 */
#include <err.h>
#include <errno.h>
#include <mellanox/xlio.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

/* What a client has sent and we could not echo yet. Holding it is what slows the client down. */
struct piece {
    struct piece *next;
    struct xlio_buf *buf;
    void *data;
    size_t len;
};

struct client {
    struct client *next;
    xlio_socket_t sock;
    struct piece *first, *last;
    int done;
};

static struct client *clients;

static void *allocate(size_t size) {
    void *block = calloc(1, size);
    if (!block) err(1, "calloc");
    return block;
}

static void on_accept(xlio_socket_t sock, xlio_socket_t parent, uintptr_t parent_data) {
    (void)parent, (void)parent_data;
    struct client *client = allocate(sizeof *client);
    *client = (struct client){.next = clients, .sock = sock};
    clients = client;
    xlio_socket_update(sock, 0, (uintptr_t)client);
}

static void on_data(xlio_socket_t sock, uintptr_t user, void *data, size_t len,
                    struct xlio_buf *buf) {
    (void)sock;
    struct client *client = (struct client *)user;
    struct piece *piece = allocate(sizeof *piece);
    *piece = (struct piece){.buf = buf, .data = data, .len = len};
    *(client->first ? &client->last->next : &client->first) = piece;
    client->last = piece;
}

static void on_event(xlio_socket_t sock, uintptr_t user, int event, int value) {
    (void)sock, (void)value;
    if (event == XLIO_SOCKET_EVENT_CLOSED || event == XLIO_SOCKET_EVENT_ERROR)
        ((struct client *)user)->done = 1;
}

/* Echoes as much as the socket takes, and says whether the client is finished with. */
static int echo(struct client *client) {
    const struct xlio_socket_send_attr copy = {.flags = XLIO_SOCKET_SEND_FLAG_INLINE};
    for (struct piece *piece; (piece = client->first);) {
        if (xlio_socket_send(client->sock, piece->data, piece->len, &copy) && errno == ENOMEM)
            return 0;
        client->first = piece->next;
        xlio_socket_buf_free(client->sock, piece->buf);
        free(piece);
    }
    return client->done;
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: ultra_server PORT");
    struct xlio_poll_group_attr callbacks = {
        .flags = XLIO_GROUP_FLAG_DIRTY,
        .socket_event_cb = on_event,
        .socket_rx_cb = on_data,
        .socket_accept_cb = on_accept,
    };
    xlio_poll_group_t group;
    if (xlio_init() || xlio_poll_group_create(&callbacks, &group)) err(1, "cannot start");

    struct xlio_socket_attr attr = {.domain = AF_INET6, .group = group};
    struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(atoi(argv[1]))};
    xlio_socket_t listener;
    if (xlio_socket_create(&attr, &listener) ||
        xlio_socket_bind(listener, (struct sockaddr *)&any, sizeof any) ||
        xlio_socket_listen(listener))
        err(1, "cannot listen");
    puts("ready");
    fflush(stdout);

    struct pollfd work = {.fd = xlio_poll_group_fd(group), .events = POLLIN};
    for (;;) {
        if (xlio_poll_group_arm(group) == 0) poll(&work, 1, -1);
        xlio_poll_group_poll(group);
        for (struct client **link = &clients, *client; (client = *link);) {
            if (echo(client)) {
                xlio_socket_destroy(client->sock);
                *link = client->next;
                free(client);
            } else {
                link = &client->next;
            }
        }
        xlio_poll_group_flush(group);
    }
}
