/* What the library costs when there is nothing to do. */
#include "case.h"

CASE(no_thread_without_an_accelerated_socket, UNTOUCHED | ALONE | VETH) {
    address local = parse("127.0.0.1", fresh_port());
    int listener = bound(SOCK_STREAM, local), client = socket(AF_INET, SOCK_STREAM, 0),
        udp = bound(SOCK_DGRAM, local);
    OK(listen(listener, 1)), OK(connect(client, NAME(local))), OK(connect(udp, NAME(local)));
    /* The library does not see this end, as if its program were not preloaded. */
    int server = OK(syscall(SYS_accept4, listener, NULL, NULL, 0)), set = watch(server, EPOLLIN);
    for (int i = 0; i < 40; i++) {
        put(client, "x"), put(udp, "y");
        CHECK(harvest(set, -1) == EPOLLIN && read(server, buffer, 1) == 1 &&
              read(udp, buffer, 1) == 1);
    }
    SHOW(status_field("Threads:"));
    SHOW(waitpid(-1, NULL, WNOHANG));
}

CASE(keeper_is_no_child, STAYS | ALONE) {
    stream();
    SHOW(waitpid(-1, NULL, WNOHANG));
}

CASE(memory_of_one_connection, STAYS | ALONE) {
    long before = status_field("VmRSS:");
    stream();
    SHOW(status_field("VmRSS:") - before < 32 << 10);
}

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Counts wake-ups, which do not depend on the machine's speed. Spinning has none, and shows as
 * time. */
CASE(idle_process_sleeps, STAYS | ALONE) {
    int tcp = stream(), udp = datagrams(family, true);
    static struct task tasks[2][COUNT(waits)];
    SELF {
        for (int i = 0; i < COUNT(waits); i++)
            start(&tasks[0][i], waits[i], tcp), start(&tasks[1][i], waits[i], udp);
        struct rusage before, after;
        double began = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_PROCESS_CPUTIME_ID);
        getrusage(RUSAGE_SELF, &before);
        usleep(700000);
        getrusage(RUSAGE_SELF, &after);
        double elapsed = seconds(CLOCK_MONOTONIC) - began;
        note("idle: %ld wake-ups in %.2f s", after.ru_nvcsw - before.ru_nvcsw, elapsed);
        SHOW(after.ru_nvcsw - before.ru_nvcsw < 60 * elapsed);
        SHOW(seconds(CLOCK_PROCESS_CPUTIME_ID) - used < elapsed / 5);
    }
    part();
    if (subject) exit(0);
}

CASE(progress_while_the_program_is_elsewhere, STAYS) {
    int fd = stream();
    PEER {
        put_pattern(fd, 0, 30000);
        UNTIL(queued(fd, SIOCOUTQ) == 0);
    }
    SELF SHOW(get_pattern(fd, 0, 30000));
    long total = swap(subject ? fill(fd) : 0);
    PEER SHOW(get_pattern(fd, 0, total) == total);
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 1100; fd++)
        sprintf(buffer, "/proc/self/fd/%d", fd), count += readlink(buffer, buffer + 64, 64) > 0;
    return count;
}

CASE(closed_connections_leave_nothing, STAYS | ALONE) {
    /* Each of up to three workers opens its ring. */
    stream(), stream(), stream();
    int before = open_descriptors();
    for (int i = 0; i < 20; i++) {
        int fd = stream();
        TURN (subject == i % 2) close(fd);
        TURN (subject != i % 2) CHECK(read(fd, buffer, 1) == 0), close(fd);
    }
    /* Each thread opens its alarm when it first sleeps. */
    UNTIL(open_descriptors() <= before + 2);
}
