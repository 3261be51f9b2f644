/* Duplicating, numbering and closing descriptors, and the C library's other names for calls. */
#include "case.h"
#include <sys/prctl.h>
#include <sys/sendfile.h>

/* Where the library keeps its own descriptors. */
enum { PRIVATE_FIRST = 896, PRIVATE_END = 936 };

CASE(duplicates_stay_accelerated, STAYS | LATE) {
    int fd = stream();
    for (int way = 0; way < 6; way++) {
        int copy = way == 0   ? dup(fd)
                   : way == 1 ? dup2(fd, 40)
                   : way == 2 ? dup3(fd, 41, O_CLOEXEC)
                   : way == 3 ? fcntl(fd, F_DUPFD, 50)
                   : way == 4 ? fcntl(fd, F_DUPFD_CLOEXEC, 50)
                              : fcntl64(fd, F_DUPFD, 0);
        say("copy %d, flags %d", copy, fcntl(copy, F_GETFD));
        exchange(fd, 1);
        close(fd);
        SHOW(write(fd, "x", 1));
        prove(fd = copy);
    }
}

CASE(duplicates_share_flags, STAYS) {
    int fd = stream();
    SELF {
        int copy = dup(fd);
        fcntl(copy, F_SETFL, O_NONBLOCK);
        SHOW(read(fd, buffer, 1));
        fcntl(fd, F_SETFL, 0);
        SHOW(dup2(fd, fd));
        SHOW(dup3(fd, fd, 0));
        SHOW(dup2(99, fd));
        SHOW(dup2(copy, fd));
        close(copy);
    }
    prove(fd);
}

CASE(dup2_closes_its_target, STAYS) {
    int first = stream(), second = stream();
    SELF SHOW(dup2(second, first)), close(second);
    PEER SHOW(read(first, buffer, 1));
    prove(subject ? first : second);
    SELF SHOW(dup2(0, first)), SHOW(read(first, buffer, 1)), SHOW(send(first, "x", 1, 0));
    PEER SHOW(read(second, buffer, 1));
}

CASE(lowest_free_numbers, STAYS | ALONE) {
    int fd = stream();
    SHOW(fd);
    for (int i = 0; i < 3; i++)
        SHOW(open("/dev/null", O_RDONLY)), SHOW(datagrams(family, true)), SHOW(watch(fd, EPOLLIN));
    close(fd);
    SHOW(dup(0));
}

CASE(closefrom_spares_the_rest, STAYS) {
    int kept = stream();
    for (int way = 0; way < 3; way++) {
        int fd = stream();
        SELF {
            int high = dup2(fd, 60);
            close(fd);
            put(high, "last");
            if (way == 0) closefrom(50);
            if (way == 1) SHOW(close_range(50, ~0u, 0));
            if (way == 2)
                for (int i = 50; i < 1024; i++) close(i);
            SHOW(write(high, "x", 1));
        }
        PEER READ(recv(fd, buffer, 9, MSG_WAITALL));
        prove(kept);
    }
    SHOW(close_range(kept, ~0u, CLOSE_RANGE_CLOEXEC));
    prove(kept);
}

CASE(our_descriptors_look_closed, STAYS) {
    int fd = stream(), open_count = 0;
    for (int i = PRIVATE_FIRST; i < PRIVATE_END; i++)
        open_count += fcntl(i, F_GETFD) >= 0 || dup(i) >= 0 || close(i) == 0;
    SHOW(open_count);
    prove(fd);
}

CASE(dup2_onto_our_descriptors, STARTS | ALONE) {
    int fd = stream(), ends[2];
    struct task task;
    deliver(fd, "queued");
    OK(pipe(ends));
    SELF {
        READ(read(fd, buffer, 3));
        start(&task, waits[READERS], ends[0]);
        for (int i = PRIVATE_FIRST; i < PRIVATE_END; i++) CHECK(dup2(ends[1], i) == i);
        READ(read(fd, buffer, 9));
    }
    prove(fd);
    SELF {
        SHOW(queued(ends[0], FIONREAD));
        for (int i = PRIVATE_FIRST; i < PRIVATE_END; i++) put(i, "x");
        SHOW(queued(ends[0], FIONREAD));
        finish(&task);
    }
}

