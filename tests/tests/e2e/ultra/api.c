/* Makes each call of the table. The numbers are those of upstream's ABI, not taken from our
 * headers. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <mellanox/xlio_extra.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition), exit(1)))
#define FAILS(call, number) CHECK((errno = 0, (call)) == -1 && errno == (number))
#define UNTIL(group, condition)                                                                    \
    for (time_t end = time(NULL) + 30; !(condition); api->xlio_poll_group_poll(group))             \
    CHECK(time(NULL) < end)
#define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == (offset), #field)
#define ENTRY(index, field) AT(xlio_api_t, field, 16 + 8 * (index))
#define SIZE(type, size) _Static_assert(sizeof(struct type) == (size), #type)

SIZE(xlio_api_t, 224);
SIZE(xlio_init_attr, 32);
SIZE(xlio_poll_group_attr, 40);
SIZE(xlio_socket_attr, 24);
SIZE(xlio_socket_send_attr, 16);
SIZE(xlio_buf, 8);
SIZE(xlio_rate_limit_t, 12);
SIZE(xlio_ring_alloc_logic_attr, 16);
AT(xlio_init_attr, memory_cb, 8);
AT(xlio_init_attr, memory_alloc, 16);
AT(xlio_poll_group_attr, socket_event_cb, 8);
AT(xlio_poll_group_attr, socket_comp_cb, 16);
AT(xlio_poll_group_attr, socket_rx_cb, 24);
AT(xlio_socket_attr, domain, 4);
AT(xlio_socket_attr, group, 8);
AT(xlio_socket_send_attr, mkey, 4);
AT(xlio_ring_alloc_logic_attr, user_id, 8);
ENTRY(0, add_conf_rule);
ENTRY(1, thread_offload);
ENTRY(2, dump_fd_stats);
ENTRY(3, xlio_init_ex);
ENTRY(4, xlio_exit);
ENTRY(5, xlio_poll_group_create);
ENTRY(6, xlio_poll_group_destroy);
ENTRY(7, xlio_poll_group_poll);
ENTRY(8, xlio_socket_create);
ENTRY(9, xlio_socket_destroy);
ENTRY(10, xlio_socket_update);
ENTRY(11, xlio_socket_setsockopt);
ENTRY(12, xlio_socket_getsockname);
ENTRY(13, xlio_socket_getpeername);
ENTRY(14, xlio_socket_bind);
ENTRY(15, xlio_socket_connect);
ENTRY(16, xlio_socket_listen);
ENTRY(17, xlio_socket_get_pd);
ENTRY(18, xlio_socket_detach_group);
ENTRY(19, xlio_socket_attach_group);
ENTRY(20, xlio_socket_send);
ENTRY(21, xlio_socket_sendv);
ENTRY(22, xlio_poll_group_flush);
ENTRY(23, xlio_socket_flush);
ENTRY(24, xlio_socket_buf_free);
ENTRY(25, xlio_poll_group_buf_free);

enum { ESTABLISHED = 1, TERMINATED, CLOSED, ERROR, DIRTY = 2, FLUSH = 1, INLINE = 2 };

/* What the callbacks have said of one socket. */
struct seen {
    int events[5], error, completions, pieces;
    uintptr_t last_operation;
    char text[64];
    size_t len;
    struct xlio_buf *bufs[64];
    xlio_socket_t child;
};

static struct xlio_api_t *api;
static void *library;
static struct sockaddr_in server = {.sin_family = AF_INET};
static struct {
    char *start;
    size_t len;
} regions[16];
static int region_count, frees;
static struct seen accepted;

static void on_memory(void *start, size_t len, size_t huge) {
    CHECK(region_count < 16 && !huge);
    regions[region_count].start = start, regions[region_count++].len = len;
}

static void on_free(void *block) {
    CHECK(block == regions[0].start);
    frees++, free(block);
}

static void on_event(xlio_socket_t sock, uintptr_t user, int event, int value) {
    struct seen *seen = (struct seen *)user;
    CHECK(sock && !seen->events[TERMINATED] && (event == ERROR) == (value != 0));
    seen->events[event]++, seen->error += value;
}

static void on_completion(xlio_socket_t sock, uintptr_t user, uintptr_t operation) {
    struct seen *seen = (struct seen *)user;
    CHECK(sock && !seen->events[TERMINATED]);
    seen->completions++, seen->last_operation = operation;
}

static void on_data(xlio_socket_t sock, uintptr_t user, void *data, size_t len,
                    struct xlio_buf *buf) {
    struct seen *seen = (struct seen *)user;
    int reported = 0;
    for (int i = 0; i < region_count; i++)
        reported |= (char *)data >= regions[i].start &&
                    (char *)data + len <= regions[i].start + regions[i].len;
    CHECK(sock && reported && seen->len + len < sizeof seen->text);
    memcpy(seen->text + seen->len, data, len);
    buf->userdata = (uintptr_t)data;
    seen->len += len, seen->bufs[seen->pieces++] = buf;
}

