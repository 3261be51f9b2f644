/* Data calls, flags and options on a TCP connection. */
#include "case.h"
#include <sys/stat.h>
#include <sys/uio.h>

CASE(both_families_and_roles, STAYS | LATE) {
    EACH_FAMILY (f)
        for (int accepts = 0; accepts < 2; accepts++) {
            family = f, subject_accepts = accepts;
            int fd = stream();
            address a;
            socklen_t len = sizeof a;
            OK(getsockname(fd, &a.any, &len));
            say("local %s, %d bytes", ip_of(&a), len);
            OK(getpeername(fd, &a.any, &len));
            say("remote %s, %d bytes", ip_of(&a), len);
            prove(fd);
        }
}

CASE(mapped_addresses, STAYS | LATE) {
    for (int accepts = 0; accepts < 2; accepts++) {
        char ip[64];
        address server = of_side(accepts, AF_INET, fresh_port());
        sprintf(ip, "::ffff:%s", ip_of(&server));
        int fd = connection(wildcard(AF_INET6, port_of(&server)), parse(ip, port_of(&server)),
                            subject == accepts);
        prove(fd);
        OK(getpeername(fd, &server.any, &(socklen_t){sizeof server}));
        say("remote %s", ip_of(&server));
    }
}

CASE(nonblocking_connect, STAYS | LATE) {
    address server = of_side(false, family, fresh_port());
    int fd = -1;
    PEER OK(listen(fd = bound(SOCK_STREAM, server), 1));
    SELF {
        fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
        SHOW(connect(fd, NAME(server)));
        await(fd, POLLOUT);
        SHOW(get(fd, SOL_SOCKET, SO_ERROR));
        SHOW(connect(fd, NAME(server)));
        SHOW(connect(fd, NAME(server)));
        SHOW(read(fd, buffer, 1));
        SHOW(ioctl(fd, FIONBIO, &(int){0}));
    }
    PEER fd = OK(accept(fd, NULL, NULL));
    prove(fd);
}

CASE(unconnected_errors, UNTOUCHED) {
    address closed = of_side(false, family, fresh_port());
    SELF {
        int fd = socket(family, SOCK_STREAM, 0);
        SHOW(read(fd, buffer, 1));
        SHOW(write(fd, "x", 1));
        SHOW(shutdown(fd, SHUT_WR));
        SHOW(events(fd));
        SHOW(connect(socket(family, SOCK_STREAM, 0), NAME(closed)));
    }
}

CASE(connected_errors, STAYS) {
    int fd = stream();
    address a = of_side(subject, family, fresh_port());
    SELF {
        static struct iovec many[1025];
        SHOW(connect(fd, NAME(a)));
        SHOW(bind(fd, NAME(a)));
        SHOW(listen(fd, 1));
        SHOW(accept(fd, NULL, NULL));
        SHOW(shutdown(fd, 7));
        SHOW(lseek(fd, 0, SEEK_SET));
        SHOW(pread(fd, buffer, 1, 0));
        SHOW(isatty(fd));
        SHOW(readv(fd, many, 1025));
        SHOW(writev(fd, many, 1025));
        SHOW(recvmsg(fd, &(struct msghdr){.msg_iov = many, .msg_iovlen = 1025}, 0));
        SHOW(recv(fd, buffer, 1, MSG_DONTWAIT));
        SHOW(recv(fd, buffer, 1, MSG_ERRQUEUE));
        SHOW(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, "", 1));
        SHOW(setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){0}, sizeof(int)));
        struct stat status;
        SHOW(fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode));
    }
    prove(fd);
}

CASE(success_keeps_errno, STAYS) {
    int fd = stream();
    deliver(fd, "x");
    SELF {
        errno = EDOM;
        CHECK(events(fd) && read(fd, buffer, 1) == 1 && write(fd, "y", 1) == 1 && close(fd) == 0);
        SHOW(errno);
    }
}

