/* fork, exec, passing sockets on, and the ways in which a process ends. */
#include "case.h"
#include <spawn.h>

extern char **environ;
static char *cat[] = {"cat", NULL}, *bare[] = {NULL};

/* The peer's side of a conversation with cat. */
static void talk_to_echo(int fd) {
    put(fd, " and more");
    shutdown(fd, SHUT_WR);
    READ(recv(fd, buffer, 60, MSG_WAITALL));
}

CASE(child_that_leaves_it_alone, STAYS) {
    int fd = stream(), ends[2];
    OK(pipe(ends));
    for (int way = 0; way < 3; way++) {
        pid_t child = subject ? fork() : 1;
        if (child == 0) {
            CHECK(read(ends[0], buffer, 1) == 1);
            if (way == 0) close(fd), exit(0);
            if (way == 1) _exit(0);
            execl("/bin/true", "true", NULL);
        }
        prove(fd);
        SELF put(ends[1], "x"), SHOW(reap(child));
        prove(fd);
    }
    SELF close(fd);
    PEER SHOW(read(fd, buffer, 1));
}

CASE(child_serves_parent_closes, RETURNS | LATE) {
    int fd = stream();
    prove(fd);
    deliver(fd, "unread");
    pid_t child = subject ? fork() : 1;
    if (child == 0) READ(read(fd, buffer, 60)), put(fd, "served"), exit(0);
    SELF close(fd), SHOW(reap(child));
    PEER READ(recv(fd, buffer, 60, MSG_WAITALL));
}

CASE(parent_and_child_take_turns, RETURNS) {
    for (int udp = 0; udp < 2; udp++) {
        int fd = udp ? datagrams(family, true) : stream();
        EACH_WAIT (wait) {
            deliver(fd, "unread");
            SELF {
                pid_t child = fork();
                if (child == 0)
                    show(wait->name, wait->run(fd)), READ(recv(fd, buffer, 60, MSG_DONTWAIT)),
                        _exit(0);
                SHOW(reap(child));
            }
            prove(fd);
        }
    }
}

CASE(child_waits_on_inherited_set, RETURNS) {
    int fd = stream(), set = watch(fd, EPOLLIN);
    pid_t child = subject ? fork() : 1;
    if (child == 0) SHOW(harvest(set, -1)), READ(read(fd, buffer, 60)), _exit(0);
    PEER put(fd, "hello");
    SELF SHOW(reap(child)), SHOW(harvest(set, 0));
}

CASE(last_holder_ends_the_stream, RETURNS) {
    int fd = stream(), ends[2];
    OK(pipe(ends));
    pid_t child = subject ? fork() : 1;
    if (child == 0) _exit(read(ends[0], buffer, 1));
    SELF put(fd, "last"), close(fd);
    PEER READ(read(fd, buffer, 60)), SHOW(poll(&(struct pollfd){fd, POLLIN}, 1, 20));
    SELF put(ends[1], "x"), SHOW(reap(child));
    PEER SHOW(read(fd, buffer, 1));
}

CASE(child_opens_its_own, STAYS | ALONE) {
    int inherited = stream();
    pid_t child = subject ? fork() : 0;
    if (child == 0) stream();
    if (subject && child == 0) _exit(0);
    if (subject) fresh_port(), SHOW(reap(child));
    prove(inherited);
}

static void *exchange_much(void *fd) {
    for (int i = 0; i < 5; i++) exchange(*(int *)fd, 100);
    return NULL;
}

CASE(fork_amid_traffic, STAYS) {
    int fd = stream();
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, exchange_much, &fd) == 0);
    for (int i = 0; subject && i < 20; i++) {
        pid_t child = fork();
        if (child == 0) close(socket(AF_INET, SOCK_STREAM, 0)), _exit(0);
        CHECK(reap(child) == 0);
    }
    pthread_join(thread, NULL);
    prove(fd);
}

