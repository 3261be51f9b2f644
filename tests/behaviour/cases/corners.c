/* Places where the library's own descriptors, processes and locks could show through. */
#include "case.h"
#include <sched.h>
#include <sys/prctl.h>

CASE(child_keeps_it_as_standard_output, RETURNS) {
    int fd = stream(), go[2], ready[2];
    OK(pipe(go)), OK(pipe(ready));
    pid_t child = subject ? fork() : 1;
    if (child == 0) {
        dup2(go[0], 0), dup2(fd, 1), close(fd), put(ready[1], "x");
        execle("/bin/sh", "sh", "-c", "read line; echo child", NULL, (char *[]){NULL});
    }
    SELF CHECK(read(ready[0], buffer, 1) == 1);
    exchange(fd, 40);
    SELF put(fd, "parent "), put(go[1], "\n"), SHOW(reap(child));
    PEER READ(recv(fd, buffer, 13, MSG_WAITALL));
}

CASE(child_still_holds_it_after_a_failed_exec, RETURNS) {
    int fd = stream(), go[2], ready[2];
    OK(pipe(go)), OK(pipe(ready)), OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
    pid_t child = subject ? fork() : 1;
    if (child == 0) {
        execl("/nonexistent", "x", NULL), put(ready[1], "x");
        CHECK(read(go[0], buffer, 1) == 1);
        put(fd, "child"), _exit(0);
    }
    SELF CHECK(read(ready[0], buffer, 1) == 1), close(fd), put(go[1], "x"), SHOW(reap(child));
    PEER READ(recv(fd, buffer, 60, MSG_WAITALL));
}

CASE(fired_one_shot_stays_silent_on_the_kernel, RETURNS) {
    int fd = stream(), set = watch(fd, EPOLLIN | EPOLLONESHOT);
    deliver(fd, "x");
    SELF SHOW(harvest(set, -1)), READ(read(fd, buffer, 1)), OK(shutdown(fd, SHUT_WR));
    SELF OK(setsockopt(fd, SOL_SOCKET, SO_OOBINLINE, &(int){1}, sizeof(int)));
    PEER reset(fd);
    SELF {
        await(fd, POLLHUP);
        SHOW(harvest(set, 0));
        SHOW(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
        change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT);
        SHOW(harvest(set, 0) & EPOLLHUP);
    }
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 2048; fd++) {
        char name[32];
        snprintf(name, sizeof name, "/proc/self/fd/%d", fd);
        count += readlink(name, buffer, 64) > 0;
    }
    return count;
}

static long read_one(int fd) { return read(fd, &(char){0}, 1); }

CASE(sleeping_threads_hold_no_descriptor_each, STARTS) {
    static struct task tasks[40];
    int fd = stream();
    SELF {
        int before = open_descriptors();
        for (int i = 0; i < COUNT(tasks); i++) start(&tasks[i], (struct call){"read", read_one}, fd);
        SHOW(open_descriptors() - before < 10);
    }
    PEER put_pattern(fd, 0, COUNT(tasks));
    SELF for (int i = 0; i < COUNT(tasks); i++) finish(&tasks[i]);
}

static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool forking;
static void before_fork(void) {
    forking = true;
    pthread_mutex_lock(&held);
}
static void after_fork(void) { pthread_mutex_unlock(&held); }

static long send_under_the_lock(int fd) {
    pthread_mutex_lock(&held);
    while (!forking) poll(NULL, 0, 1);
    long sent = write(fd, "x", 1);
    pthread_mutex_unlock(&held);
    return sent;
}

/* This runs before any library's constructor, as the constructors of the program's own do. */
static void register_early(void) {
    static const char wanted[] = "fork_handler_locks";
    char command[4096] = {0};
    int file = open("/proc/self/cmdline", O_RDONLY);
    long len = read(file, command, sizeof command);
    close(file);
    if (len > 0 && memmem(command, len, wanted, sizeof wanted - 1))
        pthread_atfork(before_fork, after_fork, after_fork);
}
__attribute__((used, section(".preinit_array"))) static void (*const early)(void) = register_early;

