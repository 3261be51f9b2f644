/* What gRPC, Erlang, HAProxy and receivers of market data ask of a socket. */
#include "case.h"
#include <linux/errqueue.h>
#include <linux/net_tstamp.h>

static void show_read_with_inq(int fd, size_t len, int flags, size_t control_room) {
    long control[8];
    struct msghdr message = {NULL, 0, &(struct iovec){buffer, len}, 1, control, control_room};
    if (READ(recvmsg(fd, &message, flags)) < 0) return;
    say("  control %zu, flags %#x", message.msg_controllen, message.msg_flags);
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_len == CMSG_LEN(sizeof(int)))
        say("  %d/%d: %d", header->cmsg_level, header->cmsg_type, *(int *)CMSG_DATA(header));
}

CASE(unread_bytes_in_each_read, STAYS | LATE) {
    int fd = stream();
    SELF set(fd, IPPROTO_TCP, TCP_INQ, 1);
    prove(fd);
    deliver(fd, "0123456789");
    SELF {
        show_read_with_inq(fd, 2, 0, 64), show_read_with_inq(fd, 2, MSG_PEEK, 64);
        show_read_with_inq(fd, 1, 0, 18), show_read_with_inq(fd, 1, 0, 0);
        READ(read(fd, buffer, 1)), show_read_with_inq(fd, 2, MSG_WAITALL, 64);
        set(fd, IPPROTO_TCP, TCP_INQ, 0), show_read_with_inq(fd, 1, 0, 64);
        set(fd, IPPROTO_TCP, TCP_INQ, 1), show_read_with_inq(fd, 60, 0, 64);
        show_read_with_inq(fd, 60, MSG_DONTWAIT, 64);
    }
    deliver(fd, "last");
    PEER shutdown(fd, SHUT_WR);
    SELF await(fd, POLLRDHUP), show_read_with_inq(fd, 60, 0, 64), show_read_with_inq(fd, 60, 0, 64);
}

/* A connection that the subject accepts from a listener with SO_ZEROCOPY. */
static int offered_zero_copy(void) {
    address listening = of_side(true, family, fresh_port());
    int fd = subject ? bound(SOCK_STREAM, listening) : OK(socket(family, SOCK_STREAM, 0));
    SELF set(fd, SOL_SOCKET, SO_ZEROCOPY, 1), OK(listen(fd, 1));
    if (subject) return OK(accept(fd, NULL, NULL));
    return OK(connect(fd, NAME(listening))), fd;
}

CASE(zero_copy_offered_by_a_listener, RETURNS | LATE) {
    for (int early = 0; early < 2; early++) {
        int fd = offered_zero_copy();
        if (!early) prove(fd);
        SELF SHOW(send(fd, "zero", 4, MSG_ZEROCOPY));
        PEER READ(recv(fd, buffer, 4, MSG_WAITALL));
        exchange(fd, 10);
        SELF {
            await(fd, POLLERR);
            SHOW(recvmsg(fd, &(struct msghdr){.msg_control = buffer, 99}, MSG_ERRQUEUE));
        }
    }
}

/* Linux turns stamping on for the whole host, a little after the first socket has asked. The socket
 * stays open to keep it on, and OPT_PKTINFO keeps the socket on the kernel. */
static void until_kernel_stamps(void) {
    address own = of_side(true, family, 0);
    int fd = OK(socket(family, SOCK_DGRAM, 0));
    set(fd, SOL_SOCKET, SO_TIMESTAMPING,
        SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_PKTINFO);
    OK(bind(fd, NAME(own))), OK(getsockname(fd, &own.any, &(socklen_t){sizeof own}));
    for (struct msghdr message = {0}; !message.msg_controllen; usleep(200)) {
        message = (struct msghdr){.msg_control = buffer, 99};
        OK(sendto(fd, "x", 1, 0, NAME(own))), OK(recvmsg(fd, &message, 0));
    }
}

CASE(receive_timestamps, STAYS | UDP | LATE) {
    const int software = SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;
    const int hardware = SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE;
    const int choices[] = {software, software | hardware, hardware, SOF_TIMESTAMPING_RX_SOFTWARE};
    SELF until_kernel_stamps();
    int fd = datagrams(family, false);
    for (int i = 0; i < 2 * COUNT(choices); i++) {
        SELF set(fd, SOL_SOCKET, SO_TIMESTAMPING, choices[i / 2]);
        SELF set(fd, SOL_SOCKET, SO_TIMESTAMPNS, i % 2);
        PEER send_to(fd, "whole", other), send_to(fd, "cut", other);
        SELF show_datagram(fd, 512), show_datagram(fd, 48);
    }
    prove(fd);
}