static pid_t start_cat(int way, int fd) {
    pid_t child;
    if (way == 0) {
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, fd, 0);
        posix_spawn_file_actions_adddup2(&actions, fd, 1);
        CHECK(posix_spawnp(&child, "cat", &actions, NULL, cat, environ) == 0);
    } else if ((child = way & 1 ? vfork() : fork()) == 0) {
        dup2(fd, 0), dup2(fd, 1);
        close_range(3, ~0u, 0);
        execve("/bin/cat", cat, way > 2 ? bare : environ);
        _exit(127);
    }
    return child;
}

CASE(program_on_standard_streams, RETURNS) {
    int bystander = stream();
    for (int way = 0; way < 5; way++) {
        int fd = stream();
        pid_t child = 0;
        deliver(fd, "unread");
        SELF child = start_cat(way, fd), close(fd);
        PEER talk_to_echo(fd);
        SELF SHOW(reap(child));
        prove(bystander);
    }
}

CASE(program_inherits_a_number, RETURNS) {
    for (int way = 0; way < 2; way++) {
        int fd = stream();
        SELF {
            keep_on_exec(fd);
            sprintf(buffer, "printf shell >&%d", fd);
            SHOW(way ? system(buffer) : pclose(popen(buffer, "r")));
        }
        PEER READ(recv(fd, buffer, 5, MSG_WAITALL));
        exchange(fd, 4);
        close(fd);
    }
}

CASE(vfork_child_closes_everything, STAYS) {
    int fd = stream(), set = watch(fd, EPOLLOUT);
    SELF {
        pid_t child = vfork();
        if (child == 0)
            dup2(0, fd), close(set), closefrom(3), execve("/bin/true", cat, bare), _exit(127);
        SHOW(reap(child)), SHOW(harvest(set, 0));
    }
    prove(fd);
}

static void replace_program(char **environment) {
    int fd = stream(), closed = stream();
    deliver(fd, "unread");
    SELF put(closed, "closed on exec");
    part();
    if (subject) dup2(fd, 9), execle("/bin/sh", "sh", "-c", "exec cat <&9 >&9", NULL, environment);
    READ(recv(closed, buffer, 60, MSG_WAITALL));
    talk_to_echo(fd);
}

CASE(exec_with_the_library, RETURNS | ALONE) { replace_program(environ); }
CASE(exec_without_the_library, RETURNS | ALONE) { replace_program(bare); }

CASE(failed_exec, RETURNS) {
    int fd = stream();
    deliver(fd, "unread");
    SELF SHOW(execlp("/nonexistent", "x", NULL)), READ(read(fd, buffer, 60));
    prove(fd);
}

CASE(daemonizing, RETURNS | ALONE) {
    int fd = stream();
    deliver(fd, "unread");
    SELF SHOW(daemon(0, 1)), READ(read(fd, buffer, 60));
    exchange(fd, 4);
    SELF close(fd);
    PEER SHOW(read(fd, buffer, 1));
}

CASE(parent_exits_child_goes_on, RETURNS | ALONE) {
    int fd = stream();
    deliver(fd, "unread");
    SELF {
        if (fork()) exit(0);
        setsid();
        READ(read(fd, buffer, 60));
    }
    exchange(fd, 4);
}

CASE(passed_to_another_process, RETURNS) {
    for (int udp = 0; udp < 2; udp++) {
        int ends[2];
        OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
        pid_t child = subject ? fork() : 1;
        if (child == 0) {
            int fd = take(ends[0]);
            READ(read(fd, buffer, 60)), put(fd, "taken"), _exit(0);
        }
        int fd = udp ? datagrams(family, true) : stream();
        deliver(fd, "unread");
        SELF pass(ends[1], fd), close(fd), SHOW(reap(child));
        PEER READ(recv(fd, buffer, 60, MSG_WAITALL));
    }
}

