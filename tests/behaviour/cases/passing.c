/* A socket that goes to another program is accelerated once one process holds it, and not before. */
#include "case.h"
#include <linux/capability.h>
#include <spawn.h>

/* Shows that the kernel carries it. */
static void show_on_kernel(int fd) {
    long packets = kernel_share(fd);
    SELF say("on the kernel: %d", packets >= 10);
}

/* Other processes' descriptors are then hidden, so that the holders must keep count themselves. */
static void forbid_search(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    OK(syscall(SYS_capget, &header, sets));
    sets[0].effective &= ~(1 << CAP_SYS_PTRACE);
    OK(syscall(SYS_capset, &header, sets));
}

static void await_byte(int fd) { CHECK(read(fd, buffer, 1) == 1); }

/* A child that takes one socket, and keeps it for as long as the channel is open. */
static pid_t start_holder(int *channel) {
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    pid_t child = OK(fork());
    if (child == 0) {
        close(ends[0]);
        take(ends[1]), put(ends[1], "x");
        await(ends[1], POLLRDHUP), _exit(0);
    }
    close(ends[1]);
    return *channel = ends[0], child;
}

static void pass_and_close(int fd) {
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    prove(fd), deliver(fd, "unread");
    SELF pass(ends[0], fd), close(fd), fd = take(ends[1]), READ(read(fd, buffer, 60));
    settle(fd), prove(fd);
}

CASE(connection_passed_and_closed, RETURNS | LATE) { pass_and_close(stream()); }
CASE(datagrams_passed_and_closed, RETURNS | LATE | UDP) { pass_and_close(datagrams(family, true)); }

CASE(passed_and_kept, RETURNS | ALONE) {
    int channel;
    SELF forbid_search();
    pid_t child = subject ? start_holder(&channel) : 0;
    int fd = stream();
    SELF pass(channel, fd), await_byte(channel);
    show_on_kernel(fd);
    SELF close(channel), SHOW(reap(child));
    settle(fd), prove(fd);
}

CASE(one_copy_is_still_under_way, RETURNS) {
    int ends[2], second;
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    int fd = stream();
    SELF pass(ends[0], fd), pass(ends[0], fd), close(fd), fd = take(ends[1]);
    show_on_kernel(fd);
    /* By now the library would have looked for the holders itself. */
    SELF usleep(120000);
    show_on_kernel(fd);
    SELF second = take(ends[1]);
    show_on_kernel(fd);
    SELF close(second);
    settle(fd), prove(fd);
}

CASE(passing_fails, RETURNS) {
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    close(ends[1]);
    int fd = stream();
    struct {
        struct cmsghdr header;
        int fd;
    } rights = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}, fd};
    struct msghdr message = {NULL, 0, &(struct iovec){"x", 1}, 1, &rights, sizeof rights};
    SELF SHOW(sendmsg(ends[0], &message, 0));
    settle(fd), prove(fd);
}

CASE(passed_with_an_option_of_the_kernels, RETURNS) {
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    int fd = stream();
    SELF set(fd, IPPROTO_TCP, TCP_WINDOW_CLAMP, 9999), pass(ends[0], fd), close(fd), fd = take(ends[1]);
    show_on_kernel(fd);
}

CASE(inherited_by_a_program_that_ends, RETURNS | LATE | ALONE) {
    SELF forbid_search();
    for (int way = 0; way < 3; way++) {
        int fd = stream(), input[2], started[2];
        char *words[] = {"cat", NULL};
        pid_t child;
        prove(fd);
        SELF {
            keep_on_exec(fd), OK(pipe2(input, O_CLOEXEC)), OK(pipe2(started, O_CLOEXEC));
            posix_spawn_file_actions_t actions;
            posix_spawn_file_actions_init(&actions);
            posix_spawn_file_actions_adddup2(&actions, input[0], 0);
            if (way == 0) CHECK(posix_spawnp(&child, "cat", &actions, NULL, words, environ) == 0);
            else if ((child = way == 1 ? vfork() : fork()) == 0)
                dup2(input[0], 0), execvp("cat", words), _exit(127);
            close(started[1]), CHECK(read(started[0], buffer, 1) == 0);
        }
        show_on_kernel(fd);
        SELF close(input[1]), SHOW(reap(child));
        settle(fd), prove(fd);
        close(fd);
    }
}

static void show_lock(int fd, int command, struct flock lock) {
    SHOW(fcntl(fd, command, &lock));
    say("type %d from %ld for %ld", lock.l_type, lock.l_start, lock.l_len);
}

CASE(record_locks_on_a_passed_socket, RETURNS | ALONE) {
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    int fd = stream();
    SELF {
        struct flock all = {F_WRLCK}, none = {F_UNLCK}, rest = {F_WRLCK, .l_start = 7, .l_len = INT64_MAX - 7};
        pass(ends[0], fd);
        show_lock(fd, F_GETLK, all), show_lock(fd, F_OFD_GETLK, all);
        show_lock(fd, F_OFD_SETLKW, all), show_lock(fd, F_GETLK, rest), show_lock(fd, F_OFD_SETLK, none);
        SHOW(syscall(SYS_fcntl, fd, F_SETLK, &rest)), SHOW(lockf(fd, F_TEST, 0)), SHOW(lockf(fd, F_LOCK, 0));
        pid_t child = OK(fork());
        if (child == 0) {
            dup2(fd, 0), show_lock(0, F_GETLK, rest), show_lock(0, F_SETLK, all);
            SHOW(lockf(0, F_TEST, 0)), SHOW(lockf(0, F_TLOCK, 0)), SHOW(lockf(0, 99, 0)), _exit(0);
        }
        reap(child), SHOW(lockf(fd, F_ULOCK, 0));
    }
    /* The program's unlocking has left the library its own. */
    show_on_kernel(fd);
}
