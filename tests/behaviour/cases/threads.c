/* Several threads on the same sockets, and calls that are halfway when something changes. */
#include "case.h"

enum { MUCH = 1 << 20 };

static long write_much(int fd) {
    static char bytes[MUCH];
    pattern(bytes, 0, MUCH);
    return write(fd, bytes, MUCH);
}

static long write_is_short(int fd) {
    long sent = write_much(fd);
    return sent < 0 ? sent : sent < MUCH;
}

static int narrow_stream(void) {
    int fd = stream();
    set(fd, SOL_SOCKET, SO_SNDBUF, 16384), set(fd, SOL_SOCKET, SO_RCVBUF, 65536);
    meet();
    return fd;
}

CASE(hand_back_under_a_writer, RETURNS) {
    int fd = narrow_stream();
    struct task task;
    SELF start(&task, (struct call){"write", write_much}, fd), hand_back(fd);
    PEER SHOW(get_pattern(fd, 0, MUCH));
    SELF finish(&task);
    prove(fd);
}

CASE(close_under_a_writer, STAYS) {
    int fd = narrow_stream();
    struct task task;
    SELF start(&task, (struct call){"write", write_much}, fd), close(fd);
    PEER SHOW(get_pattern(fd, 0, MUCH + 1));
    SELF finish(&task);
}

CASE(writer_is_cut_short, STAYS) {
    for (int by_peer = 0; by_peer < 2; by_peer++) {
        int fd = narrow_stream();
        struct task task;
        SELF start(&task, (struct call){"write is short", write_is_short}, fd);
        TURN (subject != by_peer) by_peer ? reset(fd) : (void)shutdown(fd, SHUT_WR);
        SELF finish(&task), SHOW(write(fd, "x", 1)), SHOW(write(fd, "x", 1));
    }
}

static long read_six(int fd) { return recv(fd, buffer, 6, MSG_WAITALL); }

CASE(hand_back_under_a_partial_read, RETURNS) {
    int fd = stream();
    struct task task;
    deliver(fd, "abc");
    SELF start(&task, (struct call){"recv", read_six}, fd), hand_back(fd);
    PEER put(fd, "def");
    SELF finish(&task), say("%.6s", buffer);
}

static long read_one(int fd) { return read(fd, &(char){0}, 1); }

CASE(every_reader_is_served, STAYS) {
    for (int udp = 0; udp < 2; udp++) {
        int fd = udp ? datagrams(family, true) : stream();
        struct task tasks[6];
        SELF
            for (int i = 0; i < COUNT(tasks); i++)
                start(&tasks[i], (struct call){"read", read_one}, fd);
        PEER
            for (int i = 0; i < COUNT(tasks); i++) put(fd, "x");
        SELF
            for (int i = 0; i < COUNT(tasks); i++) finish(&tasks[i]);
        prove(fd);
    }
}

static void *converse(void *fd) { return exchange(*(int *)fd, 100), NULL; }

CASE(a_thread_for_each_socket, STAYS | LATE) {
    int fds[6];
    pthread_t threads[COUNT(fds)];
    for (int i = 0; i < COUNT(fds); i++) fds[i] = i % 3 ? stream() : datagrams(family, true);
    for (int i = 0; i < COUNT(fds); i++)
        CHECK(!pthread_create(&threads[i], NULL, converse, &fds[i]));
    for (int i = 0; i < COUNT(fds); i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < COUNT(fds); i++) prove(fds[i]);
}

static void nothing(int number) {}

/* How Java closes a socket: dup2 of a dead one, then a signal for whoever is blocked. */
CASE(replaced_and_signalled, STAYS) {
    int dead[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, dead)), close(dead[1]);
    OK(sigaction(SIGRTMAX - 2, &(struct sigaction){.sa_handler = nothing}, NULL));
    for (int i = 0; i < READERS; i++) {
        int fd = stream();
        struct task task;
        SELF {
            start(&task, waits[i], fd);
            dup2(dead[0], fd), pthread_kill(task.thread, SIGRTMAX - 2), finish(&task);
            SHOW(read(fd, buffer, 1));
        }
        PEER SHOW(read(fd, buffer, 1));
    }
}

/* The wait ends when the socket stirs, and then finds the number closed. */
CASE(close_under_poll, STAYS) {
    int fd = stream();
    struct task task;
    SELF start(&task, waits[READERS], fd), close(fd);
    PEER put(fd, "x");
    SELF finish(&task);
}

static long wait_on_set(int set) { return harvest(set, -1); }

CASE(one_edge_wakes_one_thread, STAYS) {
    int fd = stream(), set = watch(fd, EPOLLIN | EPOLLET);
    struct task tasks[3];
    SELF
        for (int i = 0; i < COUNT(tasks); i++)
            start(&tasks[i], (struct call){"epoll_wait", wait_on_set}, set);
    for (int round = 1; round <= COUNT(tasks); round++) {
        PEER put(fd, "x");
        SELF {
            int woken = 0;
            while (woken < round) {
                usleep(2000), woken = 0;
                for (int i = 0; i < COUNT(tasks); i++)
                    woken += __atomic_load_n(&tasks[i].result, __ATOMIC_SEQ_CST) != 0;
            }
            SHOW(woken);
        }
    }
    SELF
        for (int i = 0; i < COUNT(tasks); i++) finish(&tasks[i]);
}
