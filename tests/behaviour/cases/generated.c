/* Seeded sequences of calls. Both sides draw the same numbers and keep the same model, which says
 * only what to wait for after each call, so that no result depends on timing.
 * BEHAVIOUR_SEED is the first seed, and BEHAVIOUR_SEEDS how many follow. */
#include "case.h"
#include <sys/uio.h>

enum { STEPS = 40, MOST_UNREAD = 20000, MOST_DATAGRAMS = 8 };

long draw(uint64_t *state, long limit) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % limit;
}

static uint64_t state;
static int fd, set_fd;
#define ANY(...)                                                                                   \
    ({                                                                                             \
        const int from_[] = {__VA_ARGS__};                                                         \
        from_[draw(&state, COUNT(from_))];                                                         \
    })

/* Indexed by `subject`. */
static struct end {
    long sent, received;
    bool shut, closed;
} ends[2];

static long transmit(int way, int len) {
    struct iovec halves[] = {{buffer, len / 2}, {buffer + len / 2, len - len / 2}};
    switch (way) {
    case 0: return SHOW(write(fd, buffer, len));
    case 1: return SHOW(send(fd, buffer, len, MSG_NOSIGNAL));
    default: return SHOW(sendmsg(fd, &(struct msghdr){NULL, 0, halves, 2}, MSG_DONTWAIT));
    }
}

static long receive(int len, int flags) {
    struct iovec halves[] = {{buffer, len / 2}, {buffer + len / 2, len - len / 2}};
    struct msghdr message = {NULL, 0, halves, 2};
    say("%d bytes, flags %#x", len, flags);
    long result = len & 1 ? SHOW(recv(fd, buffer, len, flags)) : SHOW(recvmsg(fd, &message, flags));
    SHOW(message.msg_flags);
    return result;
}

/* A call that changes nothing in the model. */
static void observe(bool mine) {
    int kind = draw(&state, 8),
        wanted = ANY(EPOLLIN, EPOLLOUT, EPOLLIN | EPOLLRDHUP, EPOLLRDHUP | EPOLLOUT, 0);
    if (!mine) return;
    if (kind == 0) SHOW(events(fd));
    if (kind == 1) SHOW(queued(fd, FIONREAD));
    if (kind == 2) SHOW(harvest(set_fd, 0));
    if (kind == 3) change(set_fd, EPOLL_CTL_MOD, fd, wanted), SHOW(harvest(set_fd, 0));
    if (kind == 4) SHOW(get(fd, SOL_SOCKET, SO_ERROR));
    if (kind == 5) say("hand back"), hand_back(fd);
    if (kind == 6) SHOW(getpeername(fd, (struct sockaddr *)buffer, &(socklen_t){64}));
    if (kind == 7) {
        int copy = OK(dup(fd));
        change(set_fd, EPOLL_CTL_DEL, fd, 0), close(fd),
            change(set_fd, EPOLL_CTL_ADD, fd = copy, wanted);
    }
}

static void stream_sequence(void) {
    set(fd = stream(), IPPROTO_TCP, TCP_NODELAY, 1);
    set_fd = watch(fd, EPOLLIN | EPOLLRDHUP);
    exchange(fd, 1);
    bool ended = false;
    for (int step = 0; step < STEPS; step++) {
        int actor = draw(&state, 2), kind = draw(&state, 40),
            len = ANY(0, 1, 2, 100, 1447, 1448, 1449, 5000);
        if (ends[actor].closed) actor = !actor;
        struct end *own = &ends[actor], *far = &ends[!actor];
        bool mine = subject == actor;
        if (kind < 12) {
            int way = draw(&state, 3);
            if (own->sent - far->received > MOST_UNREAD) continue;
            if (mine) pattern(buffer, own->sent, len), transmit(way, len);
            if (!own->shut && !ended && far->closed)
                ended = len > 0;
            else if (!own->shut && !ended)
                own->sent += len;
        } else if (kind < 24) {
            int flags = MSG_DONTWAIT | ANY(0, 0, MSG_PEEK, MSG_TRUNC, MSG_WAITALL);
            long got = mine ? receive(len, flags) : 0;
            CHECK(flags & MSG_TRUNC || is_pattern(buffer, own->received, got));
            got += swap(got);
            if (got > 0 && !(flags & MSG_PEEK)) own->received += got;
        } else if (kind < 38 || step < STEPS / 3) {
            observe(mine);
        } else if (kind == 38 || far->closed) {
            if (mine) SHOW(shutdown(fd, SHUT_WR));
            own->shut = true;
        } else {
            bool abortive = ANY(false, true);
            if (mine) say("close"), abortive ? reset(fd) : (void)close(fd);
            own->shut = own->closed = true;
            ended |= abortive || own->received < far->sent;
        }
        ended |= ends[0].shut && ends[1].shut;
        meet();
        own = &ends[subject], far = &ends[!subject];
        if (!own->closed && ended)
            UNTIL(tcp_state(fd) == TCP_CLOSE);
        else if (!own->closed && far->shut)
            await(fd, POLLRDHUP);
        else if (!own->closed)
            UNTIL(queued(fd, FIONREAD) == far->sent - own->received);
        meet();
    }
}

static void datagram_sequence(void) {
    set_fd = watch(fd = datagrams(family, true), EPOLLIN);
    exchange(fd, 1);
    for (int step = 0; step < STEPS; step++) {
        int actor = draw(&state, 2), kind = draw(&state, 3), len = ANY(0, 1, 2, 100, 1451, 1452);
        struct end *own = &ends[actor], *far = &ends[!actor];
        bool mine = subject == actor, waiting = own->received < far->sent;
        if (mine && waiting) await(fd, POLLIN);
        if (kind == 0 && own->sent - far->received < MOST_DATAGRAMS) {
            int way = draw(&state, 3);
            if (mine) pattern(buffer, own->sent, len), transmit(way, len);
            own->sent++;
        } else if (kind == 1) {
            int flags = MSG_DONTWAIT | ANY(0, 0, MSG_PEEK, MSG_TRUNC, MSG_PEEK | MSG_TRUNC);
            long got = mine ? receive(len, flags) : 0;
            CHECK(is_pattern(buffer, own->received, MIN(got, len)));
            own->received += waiting && !(flags & MSG_PEEK);
        } else {
            observe(mine);
        }
        meet();
    }
}

static void each_seed(void (*sequence)(void)) {
    int first = atoi(getenv("BEHAVIOUR_SEED") ?: "0"),
        count = atoi(getenv("BEHAVIOUR_SEEDS") ?: "50");
    for (int seed = first; seed < first + count; seed++) {
        renew_timeout();
        say("seed %d", seed);
        state = seed;
        family = ANY(AF_INET, AF_INET6), subject_accepts = ANY(false, true);
        memset(ends, 0, sizeof ends);
        sequence();
        closefrom(FIRST_FREE);
    }
}

CASE(stream_sequences, RETURNS | LATE) { each_seed(stream_sequence); }
CASE(datagram_sequences, RETURNS | UDP | LATE) { each_seed(datagram_sequence); }