static void end_with_data_queued(void (*end)(int), bool closes) {
    int fd = stream();
    long total = swap(subject ? fill(fd) : 0);
    part();
    if (subject && closes) close(fd);
    if (subject) end(0);
    /* The subject is gone before a byte is read. */
    CHECK(read(LINE, buffer, 1) == 0);
    SHOW(get_pattern(fd, 0, total + 1) == total);
}

static void end_main_thread(int status) { pthread_exit(NULL); }

CASE(exit_with_data_queued, RETURNS | ALONE) { end_with_data_queued(exit, false); }
CASE(close_and_exit_with_data_queued, RETURNS | ALONE | LEAVES_LOCAL) {
    end_with_data_queued(exit, true);
}
CASE(underscore_exit_with_data_queued, RETURNS | ALONE) { end_with_data_queued(_exit, false); }
CASE(last_thread_ends_with_data_queued, RETURNS | ALONE) {
    end_with_data_queued(end_main_thread, false);
}

static int farewell_fd;
static void farewell(void) { put(farewell_fd, "farewell"); }
static void *write_forever(void *fd) {
    char bytes[1000];
    for (long done = 0;; done += sizeof bytes)
        pattern(bytes, done, sizeof bytes), CHECK(write((long)fd, bytes, sizeof bytes) > 0);
}

CASE(exit_while_threads_are_in_calls, RETURNS | ALONE) {
    int idle = farewell_fd = stream(), busy = stream();
    static struct task tasks[COUNT(waits)];
    pthread_t thread;
    SELF {
        for (int i = 0; i < COUNT(waits); i++) start(&tasks[i], waits[i], idle);
        pthread_create(&thread, NULL, write_forever, (void *)(long)busy);
    }
    PEER get_pattern(busy, 0, 100000);
    part();
    if (subject) atexit(farewell), exit(7);
    get_pattern(busy, 100000, 1L << 40);
    READ(recv(idle, buffer, 60, MSG_WAITALL));
}

CASE(child_made_without_fork_handlers, RETURNS | ALONE) {
    int fd = stream();
    deliver(fd, "unread");
    SELF {
        pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        if (child == 0) READ(read(fd, buffer, 60)), put(fd, "child"), _exit(0);
        SHOW(reap(child));
    }
    PEER READ(read(fd, buffer, 60));
    exchange(fd, 4);
}

CASE(child_is_killed, STARTS) {
    int fd = stream();
    SELF {
        pid_t child = fork();
        if (child == 0) pause();
        kill(child, SIGKILL), SHOW(reap(child));
    }
    prove(fd);
    SELF close(fd);
    PEER SHOW(read(fd, buffer, 1));
}

CASE(child_shuts_it_down, RETURNS) {
    int fd = stream();
    SELF {
        pid_t child = fork();
        if (child == 0) fcntl(fd, F_SETFL, O_NONBLOCK), shutdown(fd, SHUT_WR), _exit(0);
        SHOW(reap(child)), SHOW(read(fd, buffer, 1)), SHOW(write(fd, "x", 1));
    }
    PEER SHOW(read(fd, buffer, 1));
}

CASE(grandchild_uses_it, RETURNS) {
    int fd = stream();
    deliver(fd, "unread");
    SELF {
        pid_t child = fork();
        if (child == 0 && (child = fork())) _exit(reap(child));
        if (child == 0) READ(read(fd, buffer, 60)), _exit(0);
        SHOW(reap(child));
    }
    prove(fd);
}

CASE(two_processes_on_one_interface, STAYS | ALONE) {
    int ends[2];
    OK(pipe(ends));
    pid_t child = subject ? fork() : 1;
    if (child == 0) CHECK(read(ends[0], buffer, 1) == 1), fresh_port(), stream(), _exit(0);
    int fd = stream();
    if (subject)
        put(ends[1], "x"), SHOW(reap(child));
    else
        stream();
    prove(fd);
}
