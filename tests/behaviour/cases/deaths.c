/* What a write accepted arrives, however the writer ends. */
#include "case.h"

static void all_then_the_end(int fd, long total) {
    SHOW(get_pattern(fd, 0, total + 1) == total), SHOW(read(fd, buffer, 1));
}

CASE(killed, STAYS | ALONE) {
    int idle = stream(), busy = stream();
    long total = swap(subject ? fill(busy) : 0);
    part();
    if (subject) raise(SIGKILL);
    /* The reader is slow, so the peer's window is shut at the takeover. */
    all_then_the_end(idle, 0), usleep(200000), all_then_the_end(busy, total);
}

CASE(aborted_after_small_writes, STAYS | ALONE) {
    int fd = stream();
    part();
    if (subject) {
        for (int i = 0; i < 500; i++) put_pattern(fd, i * 10, 10);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}), abort();
    }
    all_then_the_end(fd, 5000);
}

CASE(terminated_after_its_close, STAYS | ALONE | LEAVES_LOCAL) {
    int fd = stream();
    PEER shutdown(fd, SHUT_WR);
    SELF SHOW(read(fd, buffer, 1));
    long total = swap(subject ? fill(fd) : 0);
    part();
    if (subject) close(fd), raise(SIGTERM);
    usleep(200000), all_then_the_end(fd, total);
}

CASE(killed_with_unread_data, STAYS | ALONE) {
    int fd = stream();
    deliver(fd, "unread");
    part();
    if (subject) raise(SIGKILL);
    SHOW(read(fd, buffer, 1) < 0 && (errno == ECONNRESET || same_host));
}

static bool can_listen(address end) {
    int fd = OK(socket(family, SOCK_STREAM, 0));
    set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    bool listens = bind(fd, NAME(end)) == 0 && listen(fd, 1) == 0;
    return close(fd), listens;
}

CASE(a_killed_server_can_start_again_at_once, STARTS | ALONE | VETH) {
    enum { CONNECTIONS = 200 };
    int fds[CONNECTIONS], failures = 0;
    address end = of_side(true, family, fresh_port());
    pid_t server = 0;
    SELF {
        int listener = OK(socket(family, SOCK_STREAM, 0));
        set(listener, SOL_SOCKET, SO_REUSEADDR, 1);
        OK(bind(listener, NAME(end))), OK(listen(listener, CONNECTIONS));
        if ((server = fork()) == 0) {
            for (int i = 0; i < CONNECTIONS; i++) exchange(OK(accept(listener, NULL, NULL)), 2);
            close(listener), raise(SIGKILL);
        }
        close(listener);
    }
    for (int i = 0; !subject && i < CONNECTIONS; i++)
        OK(connect(fds[i] = OK(socket(family, SOCK_STREAM, 0)), NAME(end))), exchange(fds[i], 2);
    if (subject) {
        /* The peer comes to the line once each of its connections has ended. */
        for (reap(server); !(events(LINE) & POLLIN); usleep(500)) failures += !can_listen(end);
        SHOW(failures);
    }
    for (int i = 0; !subject && i < CONNECTIONS; i++) CHECK(read(fds[i], buffer, 1) == 0);
    meet();
}

CASE(killed_while_a_child_lives, STAYS | ALONE) {
    int fd = stream();
    part();
    if (subject && fork() == 0) close(fd), _exit(read(LINE, buffer, 1));
    if (subject) raise(SIGKILL);
    all_then_the_end(fd, 0);
    put(LINE, "x");
}

enum fate { STAYS_STOPPED, IS_KILLED, WAS_KILLED, GOES_ON };

/* The subject hands back while its peer cannot resend what it wrote to a same-host ring. */
static void read_from_a_stopped_writer(enum fate fate, bool shuts_down) {
    enum { TOTAL = 50000 };
    address end = of_side(true, family, fresh_port());
    int listener = subject ? bound(SOCK_STREAM, end) : -1, fd = -1, status;
    pid_t writer = 0;
    SELF OK(listen(listener, 1));
    if (!subject && (writer = fork()) == 0) {
        fd = OK(socket(family, SOCK_STREAM, 0));
        OK(connect(fd, NAME(end)));
        exchange(fd, 100), put_pattern(fd, 0, TOTAL), raise(SIGSTOP);
        put_pattern(fd, TOTAL, TOTAL), exit(0);
    }
    if (subject) exchange(fd = OK(accept(listener, NULL, NULL)), 100);
    PEER OK(waitpid(writer, &status, WUNTRACED));
    PEER if (fate == WAS_KILLED) kill(writer, SIGKILL), reap(writer);
    SELF shuts_down ? (void)SHOW(shutdown(fd, SHUT_WR)) : hand_back(fd);
    long early = fate == STAYS_STOPPED ? TOTAL : fate == GOES_ON ? 1000 : 0;
    SELF await(fd, POLLIN), SHOW(queued(fd, FIONREAD) > 0), SHOW(get_pattern(fd, 0, early));
    PEER if (fate != WAS_KILLED) kill(writer, fate == GOES_ON ? SIGCONT : SIGKILL);
    SELF SHOW(get_pattern(fd, early, 3 * TOTAL)), SHOW(read(fd, buffer, 1)), close(fd);
    PEER if (fate != WAS_KILLED) reap(writer);
}

