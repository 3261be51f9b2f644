/* Half-close, close and reset. */
#include "case.h"

static void show_remains(int fd) {
    address a;
    SHOW(events(fd));
    SHOW(tcp_state(fd));
    SHOW(getpeername(fd, &a.any, &(socklen_t){sizeof a}));
    READ(recv(fd, buffer, 60, MSG_DONTWAIT));
    READ(recv(fd, buffer, 60, MSG_DONTWAIT));
    SHOW(write(fd, "x", 1));
    SHOW(get(fd, SOL_SOCKET, SO_ERROR));
    SHOW(events(fd));
    SHOW(shutdown(fd, SHUT_RDWR));
}

CASE(subject_shuts_first, STAYS) {
    int fd = stream();
    SELF put(fd, "bye"), SHOW(shutdown(fd, SHUT_WR)), SHOW(events(fd)), SHOW(write(fd, "x", 1));
    PEER READ(recv(fd, buffer, 9, MSG_WAITALL)), SHOW(events(fd));
    deliver(fd, "reply");
    PEER close(fd);
    SELF await(fd, POLLHUP), show_remains(fd);
}

CASE(peer_shuts_first, STAYS) {
    int fd = stream();
    PEER put(fd, "bye"), shutdown(fd, SHUT_WR);
    SELF
        await(fd, POLLRDHUP), SHOW(events(fd)), SHOW(tcp_state(fd)), put(fd, "reply"),
            SHOW(shutdown(fd, SHUT_WR));
    PEER READ(recv(fd, buffer, 9, MSG_WAITALL));
    SELF {
        UNTIL(tcp_state(fd) == TCP_CLOSE);
        show_remains(fd);
    }
}

CASE(shutdown_for_reading, STAYS) {
    int fd = stream();
    deliver(fd, "early");
    SELF
        SHOW(shutdown(fd, SHUT_RD)), SHOW(events(fd)), READ(read(fd, buffer, 9)),
            READ(read(fd, buffer, 9));
    deliver(fd, "late");
    SELF READ(read(fd, buffer, 9)), put(fd, "still");
    PEER READ(read(fd, buffer, 9));
}

CASE(shutdown_wakes_waiters, STAYS) {
    EACH_WAIT (wait) {
        int fd = stream();
        struct task task;
        SELF start(&task, *wait, fd), shutdown(fd, SHUT_RDWR), finish(&task);
    }
}

CASE(reset_by_peer, STAYS) {
    for (int unread = 0; unread < 2; unread++) {
        int fd = stream();
        if (unread) deliver(fd, "unread");
        PEER reset(fd);
        SELF await(fd, POLLHUP), show_remains(fd);
    }
}

CASE(reset_is_reported_once, STAYS) {
    int fd = stream();
    PEER reset(fd);
    SELF
        await(fd, POLLERR), SHOW(write(fd, "x", 1)), SHOW(write(fd, "x", 1)),
            SHOW(read(fd, buffer, 1));
    fd = stream();
    PEER reset(fd);
    SELF await(fd, POLLERR), SHOW(get(fd, SOL_SOCKET, SO_ERROR)), show_remains(fd);
}

CASE(reset_wakes_waiters, STAYS) {
    EACH_WAIT (wait) {
        int fd = stream();
        struct task task;
        SELF start(&task, *wait, fd);
        PEER reset(fd);
        SELF finish(&task);
    }
}

CASE(linger_zero_resets, STAYS) {
    int fd = stream();
    SELF reset(fd);
    PEER SHOW(read(fd, buffer, 1));
}

CASE(close_with_unread_data_resets, STAYS) {
    int fd = stream();
    deliver(fd, "unread");
    SELF close(fd);
    PEER SHOW(read(fd, buffer, 1));
}

CASE(write_to_closed_end, STAYS) {
    for (int closer = 0; closer < 2; closer++) {
        int fd = stream();
        TURN (subject == closer) close(fd);
        TURN (subject != closer)
            SHOW(read(fd, buffer, 1)), SHOW(write(fd, "x", 1)), await(fd, POLLHUP),
                show_remains(fd);
    }
}

CASE(close_delivers_the_queue, STAYS | LATE) {
    int fd = stream();
    long total = 0;
    prove(fd);
    SELF total = fill(fd), close(fd);
    total = swap(total);
    PEER SHOW(get_pattern(fd, 0, total + 1) == total);
}