CASE(fork_handler_locks_against_a_sender, STARTS | ALONE) {
    int fd = stream();
    SELF {
        struct task task;
        start(&task, (struct call){"write", send_under_the_lock}, fd);
        pid_t child = fork();
        if (child == 0) _exit(0);
        SHOW(reap(child)), finish(&task);
    }
    PEER READ(read(fd, buffer, 1));
}

CASE(subreaper_has_no_children, STARTS | ALONE) {
    SELF OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
    stream();
    SELF SHOW(waitpid(-1, NULL, WNOHANG));
}

CASE(new_pid_namespace_gets_the_programs_own_init, UNTOUCHED | ALONE) {
    SELF {
        OK(unshare(CLONE_NEWPID)), OK(chroot("/"));
        pid_t child = OK(fork());
        if (child == 0) _exit(getpid());
        SHOW(reap(child));
    }
}

CASE(event_loop_that_bypasses_libc, UNTOUCHED | ALONE) {
    /* The library does not take an epoll set made this way for one that it can answer. */
    SELF OK(syscall(SYS_epoll_create1, 0));
    address server = of_side(false, family, fresh_port());
    int fd = subject ? socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0) : bound(SOCK_STREAM, server);
    PEER OK(listen(fd, 1));
    SELF connect(fd, NAME(server));
    PEER fd = OK(accept(fd, NULL, NULL)), put_pattern(fd, 0, 100);
    SELF for (int i = 0; i < 100; i++) UNTIL(read(fd, buffer, 1) == 1);
}

CASE(waiting_with_a_queued_error_is_left_to_the_kernel, RETURNS | UDP) {
    int fd = datagrams(AF_INET, false);
    SELF {
        set(fd, IPPROTO_IP, IP_RECVERR, 1);
        send_to(fd, "x", of_side(false, AF_INET, 9));
        await(fd, POLLERR);
        set_timeout(fd, SO_RCVTIMEO, 50);
        READ(recv(fd, buffer, 1, 0)), READ(recv(fd, buffer, 1, 0));
    }
}

static long wait_on_set(int set) { return harvest(set, -1); }

CASE(set_closed_under_a_waiter, STARTS) {
    int fd = stream(), set = watch(fd, EPOLLIN);
    struct task task;
    SELF start(&task, (struct call){"epoll_wait", wait_on_set}, set), close(set);
    PEER put(fd, "x");
    SELF finish(&task);
}

CASE(set_passed_to_a_child_that_changes_it, RETURNS) {
    int fd = stream(), set = watch(fd, EPOLLOUT);
    SELF {
        pid_t child = fork();
        if (child == 0) change(set, EPOLL_CTL_DEL, fd, 0), _exit(0);
        SHOW(reap(child)), SHOW(harvest(set, 0));
    }
    exchange(fd, 4);
    SELF SHOW(harvest(set, 0)), change(set, EPOLL_CTL_ADD, fd, EPOLLOUT), SHOW(harvest(set, 0));
}

static int values[8];
static _Atomic int handled;
static void record(int number, siginfo_t *info, void *context) {
    values[handled] = info->si_value.sival_int;
    handled++;
}

CASE(queued_signals_keep_their_order, STAYS) {
    int fd = stream();
    struct task task;
    handled = 0;
    struct sigaction action = {.sa_sigaction = record, .sa_flags = SA_SIGINFO | SA_RESTART};
    OK(sigaction(SIGRTMIN, &action, NULL));
    SELF {
        start(&task, waits[0], fd);
        for (int i = 0; i < COUNT(values); i++)
            pthread_sigqueue(task.thread, SIGRTMIN, (union sigval){i});
        UNTIL(handled == COUNT(values));
        for (int i = 0; i < COUNT(values); i++) SHOW(values[i]);
    }
    PEER put(fd, "x");
    SELF finish(&task);
}

CASE(small_buffers_hold_a_writer_up, STARTS) {
    int fd = stream();
    PEER set(fd, SOL_SOCKET, SO_RCVBUF, 4096);
    SELF set(fd, SOL_SOCKET, SO_SNDBUF, 4096);
    /* The window that the peer has already offered still stands. */
    long total = swap(subject ? fill(fd) : 0);
    PEER SHOW(total < 200000), get_pattern(fd, 0, total);
}