static void on_accept(xlio_socket_t sock, xlio_socket_t parent, uintptr_t user) {
    CHECK(parent && api->xlio_socket_update(sock, 0, (uintptr_t)&accepted) == 0);
    ((struct seen *)user)->child = sock;
}

static xlio_socket_t make(xlio_poll_group_t group, struct seen *seen) {
    xlio_socket_t sock;
    struct xlio_socket_attr attr = {
        .domain = AF_INET, .group = group, .userdata_sq = (uintptr_t)seen};
    CHECK(api->xlio_socket_create(&attr, &sock) == 0);
    return sock;
}

static void outgoing(xlio_poll_group_t group) {
    static struct seen seen, refused;
    struct sockaddr_in name = server;
    socklen_t len = sizeof name;
    xlio_socket_t sock = make(group, &refused);
    name.sin_port = htons(1);
    CHECK(api->xlio_socket_connect(sock, (void *)&name, len) == 0);
    UNTIL(group, refused.events[ERROR]);
    CHECK(refused.error == ECONNREFUSED && api->xlio_socket_destroy(sock) == 0 &&
          !refused.events[TERMINATED]);
    UNTIL(group, refused.events[TERMINATED]);

    sock = make(group, &seen);
    name.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    FAILS(api->xlio_socket_bind(sock, (void *)&name, len), ENODEV);
    FAILS(api->xlio_socket_connect(sock, (void *)&name, len), ENODEV);
    FAILS(api->xlio_socket_detach_group(sock), EINVAL);
    CHECK(!api->xlio_socket_get_pd(sock) && errno == ENOTCONN);
    CHECK(api->xlio_socket_connect(sock, (void *)&server, len) == 0);
    FAILS(api->xlio_socket_connect(sock, (void *)&server, len), EALREADY);
    struct xlio_socket_send_attr copy = {.flags = INLINE, .userdata_op = 9},
                                 own = {.userdata_op = 5}, silent = {0};
    FAILS(api->xlio_socket_send(sock, "x", 1, &copy), EAGAIN);
    UNTIL(group, seen.events[ESTABLISHED]);
    FAILS(api->xlio_socket_connect(sock, (void *)&server, len), EISCONN);
    CHECK(api->xlio_socket_get_pd(sock));
    CHECK(api->xlio_socket_getpeername(sock, (void *)&name, &len) == 0 &&
          !memcmp(&name, &server, len));
    struct xlio_rate_limit_t rate = {.rate = 1000000};
    CHECK(api->xlio_socket_setsockopt(sock, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof rate) ==
          0);

    struct iovec pieces[] = {{"c", 1}, {NULL, 0}, {"de", 2}};
    CHECK(api->xlio_socket_send(sock, "a", 1, &copy) == 0 &&
          api->xlio_socket_send(sock, "b", 1, &silent) == 0);
    CHECK(api->xlio_socket_sendv(sock, pieces, 3, &own) == 0);
    api->xlio_poll_group_flush(group);
    UNTIL(group, seen.len == 5 && seen.completions);
    CHECK(api->xlio_socket_send(sock, "f", 1, &copy) == 0);
    api->xlio_socket_flush(sock);
    UNTIL(group, seen.len == 6);
    CHECK(!strcmp(seen.text, "abcdef") && seen.completions == 1 && seen.last_operation == 5);

    /* A child that exits leaves the parent's connections alone. */
    int status;
    if (fork() == 0) exit(0);
    CHECK(wait(&status) > 0 && status == 0);
    own.flags = FLUSH;
    CHECK(api->xlio_socket_send(sock, "g", 1, &own) == 0);
    UNTIL(group, seen.len == 7);

    api->xlio_socket_buf_free(sock, seen.bufs[0]);
    CHECK(api->xlio_socket_destroy(sock) == 0);
    UNTIL(group, seen.events[TERMINATED]);
    CHECK(seen.completions == 2 && !seen.events[ERROR] &&
          *(char *)seen.bufs[seen.pieces - 1]->userdata == 'g');
    for (int i = 1; i < seen.pieces; i++) api->xlio_poll_group_buf_free(group, seen.bufs[i]);
}

