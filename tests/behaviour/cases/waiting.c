/* poll, select and epoll. */
#include "case.h"
#include <sys/eventfd.h>

static void drain(int fd) {
    while (recv(fd, buffer, sizeof buffer, MSG_DONTWAIT) > 0) {}
}

CASE(data_wakes_waiters, STAYS) {
    for (int udp = 0; udp < 2; udp++) {
        int fd = udp ? datagrams(family, true) : stream();
        struct task task;
        EACH_WAIT (wait) {
            SELF start(&task, *wait, fd);
            PEER put(fd, "data");
            SELF finish(&task), READ(recv(fd, buffer, 9, MSG_DONTWAIT));
        }
        prove(fd);
    }
}

CASE(hand_back_under_waiters, RETURNS) {
    for (int udp = 0; udp < 2; udp++)
        EACH_WAIT (wait) {
            int fd = udp ? datagrams(family, true) : stream();
            struct task task;
            SELF start(&task, *wait, fd), hand_back(fd);
            PEER put(fd, "data");
            SELF finish(&task), READ(recv(fd, buffer, 9, MSG_DONTWAIT));
        }
}

CASE(adoption_under_waiters, STARTS | LATE) {
    EACH_WAIT (wait) {
        int fd = stream();
        struct task task;
        SELF {
            set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
            start(&task, *wait, fd);
            for (int i = 0; i < 8; i++) put(fd, "x");
        }
        PEER READ(recv(fd, buffer, 8, MSG_WAITALL)), put(fd, "data");
        SELF finish(&task), drain(fd);
        prove(fd);
    }
}

CASE(poll_mixed_descriptors, STAYS | LATE) {
    int fd = stream(), ends[2];
    OK(pipe(ends));
    struct pollfd set[] = {{fd, POLLIN},     {ends[0], POLLIN}, {-1, POLLIN, 7},
                           {fd, POLLRDNORM}, {fd, 0},           {99, POLLIN}};
    for (int round = 0; round < 4; round++) {
        if (round == 1) put(ends[1], "x");
        if (round == 2) deliver(fd, "y");
        SELF {
            SHOW(poll(set, round == 3 ? 6 : 5, 5));
            for (int i = 0; i < COUNT(set); i++) SHOW(set[i].revents);
        }
    }
    SELF drain(fd), SHOW(ppoll(set, 1, &(struct timespec){0, -1}, NULL));
    prove(fd);
}

CASE(select_sets_and_time, STAYS | LATE) {
    int fd = stream();
    for (int round = 0; round < 2; round++) {
        if (round) deliver(fd, "x");
        SELF {
            fd_set in = {0}, out = {0}, urgent = {0};
            struct timeval time = {0, 5000};
            FD_SET(fd, &in), FD_SET(fd, &urgent);
            if (round) FD_SET(fd, &out), time.tv_sec = 1000;
            SHOW(select(FD_SETSIZE, &in, &out, &urgent, &time));
            say("%d %d %d, time left %d", FD_ISSET(fd, &in), FD_ISSET(fd, &out),
                FD_ISSET(fd, &urgent), time.tv_sec || time.tv_usec);
            FD_SET(fd, &in), FD_SET(20, &in);
            SHOW(select(21, &in, NULL, NULL, &time));
            drain(fd);
        }
    }
    prove(fd);
}

CASE(level_triggered, STAYS | LATE) {
    int fd = stream(), set = watch(fd, EPOLLIN | EPOLLRDHUP);
    for (int round = 0; round < 4; round++) {
        SELF SHOW(harvest(set, 2));
        PEER put(fd, "ab");
        SELF
            for (int i = 0; i < 2; i++)
                SHOW(harvest(set, -1)), SHOW(harvest(set, 0)), READ(read(fd, buffer, 1));
    }
    PEER shutdown(fd, SHUT_WR);
    SELF SHOW(harvest(set, -1)), shutdown(fd, SHUT_WR), SHOW(harvest(set, 0));
}

CASE(edge_triggered, STAYS) {
    int fd = stream(), set = watch(fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
    SELF SHOW(harvest(set, 0)), SHOW(harvest(set, 0));
    for (int round = 0; round < 3; round++) {
        PEER put(fd, "ab");
        SELF
            SHOW(harvest(set, -1)), SHOW(harvest(set, 0)), READ(read(fd, buffer, 1)),
                SHOW(harvest(set, 0));
    }
    SELF
        change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLRDHUP | EPOLLET), SHOW(harvest(set, 0)),
            SHOW(harvest(set, 0));
    PEER shutdown(fd, SHUT_WR);
    SELF SHOW(harvest(set, -1)), SHOW(harvest(set, 0));
}