CASE(empty_transfers, STAYS | LATE) {
    int fd = stream();
    SELF {
        SHOW(read(fd, buffer, 0));
        SHOW(recv(fd, buffer, 0, MSG_DONTWAIT));
        SHOW(write(fd, "", 0));
        SHOW(send(fd, "", 0, 0));
        SHOW(writev(fd, NULL, 0));
        SHOW(sendmsg(fd, &(struct msghdr){0}, 0));
    }
    deliver(fd, "x");
    SELF {
        SHOW(recv(fd, buffer, 0, 0));
        READ(recv(fd, buffer, 9, 0));
    }
    prove(fd);
}

CASE(peek_and_truncate, STAYS | LATE) {
    int fd = stream();
    deliver(fd, "abcde");
    deliver(fd, "fghij");
    SELF {
        READ(recv(fd, buffer, 3, MSG_PEEK));
        READ(recv(fd, buffer, 60, MSG_PEEK));
        READ(recv(fd, buffer, 2, 0));
        READ(recv(fd, buffer, 4, MSG_TRUNC));
        SHOW(queued(fd, FIONREAD));
        READ(recv(fd, buffer, 4, MSG_PEEK | MSG_WAITALL));
        READ(recv(fd, buffer, 60, MSG_WAITALL | MSG_DONTWAIT));
        READ(recv(fd, buffer, 60, MSG_PEEK | MSG_DONTWAIT));
    }
    prove(fd);
}

static long read_six(int fd) { return recv(fd, buffer, 6, MSG_WAITALL); }
static long peek_six(int fd) { return recv(fd, buffer, 6, MSG_WAITALL | MSG_PEEK); }

CASE(wait_for_all, STAYS) {
    int fd = stream();
    struct task task;
    deliver(fd, "ab");
    SELF start(&task, (struct call){"peek", peek_six}, fd);
    PEER put(fd, "cdefgh");
    SELF {
        finish(&task);
        READ(read_six(fd));
        start(&task, (struct call){"recv", read_six}, fd);
    }
    PEER put(fd, "i"), shutdown(fd, SHUT_WR);
    SELF finish(&task), say("%.3s", buffer);
}

CASE(vectors_and_names, STAYS | LATE) {
    int fd = stream();
    struct iovec out[] = {{"ab", 2}, {NULL, 0}, {"cde", 3}},
                 in[] = {{buffer, 1}, {NULL, 0}, {buffer + 1, 4}};
    address a = of_side(subject, family, 9);
    set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    SHOW(writev(fd, out, 3));
    SHOW(sendmsg(fd, &(struct msghdr){.msg_iov = out, .msg_iovlen = 3}, MSG_EOR));
    SHOW(pwritev2(fd, out, 3, -1, 0));
    SHOW(sendto(fd, "named", 5, 0, NAME(a)));
    struct mmsghdr two[] = {{{.msg_iov = out, .msg_iovlen = 1}},
                            {{.msg_iov = out + 2, .msg_iovlen = 1}}};
    SHOW(sendmmsg(fd, two, 2, 0));
    UNTIL(queued(fd, FIONREAD) == 25);
    meet();
    READ(readv(fd, in, 3));
    struct msghdr message = {&a, sizeof a, in, 3, buffer + 64, 64, -1};
    READ(recvmsg(fd, &message, 0));
    say("name %d, control %zu, flags %d", message.msg_namelen, message.msg_controllen,
        message.msg_flags);
    READ(preadv2(fd, in, 3, -1, 0));
    socklen_t len = sizeof a;
    READ(recvfrom(fd, buffer, 60, 0, &a.any, &len));
    SHOW(len);
    meet();
    prove(fd);
}

CASE(more_and_cork, STAYS | LATE) {
    int fd = stream();
    SELF SHOW(send(fd, "a", 1, MSG_MORE)), SHOW(send(fd, "b", 1, 0));
    PEER READ(recv(fd, buffer, 2, MSG_WAITALL));
    SELF
        set(fd, IPPROTO_TCP, TCP_CORK, 1), put(fd, "c"), put(fd, "d"),
            set(fd, IPPROTO_TCP, TCP_CORK, 0);
    PEER READ(recv(fd, buffer, 2, MSG_WAITALL));
    prove(fd);
    /* tcp(7): held data leaves by itself after 200 ms. */
    SELF
        set(fd, IPPROTO_TCP, TCP_CORK, 1), put(fd, "e");
    PEER READ(read(fd, buffer, 9));
    SELF put(fd, "f"), close(fd);
    PEER READ(recv(fd, buffer, 9, MSG_WAITALL));
}