CASE(send_timestamps, RETURNS | UDP) {
    int fd = datagrams(family, true);
    SELF {
        set(fd, SOL_SOCKET, SO_TIMESTAMPING,
            SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_TSONLY);
        put(fd, "x"), await(fd, POLLERR);
        SHOW(recvmsg(fd, &(struct msghdr){.msg_control = buffer, 512}, MSG_ERRQUEUE));
    }
}

static _Atomic int woken;
static long count_wait(int set, int timeout) {
    long events = harvest(set, timeout);
    woken++;
    return events;
}
static long wait_on_set(int set) { return count_wait(set, -1); }
static long wait_for_an_hour(int set) { return count_wait(set, 3600 * 1000); }

/* The sleepers are woken so that the socket can move, which the program must not notice. */
CASE(threads_asleep_on_a_parked_entry, STARTS | LATE) {
    int fd = stream(), set = watch(fd, EPOLLONESHOT);
    struct task tasks[2];
    SELF {
        hand_back(fd);
        start(&tasks[0], (struct call){"epoll_wait", wait_on_set}, set);
        start(&tasks[1], (struct call){"epoll_wait with a limit", wait_for_an_hour}, set);
    }
    settle(fd);
    prove(fd);
    deliver(fd, "x");
    SELF {
        SHOW(woken);
        for (int i = 1; i <= 2; i++) {
            change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT);
            UNTIL(woken == i);
        }
        finish(&tasks[0]), finish(&tasks[1]), SHOW(harvest(set, 0));
    }
}

static void fire_and_move(int fd) {
    int set;
    SELF set = watch(fd, EPOLLIN | EPOLLONESHOT), hand_back(fd);
    deliver(fd, "x");
    SELF SHOW(harvest(set, -1)), READ(read(fd, buffer, 9));
    settle(fd), deliver(fd, "y");
    SELF {
        SHOW(harvest(set, 0));
        change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT);
        SHOW(harvest(set, 0)), SHOW(harvest(set, 0)), READ(read(fd, buffer, 9));
    }
    prove(fd);
}

CASE(connection_with_a_fired_entry, STARTS | LATE) { fire_and_move(stream()); }
CASE(datagrams_with_a_fired_entry, STARTS | UDP | LATE) { fire_and_move(datagrams(family, true)); }

CASE(one_shot_datagrams, STAYS | UDP | LATE) {
    int port = fresh_port(), peer_port = fresh_port(), near = OK(socket(AF_INET, SOCK_DGRAM, 0));
    int fd = bound(SOCK_DGRAM, wildcard(AF_INET, subject ? port : peer_port));
    int set = watch(fd, EPOLLONESHOT);
    other = of_side(!subject, AF_INET, subject ? peer_port : port);
    meet();
    for (int i = 0; i < 40; i++) exchange(fd, 1), change(set, EPOLL_CTL_MOD, fd, EPOLLONESHOT);
    /* One comes through the ring and one through the kernel, in both orders, and each fires alone. */
    for (int round = 0; round < 4; round++) {
        SELF change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT);
        for (int turn = 0; turn < 2; turn++) {
            TURN (subject == (turn == round % 2))
                send_to(subject ? near : fd, "x", subject ? parse("127.0.0.1", port) : other);
            SELF SHOW(harvest(set, turn ? 5 : -1)), SHOW(harvest(set, 0));
        }
        SELF {
            change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLOUT | EPOLLONESHOT);
            SHOW(harvest(set, 0)), SHOW(harvest(set, 0));
            READ(read(fd, buffer, 9)), READ(read(fd, buffer, 9));
            change(set, EPOLL_CTL_MOD, fd, EPOLLOUT | EPOLLONESHOT);
            SHOW(harvest(set, 0)), SHOW(harvest(set, 0));
        }
    }
    prove(fd);
}

static pthread_barrier_t all_started;

/* As in HAProxy, every thread does this. */
static void *forbid_threads(void *unused) {
    pthread_barrier_wait(&all_started);
    OK(setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0}));
    return NULL;
}

CASE(no_further_threads, STAYS | ALONE | SETUID | VETH) {
    /* A server has its listener by then. */
    OK(listen(bound(SOCK_STREAM, wildcard(family, fresh_port())), 1));
    SELF {
        pthread_t threads[4];
        OK(setuid(65534)), pthread_barrier_init(&all_started, NULL, COUNT(threads));
        for (int i = 0; i < COUNT(threads); i++)
            CHECK(pthread_create(&threads[i], NULL, forbid_threads, NULL) == 0);
        for (int i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
    }
    prove(stream());
}