static void incoming(xlio_poll_group_t first, struct xlio_poll_group_attr attr) {
    static struct seen seen;
    xlio_poll_group_t second;
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_port = server.sin_port};
    socklen_t len = sizeof name;
    xlio_socket_t listener = make(first, &seen);
    CHECK(api->xlio_socket_bind(listener, (void *)&name, len) == 0);
    FAILS(api->xlio_socket_listen(listener), ENOTCONN);
    int (*update)(xlio_poll_group_t, struct xlio_poll_group_attr *) =
        dlsym(library, "xlio_poll_group_update");
    attr.socket_accept_cb = on_accept;
    CHECK(update(first, &attr) == 0 && api->xlio_socket_listen(listener) == 0);
    attr.flags = 1;
    FAILS(update(first, &attr), EINVAL);
    FAILS(api->xlio_socket_detach_group(listener), ENOTSUP);
    CHECK(api->xlio_poll_group_create(&attr, &second) == 0 && puts("listening") && !fflush(stdout));

    UNTIL(first, accepted.len == 5);
    FAILS(api->xlio_socket_attach_group(seen.child, second), EINVAL);
    CHECK(!accepted.events[ESTABLISHED] && api->xlio_socket_detach_group(seen.child) == 0);
    CHECK(api->xlio_socket_getsockname(seen.child, (void *)&name, &len) == 0 &&
          name.sin_port == server.sin_port);
    CHECK(api->xlio_socket_attach_group(seen.child, second) == 0);
    struct xlio_socket_send_attr own = {.flags = FLUSH, .userdata_op = 1};
    CHECK(api->xlio_socket_send(seen.child, "moved", 5, &own) == 0);
    UNTIL(second, accepted.completions);
    CHECK(api->xlio_socket_destroy(listener) == 0 && api->xlio_poll_group_destroy(first) == 0);
    CHECK(seen.events[TERMINATED] == 1 && !memcmp((char *)accepted.bufs[0]->userdata, "h", 1));
    for (int i = 0; i < accepted.pieces; i++) api->xlio_socket_buf_free(0, accepted.bufs[i]);
}

#define OURS(name) ((__typeof__(name) *)dlsym(library, #name))

/* Exchanges four bytes on a socket of the C library, and logs its path. */
static void plain(int level, int option, const void *value, socklen_t len) {
    char echo[4];
    int fd = OURS(socket)(AF_INET, SOCK_STREAM, 0);
    CHECK(OURS(connect)(fd, (struct sockaddr *)&server, sizeof server) == 0);
    CHECK(!value || OURS(setsockopt)(fd, level, option, value, len) == 0);
    CHECK(OURS(write)(fd, "ping", 4) == 4 && OURS(recv)(fd, echo, 4, MSG_WAITALL) == 4);
    CHECK(api->dump_fd_stats(fd, 2) == 0 && api->dump_fd_stats(fd, 5) == 0 && OURS(close)(fd) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 4 && inet_pton(AF_INET, argv[2], &server.sin_addr) == 1);
    server.sin_port = htons(atoi(argv[3]));
    if (strcmp(argv[1], "dlopen")) {
        library = RTLD_DEFAULT, api = xlio_get_api();
    } else {
        socklen_t len = sizeof api;
        CHECK(!xlio_get_api() && (library = dlopen("./libxlio.so", RTLD_NOW)));
        CHECK(OURS(getsockopt)(-2, SOL_SOCKET, 2800, &api, &len) == 0 && len == sizeof api);
    }
    CHECK(api && api->magic == 0x4f494c584144564eULL && api->cap_mask == 0x2818);

    struct xlio_init_attr init = {.memory_cb = on_memory, .memory_alloc = malloc};
    FAILS(api->xlio_init_ex(NULL), EINVAL);
    init.memory_free = on_free;
    CHECK(api->xlio_init_ex(&init) == 0 && region_count == 1 && regions[0].len == 20 << 20);
    FAILS(api->xlio_init_ex(&init), EEXIST);
    xlio_poll_group_t group;
    struct xlio_poll_group_attr attr = {
        .flags = DIRTY, .socket_comp_cb = on_completion, .socket_rx_cb = on_data};
    FAILS(api->xlio_poll_group_create(&attr, &group), EINVAL);
    attr.socket_event_cb = on_event;
    CHECK(api->xlio_poll_group_create(&attr, &group) == 0);
    outgoing(group);
    incoming(group, attr);
    CHECK(api->xlio_exit() == 0 && frees == 1);

    plain(IPPROTO_TCP, TCP_CONGESTION, "none", 4);
    plain(SOL_SOCKET, 2821, "", 0);
    CHECK(api->thread_offload(0, pthread_self()) == 0);
    plain(0, 0, NULL, 0);
    CHECK(api->thread_offload(1, pthread_self()) == 0 &&
          api->add_conf_rule("use os nonsense *:*") != 0);
    CHECK(api->add_conf_rule("use os tcp_client *:*:*:*") == 0);
    plain(0, 0, NULL, 0);
    return 0;
}
