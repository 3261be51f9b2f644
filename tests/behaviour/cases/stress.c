/* Adoption and hand-back, over and over, under traffic in both directions. */
#include "case.h"

enum { STRIDE = 4096, MOST_AHEAD = 16 * STRIDE, MOST_AT_ONCE = 3000 };

struct flow {
    int fd;
    long len, sent, received;
    uint64_t digest, sizes[2];
};

static void until_memory_is_shared(int fd) {
    for (long packets = 1; packets; packets += swap(packets)) {
        long before = subject ? kernel_count("Tcp", "OutSegs") : 0;
        exchange(fd, 2);
        packets = subject ? kernel_count("Tcp", "OutSegs") - before : 0;
    }
}

static struct flow open_flow(int moves) {
    struct flow flow = {stream(), (long)moves * STRIDE, .digest = 0xcbf29ce484222325,
                        .sizes = {subject, 2 + subject}};
    set(flow.fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* Two ends that both keep moving may never meet, so they start together. */
    if (same_host) until_memory_is_shared(flow.fd);
    return flow;
}

static void send_some(struct flow *flow, int flags) {
    char bytes[MOST_AT_ONCE];
    long len = 1 + draw(&flow->sizes[0], sizeof bytes), before = flow->sent;
    pattern(bytes, before + subject, len = MIN(len, flow->len - before));
    long sent = send(flow->fd, bytes, len, flags);
    CHECK(sent > 0 || errno == EAGAIN);
    flow->sent += sent > 0 ? sent : 0;
    if (before / STRIDE != flow->sent / STRIDE) hand_back(flow->fd), renew_timeout();
}

static void receive_some(struct flow *flow, int flags) {
    char bytes[MOST_AT_ONCE];
    long got = recv(flow->fd, bytes, 1 + draw(&flow->sizes[1], sizeof bytes), flags);
    CHECK(got > 0 || (got < 0 && errno == EAGAIN));
    CHECK(is_pattern(bytes, flow->received + !subject, got));
    /* FNV-1a. */
    for (long i = 0; i < got; i++)
        flow->digest = (flow->digest ^ (unsigned char)bytes[i]) * 0x100000001b3;
    if (got > 0) flow->received += got, renew_timeout();
}

static void close_flow(struct flow *flow) {
    /* Moves must not let the buffer outgrow what the kernel would tune it to. */
    CHECK(get(flow->fd, SOL_SOCKET, SO_RCVBUF) <= 64 << 20);
    meet();
    OK(shutdown(flow->fd, SHUT_WR));
    SHOW(read(flow->fd, buffer, 1));
    say("%ld bytes, digest %016lx", flow->received, flow->digest);
}

/* A lost edge stalls this loop. Neither side runs far ahead, so both directions stay busy. */
static void in_one_thread(int moves) {
    struct flow flow = open_flow(moves);
    int set_fd = watch(flow.fd, EPOLLIN | EPOLLOUT | EPOLLET);
    while (flow.sent < flow.len || flow.received < flow.len) {
        long before = flow.sent + flow.received;
        if (flow.sent < MIN(flow.len, flow.received + MOST_AHEAD)) send_some(&flow, MSG_DONTWAIT);
        if (flow.received < flow.len) receive_some(&flow, MSG_DONTWAIT);
        if (flow.sent + flow.received == before)
            CHECK(!(harvest(set_fd, -1) & (EPOLLHUP | EPOLLERR)));
    }
    close_flow(&flow);
    /* Same-host ends seldom meet again between two of these moves. */
    if (!same_host) note("returns %d", moves / 2);
}

CASE(moves_under_traffic, RETURNS | ALONE) { in_one_thread(1000); }
CASE(moves_with_calls_between, RETURNS | LATE | ALONE) { in_one_thread(200); }
CASE(moves_under_loss, RETURNS | LOSSY) { in_one_thread(500); }

static void *receive_all(void *argument) {
    struct flow *flow = argument;
    while (flow->received < flow->len) receive_some(flow, 0);
    return NULL;
}

/* A call that blocks in the kernel holds the socket there, so the count of moves is open. */
CASE(moves_under_blocking_threads, RETURNS | ALONE) {
    struct flow flow = open_flow(500);
    pthread_t reader;
    CHECK(pthread_create(&reader, NULL, receive_all, &flow) == 0);
    while (flow.sent < flow.len) send_some(&flow, 0);
    pthread_join(reader, NULL);
    close_flow(&flow);
}

/* Each move starts off the kernel, with bytes under way in both directions. */
CASE(moves_in_step, RETURNS | ALONE) {
    struct flow flow = open_flow(0);
    int moves = same_host ? 1000 : 100;
    uint64_t state = 1;
    for (int move = 0; move < moves; move++) {
        long lens[] = {draw(&state, 20000), 0}, movers = 1 + draw(&state, 3), split;
        lens[1] = draw(&state, 20000), split = draw(&state, lens[!subject] + 1);
        if (same_host) until_memory_is_shared(flow.fd);
        put_pattern(flow.fd, move, lens[subject]);
        CHECK(get_pattern(flow.fd, move, split) == split);
        if (movers & 1 << subject) hand_back(flow.fd);
        CHECK(get_pattern(flow.fd, move + split, lens[!subject] - split) == lens[!subject] - split);
        renew_timeout();
    }
    close_flow(&flow);
    note("returns %d", moves / 4);
}

static _Atomic bool has_moved;
static int other_fd;

/* Counts events that cannot be. The other socket keeps these waits in the library. */
static long count_hang_ups(int fd) {
    int set_fd = watch(fd, 0);
    change(set_fd, EPOLL_CTL_ADD, other_fd, 0);
    long count = 0;
    while (!has_moved) {
        count += harvest(set_fd, 1) != 0;
        count += OK(poll((struct pollfd[]){{fd}, {other_fd}}, 2, 1));
    }
    return count;
}

/* With this much unread, each adoption disconnects the kernel's socket for a moment. */
CASE(other_threads_see_no_hang_up_in_a_move, RETURNS) {
    int fd = stream();
    other_fd = stream();
    PEER put_pattern(fd, 0, 20000);
    SELF {
        struct task task;
        UNTIL(queued(fd, FIONREAD) == 20000);
        has_moved = false;
        start(&task, (struct call){"hang-ups", count_hang_ups}, fd);
        for (int move = 0; move < 200; move++) hand_back(fd), usleep(100), recv(fd, buffer, 1, 0);
        has_moved = true;
        finish(&task), SHOW(get_pattern(fd, 200, 19800));
    }
}