CASE(writer_stopped_while_its_reader_hands_back, STARTS | ALONE | SAME_HOST) {
    for (enum fate fate = STAYS_STOPPED; fate <= GOES_ON; fate++)
        renew_timeout(), read_from_a_stopped_writer(fate, fate % 2);
}

/* The subject splices its socket, so the library cannot read the stopped writer's ring for it. */
static void splice_while_the_writer_is_stopped(enum fate fate, bool hides_its_socket) {
    enum { TOTAL = 50000 };
    address end = of_side(true, family, fresh_port());
    int listener = subject ? bound(SOCK_STREAM, end) : -1, fd = -1, status, pipes[2];
    pid_t writer = 0;
    SELF OK(listen(listener, 1));
    if (!subject && (writer = fork()) == 0) {
        fd = OK(socket(family, SOCK_STREAM, 0));
        OK(connect(fd, NAME(end)));
        exchange(fd, 100);
        /* Under another number the reader cannot resend through it, as if it were another user's. */
        if (hides_its_socket) status = OK(dup(fd)), close(fd), fd = status;
        put_pattern(fd, 0, TOTAL), raise(SIGSTOP);
        exit(read(fd, buffer, 9) != 4 || memcmp(buffer, "next", 4));
    }
    if (subject) exchange(fd = OK(accept(listener, NULL, NULL)), 100);
    PEER OK(waitpid(writer, &status, WUNTRACED));
    SELF OK(pipe(pipes)), OK(write(pipes[1], "next", 4)), splice(fd, NULL, pipes[1], NULL, 0, 0);
    SELF if (fate == GOES_ON) OK(splice(pipes[0], NULL, fd, NULL, 4, 0));
    PEER kill(writer, fate == GOES_ON ? SIGCONT : SIGKILL);
    PEER OK(waitpid(writer, &status, 0)), SHOW(status);
    SELF {
        long got = 0, len;
        while ((len = read(fd, buffer, 1000)) > 0) got += len;
        SHOW((got == TOTAL && len == 0) || (fate == IS_KILLED && len < 0 && errno == ECONNRESET));
    }
}

CASE(writer_stopped_while_its_socket_is_spliced, STARTS | ALONE | SAME_HOST) {
    for (int hides = 0; hides < 2; hides++) {
        splice_while_the_writer_is_stopped(IS_KILLED, hides);
        splice_while_the_writer_is_stopped(GOES_ON, hides);
    }
}

/* Writes pieces of all sizes, and counts what was accepted where its parent can see that.
 * Every other writer also keeps changing its path. */
static _Noreturn void write_until_killed(address to, unsigned seed, _Atomic long *accepted) {
    int fd = OK(socket(family, SOCK_STREAM, 0));
    OK(connect(fd, NAME(to)));
    bool moves = seed % 2 && !same_host;
    for (long most = 1L << rand_r(&seed) % 18;;) {
        if (moves && rand_r(&seed) % 4 == 0) hand_back(fd);
        long len = 1 + rand_r(&seed) % most;
        pattern(buffer, *accepted, len);
        *accepted += OK(write(fd, buffer, len));
    }
}

CASE(killed_at_random_instants, STARTS | ALONE) {
    _Atomic long *accepted =
        mmap(NULL, sizeof *accepted, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    address end = of_side(false, family, fresh_port());
    int listener = subject ? -1 : bound(SOCK_STREAM, end);
    PEER OK(listen(listener, 1));
    for (unsigned round = 0; round < atoi(getenv("BEHAVIOUR_KILLS") ?: "10"); round++) {
        unsigned seed = round;
        long got = 0;
        renew_timeout();
        if (subject) {
            *accepted = 0;
            pid_t child = fork();
            if (child == 0) write_until_killed(end, seed, accepted);
            UNTIL(*accepted > 0);
            usleep(rand_r(&seed) % 3000), kill(child, SIGKILL), reap(child);
        } else {
            int fd = OK(accept(listener, NULL, NULL));
            usleep(rand_r(&seed) % 4000);
            got = get_pattern(fd, 0, 1L << 40);
            CHECK(read(fd, buffer, 1) == 0);
            close(fd);
        }
        long written = swap(*accepted);
        CHECK(subject || got >= written);
    }
}