CASE(low_water_mark, STAYS | LATE | LEAVES_LOCAL) {
    int fd = stream();
    struct task task;
    SELF set(fd, SOL_SOCKET, SO_RCVLOWAT, 4);
    deliver(fd, "abc");
    SELF {
        SHOW(events(fd));
        READ(recv(fd, buffer, 1, MSG_DONTWAIT));
        start(&task, waits[READERS], fd);
    }
    PEER put(fd, "de");
    SELF finish(&task), READ(read(fd, buffer, 60));
    deliver(fd, "f");
    SELF {
        int set_fd = watch(fd, EPOLLIN);
        SHOW(harvest(set_fd, 0));
        set(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
        SHOW(harvest(set_fd, -1));
        READ(read(fd, buffer, 60));
    }
    prove(fd);
}

CASE(timeouts, STAYS | LATE) {
    int fd = stream();
    SELF set_timeout(fd, SO_RCVTIMEO, 10), SHOW(read(fd, buffer, 1));
    deliver(fd, "ab");
    long total = 0;
    SELF {
        READ(recv(fd, buffer, 9, MSG_WAITALL));
        set_timeout(fd, SO_RCVTIMEO, 0);
        set_timeout(fd, SO_SNDTIMEO, 10);
        set(fd, SOL_SOCKET, SO_SNDBUF, 32768);
        for (long sent = 0; sent >= 0; sent = write(fd, buffer, 32768))
            pattern(buffer, total += sent, 32768);
        say("%s", strerrorname_np(errno));
        set_timeout(fd, SO_SNDTIMEO, 0);
    }
    total = swap(total);
    PEER CHECK(get_pattern(fd, 0, total) == total);
    prove(fd);
}

CASE(nonblocking_flag, STAYS | LATE) {
    int fd = stream();
    struct task task;
    SELF {
        SHOW(fcntl(fd, F_SETFL, O_NONBLOCK));
        SHOW(read(fd, buffer, 1));
        SHOW(ioctl(fd, FIONBIO, &(int){0}));
        SHOW(fcntl(fd, F_GETFL));
        SHOW(preadv2(fd, &(struct iovec){buffer, 1}, 1, -1, RWF_NOWAIT));
        start(&task, waits[0], fd);
    }
    PEER put(fd, "x");
    SELF finish(&task);
    prove(fd);
}

CASE(large_blocking_transfers, STAYS | LATE) {
    enum { LEN = 3 << 20 };
    int fd = stream();
    for (int turn = 0; turn < 2; turn++) {
        if (subject == turn)
            put_pattern(fd, 0, LEN);
        else
            SHOW(get_pattern(fd, 0, LEN));
    }
    prove(fd);
}

CASE(queue_lengths, STAYS) {
    int fd = stream();
    long total = 0;
    SELF {
        set(fd, SOL_SOCKET, SO_SNDBUF, 65536);
        total = fill(fd);
        SHOW(queued(fd, SIOCOUTQ) <= total);
    }
    total = swap(total);
    PEER CHECK(get_pattern(fd, 0, total) == total);
    SELF {
        UNTIL(queued(fd, SIOCOUTQ) == 0);
        SHOW(queued(fd, SIOCOUTQNSD));
        SHOW(events(fd));
    }
}

#define OPTION(level, name, value) {#name, level, name, value}

CASE(options_read_back, RETURNS | LATE) {
    const struct {
        const char *text;
        int level, name, value;
    } options[] = {
        OPTION(SOL_SOCKET, SO_KEEPALIVE, 1),          OPTION(SOL_SOCKET, SO_REUSEADDR, 1),
        OPTION(SOL_SOCKET, SO_SNDBUF, 50000),         OPTION(SOL_SOCKET, SO_RCVBUF, 60000),
        OPTION(SOL_SOCKET, SO_PRIORITY, 3),           OPTION(IPPROTO_TCP, TCP_NODELAY, 1),
        OPTION(IPPROTO_TCP, TCP_KEEPIDLE, 70),        OPTION(IPPROTO_TCP, TCP_KEEPINTVL, 7),
        OPTION(IPPROTO_TCP, TCP_KEEPCNT, 4),          OPTION(IPPROTO_TCP, TCP_USER_TIMEOUT, 90000),
        OPTION(IPPROTO_TCP, TCP_NOTSENT_LOWAT, 9999), OPTION(IPPROTO_IP, IP_TTL, 9),
    };
    int fd = stream();
    for (int i = 0; i < COUNT(options); i++)
        set(fd, options[i].level, options[i].name, options[i].value);
    for (int round = 0; round < 2; round++) {
        prove(fd);
        SELF {
            if (round) hand_back(fd);
            for (int i = 0; i < COUNT(options); i++)
                show(options[i].text, get(fd, options[i].level, options[i].name));
            SHOW(get(fd, SOL_SOCKET, SO_ERROR));
            SHOW(get(fd, SOL_SOCKET, SO_PROTOCOL));
            SHOW(get(fd, SOL_SOCKET, SO_ACCEPTCONN));
            SHOW(get(fd, IPPROTO_TCP, TCP_REPAIR));
        }
    }
}

/* The C library's struct ends before the counters. */
struct full_info {
    struct tcp_info head;
    uint64_t pacing_rate, max_pacing_rate, bytes_acked, bytes_received;
    uint32_t segs_out, segs_in;
};

static struct full_info settled_info(int fd) {
    struct full_info info;
    UNTIL(queued(fd, SIOCOUTQ) == 0);
    OK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    return info;
}

CASE(tcp_info_is_truthful, STAYS | LATE) {
    rounds_exchanged = 0;
    int fd = stream();
    for (int turn = 0; turn < 2; turn++) {
        if (subject == turn)
            put_pattern(fd, 0, 50000);
        else
            get_pattern(fd, 0, 50000);
    }
    prove(fd);
    struct full_info info = settled_info(fd);
    SHOW(info.head.tcpi_state);
    SHOW(info.head.tcpi_unacked);
    SHOW(info.head.tcpi_options);
    SHOW(info.bytes_acked - rounds_exchanged);
    SHOW(info.bytes_received - rounds_exchanged);
    SHOW(info.head.tcpi_rtt > 0 && info.head.tcpi_snd_cwnd > 0);
    /* Shared memory has no segments. */
    SHOW(same_host || (info.segs_in >= 30 && info.segs_out >= 30));
    if (!loopback) SHOW(info.head.tcpi_snd_mss), SHOW(info.head.tcpi_pmtu);
}

CASE(options_come_from_the_listener, STAYS | LATE) {
    address server = of_side(true, family, fresh_port());
    int fd = subject ? bound(SOCK_STREAM, server) : socket(family, SOCK_STREAM, 0);
    SELF {
        set(fd, SOL_SOCKET, SO_KEEPALIVE, 1), set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        set_timeout(fd, SO_RCVTIMEO, 5), OK(listen(fd, 1));
    }
    PEER OK(connect(fd, NAME(server)));
    SELF {
        await(fd, POLLIN), fd = OK(accept4(fd, NULL, NULL, SOCK_NONBLOCK));
        for (int i = 0; i < 4; i++) SHOW(read(fd, buffer, 1));
        fcntl(fd, F_SETFL, 0), SHOW(read(fd, buffer, 1)), set_timeout(fd, SO_RCVTIMEO, 0);
        SHOW(get(fd, SOL_SOCKET, SO_KEEPALIVE)), SHOW(get(fd, IPPROTO_TCP, TCP_NODELAY));
    }
    prove(fd);
}

CASE(many_connections, STAYS | ALONE) {
    int fds[200];
    for (int i = 0; i < COUNT(fds); i++) {
        address server = of_side(true, family, fresh_port());
        fds[i] = connection(server, server, subject);
        renew_timeout();
    }
    for (int i = 0; i < COUNT(fds); i++) i % 50 == 49 ? prove(fds[i]) : exchange(fds[i], 1);
}