CASE(edge_for_room_to_write, STAYS | LATE) {
    enum { LEN = 2 << 20 };
    int fd = stream();
    if (subject) {
        int set_fd = watch(fd, EPOLLOUT | EPOLLET);
        set(fd, SOL_SOCKET, SO_SNDBUF, 65536);
        for (long done = 0, sent; done < LEN;) {
            pattern(buffer, done, 20000);
            if ((sent = send(fd, buffer, MIN(20000, LEN - done), MSG_DONTWAIT)) > 0)
                done += sent;
            else
                CHECK(errno == EAGAIN && harvest(set_fd, -1) == EPOLLOUT);
        }
    } else {
        SHOW(get_pattern(fd, 0, LEN));
    }
    prove(fd);
}

CASE(no_edge_is_lost_in_a_move, RETURNS | LATE) {
    int fd = stream(), set = watch(fd, EPOLLIN | EPOLLET);
    for (int round = 0; round < 12; round++) {
        SELF
            if (round % 4 == 1) hand_back(fd);
        deliver(fd, "x");
        SELF {
            if (round % 4 == 3) hand_back(fd);
            SHOW(harvest(set, -1));
            drain(fd);
            SHOW(harvest(set, 0));
        }
    }
}

CASE(no_event_is_invented_in_a_move, RETURNS) {
    int fd = stream();
    struct task task;
    SELF {
        start(&task, waits[8], fd);
        for (int i = 0; i < 20; i++) hand_back(fd), CHECK(events(fd) == POLLOUT);
        SHOW(pthread_tryjoin_np(task.thread, NULL));
    }
    PEER put(fd, "x");
    SELF finish(&task);
}

CASE(one_shot, RETURNS | LATE) {
    for (int udp = 0; udp < 2; udp++) {
        int fd = udp ? datagrams(family, true) : stream(), set = watch(fd, EPOLLIN | EPOLLONESHOT);
        for (int round = 0; round < 8; round++) {
            PEER put(fd, "x");
            SELF {
                SHOW(harvest(set, -1)), SHOW(harvest(set, 0));
                if (round == 6) hand_back(fd);
                SHOW(harvest(set, 0));
                change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT);
                SHOW(harvest(set, 0)), READ(read(fd, buffer, 9));
                change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT);
            }
        }
    }
}

static long wait_on_set(int set) { return harvest(set, -1); }
static const struct call on_set = {"epoll_wait", wait_on_set};

CASE(exclusive, STAYS) {
    int fd = stream(), set = watch(fd, EPOLLIN | EPOLLEXCLUSIVE);
    struct task task;
    SELF {
        SHOW(epoll_ctl(set, EPOLL_CTL_MOD, fd, &(struct epoll_event){EPOLLIN}));
        SHOW(epoll_ctl(epoll_create(1), EPOLL_CTL_ADD, fd,
                       &(struct epoll_event){EPOLLEXCLUSIVE | EPOLLONESHOT}));
        watch(fd, EPOLLIN | EPOLLEXCLUSIVE);
        start(&task, on_set, set);
    }
    PEER put(fd, "x");
    SELF finish(&task), drain(fd);
    prove(fd);
}

