/* Sends messages from its own memory to an echo server, and checks what comes back. It finds the
 * API when it runs, so it is not linked with the library:
 *
 *     cc ultra_client.c $(pkg-config --cflags libxlio) -o ultra_client
 *     xlio run -i eth0 -- ./ultra_client HOST PORT
 */
#include <err.h>
#include <mellanox/xlio_extra.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGES = 1000, LEN = 4000 };

static struct xlio_api_t *api;
static unsigned char message[LEN];
static uint32_t mkey;
static size_t sent, echoed;
static int finished;

/* The message is ours to fill at the start, and each time that a send completes. */
static void send_next(xlio_socket_t sock, uintptr_t user, uintptr_t operation) {
    (void)user, (void)operation;
    if (sent == MESSAGES) return;
    memset(message, (unsigned char)sent, LEN);
    struct xlio_socket_send_attr attr = {
        .flags = XLIO_SOCKET_SEND_FLAG_FLUSH, .mkey = mkey, .userdata_op = ++sent};
    if (api->xlio_socket_send(sock, message, LEN, &attr)) err(1, "cannot send");
}

static void on_data(xlio_socket_t sock, uintptr_t user, void *data, size_t len,
                    struct xlio_buf *buf) {
    (void)user;
    for (size_t i = 0; i < len; i++, echoed++)
        if (((unsigned char *)data)[i] != (unsigned char)(echoed / LEN))
            errx(1, "the echo differs");
    api->xlio_socket_buf_free(sock, buf);
    if (echoed == MESSAGES * LEN) api->xlio_socket_destroy(sock);
}

/* Not in the table, so it is looked for in whatever library is loaded. */
extern int xlio_socket_register_memory(xlio_socket_t, const void *, size_t, uint32_t *)
    __attribute__((weak));

static void on_event(xlio_socket_t sock, uintptr_t user, int event, int value) {
    switch (event) {
    case XLIO_SOCKET_EVENT_ESTABLISHED:
        if (!xlio_socket_register_memory || xlio_socket_register_memory(sock, message, LEN, &mkey))
            errx(1, "cannot register memory");
        send_next(sock, user, 0);
        break;
    case XLIO_SOCKET_EVENT_TERMINATED: finished = 1; break;
    case XLIO_SOCKET_EVENT_CLOSED: errx(1, "the server closed too soon");
    default: errx(1, "%s", strerror(value));
    }
}

int main(int argc, char **argv) {
    struct addrinfo *server;
    if (argc != 3 || getaddrinfo(argv[1], argv[2], NULL, &server))
        errx(2, "usage: ultra_client HOST PORT");
    api = xlio_get_api();
    if (!api || !(api->cap_mask & XLIO_EXTRA_API_XLIO_ULTRA)) errx(1, "libxlio.so is not loaded");

    struct xlio_init_attr init = {0};
    struct xlio_poll_group_attr callbacks = {
        .socket_event_cb = on_event,
        .socket_comp_cb = send_next,
        .socket_rx_cb = on_data,
    };
    struct xlio_socket_attr attr = {.domain = server->ai_family};
    xlio_socket_t sock;
    if (api->xlio_init_ex(&init) || api->xlio_poll_group_create(&callbacks, &attr.group) ||
        api->xlio_socket_create(&attr, &sock) ||
        api->xlio_socket_connect(sock, server->ai_addr, server->ai_addrlen))
        err(1, "cannot connect");
    while (!finished) api->xlio_poll_group_poll(attr.group);
    printf("%zu bytes echoed\n", echoed);
    return api->xlio_exit();
}