CASE(linger_waits, RETURNS | LEAVES_LOCAL) {
    int fd = stream();
    if (subject) {
        OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 20}, sizeof(struct linger)));
        put_pattern(fd, 0, 500000);
        SHOW(close(fd));
    } else {
        SHOW(get_pattern(fd, 0, 500001));
    }
}

CASE(hand_back_while_closing, RETURNS) {
    for (int shut = 1; shut < 4; shut++) {
        int fd = stream();
        deliver(fd, "unread");
        SELF
            if (shut & 1) put(fd, "last"), shutdown(fd, SHUT_WR);
        PEER
            if (shut & 1) await(fd, POLLRDHUP);
        PEER
            if (shut & 2) shutdown(fd, SHUT_WR);
        SELF {
            if (shut & 2) await(fd, POLLRDHUP);
            hand_back(fd);
            SHOW(events(fd));
            READ(read(fd, buffer, 9));
            READ(recv(fd, buffer, 9, MSG_DONTWAIT));
            SHOW(write(fd, "x", 1));
            close(fd);
        }
        PEER READ(recv(fd, buffer, 9, MSG_WAITALL));
    }
}

CASE(hand_back_after_reset, RETURNS) {
    int fd = stream();
    PEER reset(fd);
    SELF
        await(fd, POLLHUP), hand_back(fd), SHOW(events(fd)), SHOW(read(fd, buffer, 1)),
            SHOW(write(fd, "x", 1));
}

CASE(disconnect, RETURNS) {
    int fd = stream();
    SELF
        SHOW(connect(fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr))),
            SHOW(tcp_state(fd));
    PEER SHOW(read(fd, buffer, 1));
}

CASE(same_ports_again, STAYS) {
    address server = of_side(true, family, fresh_port()),
            client = of_side(false, family, fresh_port());
    int listener = -1;
    SELF OK(listen(listener = bound(SOCK_STREAM, server), 1));
    for (int round = 0; round < 3; round++) {
        int fd = subject ? OK(accept(listener, NULL, NULL)) : bound(SOCK_STREAM, client);
        if (!subject) OK(connect(fd, NAME(server)));
        prove(fd);
        PEER reset(fd);
        SELF SHOW(read(fd, buffer, 1)), close(fd);
    }
}

CASE(listening_again_beside_a_connection, RETURNS) {
    address server = of_side(true, family, fresh_port());
    int fd = socket(family, SOCK_STREAM, 0), listener = -1;
    SELF
        set(fd, SOL_SOCKET, SO_REUSEADDR, 1), OK(bind(fd, NAME(server))),
            OK(listen(listener = fd, 1));
    PEER OK(connect(fd, NAME(server)));
    SELF fd = OK(accept(listener, NULL, NULL)), close(listener);
    for (int round = 0; round < 2; round++) {
        prove(fd);
        SELF {
            listener = socket(family, SOCK_STREAM, 0);
            SHOW(bind(listener, NAME(server)));
            set(listener, SOL_SOCKET, SO_REUSEADDR, 1);
            SHOW(bind(listener, NAME(server))), SHOW(listen(listener, 1));
            hand_back(fd), close(listener);
        }
    }
}

/* The state of the kernel's entry for a connection from this port, or 0 if it has none. */
static int listed_state(int port) {
    FILE *table = fopen(family == AF_INET ? "/proc/net/tcp" : "/proc/net/tcp6", "r");
    int found = 0;
    for (int local, state; fgets(buffer, 256, table);)
        if (sscanf(buffer, "%*d: %*[0-9A-F]:%x %*s %x", &local, &state) == 2 && local == port)
            found = state;
    fclose(table);
    return found;
}

CASE(first_to_close_waits_in_time_wait, STAYS | LEAVES_LOCAL) {
    for (int shuts_down = 0; shuts_down < 2; shuts_down++) {
        address server = of_side(false, family, fresh_port()), local;
        int fd = connection(server, server, !subject);
        prove(fd);
        OK(getsockname(fd, &local.any, &(socklen_t){sizeof local}));
        SELF shuts_down ? shutdown(fd, SHUT_WR) : close(fd);
        PEER SHOW(read(fd, buffer, 1)), close(fd);
        SELF {
            if (shuts_down) SHOW(read(fd, buffer, 1)), close(fd);
            UNTIL(listed_state(port_of(&local)) == TCP_TIME_WAIT);
            /* A second acknowledgment of the peer's FIN would draw a reset, which ends it. */
            usleep(20000), SHOW(listed_state(port_of(&local)));
        }
    }
}