CASE(epoll_errors, STAYS) {
    int fd = stream(), set = watch(fd, EPOLLIN);
    struct epoll_event event = {EPOLLIN};
    SHOW(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    SHOW(epoll_ctl(set, 77, fd, &event));
    SHOW(epoll_wait(set, &event, 0, 0));
    SHOW(epoll_wait(fd, &event, 1, 0));
    SHOW(epoll_pwait2(set, &event, 1, &(struct timespec){0, 1000}, NULL));
    SHOW(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
    SHOW(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
    SHOW(epoll_ctl(set, EPOLL_CTL_MOD, fd, &event));
    meet();
    prove(fd);
}

CASE(changes_from_another_thread, STARTS) {
    for (int empty = 0; empty < 2; empty++) {
        int fd = stream();
        struct task task;
        SELF {
            int set = empty ? epoll_create1(0) : watch(fd, EPOLLIN);
            start(&task, on_set, set);
            change(set, empty ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, EPOLLOUT);
            finish(&task);
            change(set, EPOLL_CTL_DEL, fd, 0);
            int wake = eventfd(0, 0);
            change(set, EPOLL_CTL_ADD, fd, EPOLLIN), change(set, EPOLL_CTL_ADD, wake, EPOLLIN);
            start(&task, on_set, set);
            eventfd_write(wake, 1);
            finish(&task);
        }
        prove(fd);
    }
}

CASE(last_close_removes_the_entry, RETURNS) {
    int fd = stream(), set = watch(fd, EPOLLOUT);
    SELF close(fd), SHOW(harvest(set, 0));
    fd = stream();
    SELF {
        change(set, EPOLL_CTL_ADD, fd, EPOLLOUT);
        int copy = dup(fd);
        close(fd), SHOW(harvest(set, 0));
        close(copy), SHOW(harvest(set, 0));
    }
}

CASE(short_array_starves_nobody, STAYS) {
    int fds[] = {stream(), stream(), datagrams(family, true), eventfd(0, 0)},
        set = epoll_create1(0);
    unsigned long seen = 0;
    for (int i = 0; i < COUNT(fds); i++) change(set, EPOLL_CTL_ADD, fds[i], EPOLLOUT);
    for (int i = 0; i < 16; i++) {
        struct epoll_event event;
        CHECK(epoll_wait(set, &event, 1, -1) == 1);
        seen |= 1ul << event.data.fd;
    }
    SHOW(__builtin_popcountl(seen));
}

CASE(nested_sets, RETURNS) {
    for (int way = 0; way < 2; way++) {
        int fd = stream(), inner = -1;
        struct task task;
        SELF inner = watch(fd, EPOLLIN), start(&task, waits[way ? 8 : READERS], inner);
        PEER put(fd, "x");
        SELF finish(&task), SHOW(harvest(inner, 0));
    }
}

CASE(several_entries_for_one_socket, RETURNS | LATE) {
    int fd = stream(), copy = dup(fd), sets[] = {watch(fd, EPOLLIN), watch(fd, EPOLLIN)};
    struct epoll_event ready[4];
    change(sets[0], EPOLL_CTL_ADD, copy, EPOLLIN);
    sets[1] = dup(sets[1]);
    for (int round = 0; round < 6; round++) {
        deliver(fd, "x");
        SELF {
            if (round == 4) hand_back(fd);
            for (int i = 0; i < 2; i++) SHOW(epoll_wait(sets[i], ready, 4, 0));
            drain(copy);
            for (int i = 0; i < 2; i++) SHOW(epoll_wait(sets[i], ready, 4, 0));
        }
    }
}

CASE(datagram_edges, STAYS | UDP) {
    int fd = datagrams(family, true), set = watch(fd, EPOLLIN | EPOLLOUT | EPOLLET);
    SELF SHOW(harvest(set, 0)), SHOW(harvest(set, 0));
    for (int round = 0; round < 3; round++) {
        PEER put(fd, "x");
        SELF SHOW(harvest(set, -1)), SHOW(harvest(set, 0));
    }
    SELF
        change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLOUT), SHOW(harvest(set, 0)), drain(fd),
            SHOW(harvest(set, 0));
}

/* A set whose socket is always ready, and whose kernel descriptors have long been idle. */
static int busy_set(int fd, int idle) {
    int set = watch(fd, EPOLLOUT);
    struct epoll_event event = {EPOLLIN, {.fd = idle}};
    OK(epoll_ctl(set, EPOLL_CTL_ADD, idle, &event));
    for (int i = 0; i < 300; i++) CHECK(epoll_wait(set, (struct epoll_event[2]){0}, 2, 0) == 1);
    return set;
}

CASE(busy_set_still_hears_the_kernel, STAYS) {
    int fd = stream(), ends[2];
    struct epoll_event found[3];
    SELF {
        OK(pipe(ends));
        int set = busy_set(fd, ends[0]), calls = 0;
        struct epoll_event event = {EPOLLOUT, {.fd = ends[1]}};
        OK(epoll_ctl(set, EPOLL_CTL_ADD, ends[1], &event));
        SHOW(epoll_wait(set, found, 3, 0));

        set = busy_set(fd, ends[0]);
        put(ends[1], "x");
        do usleep(100), calls++, CHECK(epoll_wait(set, found, 1, 0) == 1);
        while (found[0].data.fd != ends[0] && calls < 100);
        SHOW(calls <= 3), OK(read(ends[0], buffer, 1));

        set = busy_set(fd, ends[0]);
        change(set, EPOLL_CTL_MOD, fd, EPOLLIN), put(ends[1], "x");
        SHOW(epoll_pwait2(set, found, 3, &(struct timespec){0, 1000}, NULL));
    }
    prove(fd);
}

CASE(negative_time_limits, STAYS | LATE) {
    int fd = stream();
    struct timeval past = {-1, 999000};
    SELF {
        SHOW(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &past, sizeof past));
        SHOW(read(fd, buffer, 1));
        set_timeout(fd, SO_RCVTIMEO, 0);
    }
    prove(fd);
    SELF {
        SHOW(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &past, sizeof past));
        while (write(fd, buffer, sizeof buffer) > 0) {}
        SHOW(errno);
    }
}