CASE(high_descriptor_and_limit, STAYS | ALONE) {
    struct rlimit limit;
    OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max;
    OK(setrlimit(RLIMIT_NOFILE, &limit));
    int fd = stream();
    long before = status_field("RssAnon:");
    int high = OK(dup2(fd, MIN(limit.rlim_max, 1 << 20) - 1));
    close(fd);
    prove(high);
    SHOW(status_field("RssAnon:") - before < 2048);
}

CASE(out_of_descriptors, STARTS | ALONE) {
    int fd = stream();
    SELF {
        OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, 32}));
        while (dup(0) >= 0) {}
        SHOW(dup(fd));
    }
    exchange(fd, 10);
    SELF put(fd, "last"), SHOW(close(fd));
    PEER READ(recv(fd, buffer, 9, MSG_WAITALL));
}

CASE(close_under_a_reader, STAYS) {
    for (int replace = 0; replace < 2; replace++) {
        int fd = stream(), ends[2];
        struct task task;
        SELF {
            OK(pipe(ends));
            put(ends[1], "from the pipe");
            start(&task, waits[0], fd);
            if (!replace) close(fd);
            CHECK(dup2(ends[0], fd) == fd);
        }
        PEER put(fd, "late");
        SELF finish(&task), READ(read(fd, buffer, 60));
        PEER SHOW(read(fd, buffer, 1));
    }
}

static void *one_exchange(void *fd) { return exchange(*(int *)fd, 2), NULL; }

CASE(moves_between_threads, STAYS | LATE) {
    int fd = stream();
    for (int i = 0; i < 20; i++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, one_exchange, &fd) == 0 &&
              pthread_join(thread, NULL) == 0);
    }
    prove(fd);
}

CASE(sendfile_stays_accelerated, STAYS | LATE) {
    enum { LEN = 300000 };
    int fd = stream();
    if (subject) {
        int file = memfd_create("file", 0);
        put_pattern(file, 0, LEN);
        off_t offset = 0;
        SHOW(sendfile(fd, file, &offset, 1000)), SHOW(offset), SHOW(lseek(file, 0, SEEK_CUR));
        lseek(file, 1000, SEEK_SET);
        SHOW(sendfile64(fd, file, NULL, 99000)), SHOW(lseek(file, 0, SEEK_CUR));
        set(fd, SOL_SOCKET, SO_SNDBUF, 16384);
        fcntl(fd, F_SETFL, O_NONBLOCK);
        for (offset = 100000; offset < LEN; await(fd, POLLOUT))
            CHECK(sendfile(fd, file, &offset, LEN) > 0 || errno == EAGAIN);
        fcntl(fd, F_SETFL, 0);
        SHOW(sendfile(fd, file, &offset, 1));
    } else {
        SHOW(get_pattern(fd, 0, LEN));
    }
    prove(fd);
}

ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __recv_chk(int, void *, size_t, size_t, int);
ssize_t __recvfrom_chk(int, void *, size_t, size_t, int, struct sockaddr *, socklen_t *);
int __poll_chk(struct pollfd *, nfds_t, int, size_t);
int __ppoll_chk(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *, size_t);

CASE(fortified_names, STAYS) {
    int fd = stream();
    deliver(fd, "abcdef");
    SELF {
        struct pollfd entry = {fd, POLLIN | POLLOUT};
        SHOW(__poll_chk(&entry, 1, -1, sizeof entry)), SHOW(entry.revents);
        SHOW(__ppoll_chk(&entry, 1, NULL, NULL, sizeof entry)), SHOW(entry.revents);
        READ(__read_chk(fd, buffer, 2, 2));
        READ(__recv_chk(fd, buffer, 2, 2, 0));
        READ(__recvfrom_chk(fd, buffer, 2, 2, 0, NULL, NULL));
    }
    prove(fd);
}

CASE(fortified_overflow_aborts, STAYS | ALONE) {
    int fd = stream();
    deliver(fd, "abcdef");
    part();
    if (subject) prctl(PR_SET_DUMPABLE, 0), SHOW(__read_chk(fd, buffer, 3, 2));
}

CASE(low_descriptor_limit, STAYS | ALONE) {
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}));
    SHOW(stream()), SHOW(datagrams(family, true)), SHOW(dup(0));
}
