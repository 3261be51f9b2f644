/* A connection goes on while its process is stopped, as by Ctrl-Z or a debugger. */
#include "case.h"

/* Starts a child that continues this process, once it has stopped and the peer writes to the line. */
static int start_waker(void) {
    int ends[2];
    OK(pipe(ends));
    if (fork() == 0) {
        CHECK(read(ends[0], buffer, 1) == 1 && read(LINE, buffer, 1) == 1);
        _exit(kill(getppid(), SIGCONT));
    }
    return ends[1];
}

CASE(stopped, STARTS | ALONE) {
    int waker = subject ? start_waker() : -1;
    int writing = stream(), reading = stream(), finishing = stream(), aborted = stream(),
        idle = stream();
    deliver(reading, "before ");
    deliver(aborted, "last words");
    SELF put(finishing, "question"), OK(shutdown(finishing, SHUT_WR));
    /* The peer gives up after four seconds of silence. */
    PEER {
        set(idle, IPPROTO_TCP, TCP_KEEPIDLE, 1), set(idle, IPPROTO_TCP, TCP_KEEPINTVL, 1);
        set(idle, IPPROTO_TCP, TCP_KEEPCNT, 3), set(idle, SOL_SOCKET, SO_KEEPALIVE, 1);
    }
    /* The stack's own timer would expire, since only the kernel hears the peer's window open. */
    SELF set(writing, IPPROTO_TCP, TCP_USER_TIMEOUT, 4000);
    long total = swap(subject ? fill(writing) : 0);
    if (subject) {
        put(waker, "x"), raise(SIGSTOP), wait(NULL);
    } else {
        usleep(1000000);
        SHOW(get_pattern(writing, 0, total) == total);
        put(reading, "during"), close(reading);
        READ(read(finishing, buffer, 64)), SHOW(read(finishing, buffer, 1));
        put(finishing, "answer"), close(finishing);
        reset(aborted);
        usleep(3500000), put(LINE, "x");
        /* The subject must be the next to read the line. */
        UNTIL(queued(LINE, SIOCOUTQ) == 0);
    }
    SELF {
        READ(recv(reading, buffer, 64, MSG_WAITALL)), SHOW(read(reading, buffer, 1));
        READ(recv(finishing, buffer, 64, MSG_WAITALL)), SHOW(read(finishing, buffer, 1));
        READ(read(aborted, buffer, 64)), SHOW(read(aborted, buffer, 1));
    }
    exchange(idle, 2), exchange(writing, 2), prove(idle);
}

/* The kernel enters a TIME-WAIT that neither a reset nor a new connection may end. */
CASE(stopped_half_closed_without_timestamps, STARTS | ALONE | TWO_LINKS) {
    SELF shell("cd /proc/sys/net/ipv4; echo 0 >tcp_timestamps; echo 1 >tcp_rfc1337");
    int waker = subject ? start_waker() : -1, fd = stream();
    deliver(fd, "before ");
    SELF put(fd, "question"), OK(shutdown(fd, SHUT_WR));
    if (subject) {
        put(waker, "x"), raise(SIGSTOP), wait(NULL);
    } else {
        READ(read(fd, buffer, 64)), SHOW(read(fd, buffer, 1)), usleep(1000000);
        put(fd, "answer"), OK(shutdown(fd, SHUT_WR));
        UNTIL(tcp_state(fd) == TCP_CLOSE);
        put(LINE, "x");
        UNTIL(queued(LINE, SIOCOUTQ) == 0);
    }
    SELF READ(recv(fd, buffer, 64, MSG_WAITALL)), SHOW(read(fd, buffer, 1));
}

/* A debugger that steps over a call lets the process run for only a moment. */
CASE(stopped_again_after_a_write, STARTS | ALONE) {
    address end = of_side(false, family, fresh_port());
    int listener = subject ? -1 : bound(SOCK_STREAM, end), fd = -1;
    pid_t child = 0;
    PEER OK(listen(listener, 1));
    if (subject && (child = fork()) == 0) {
        fd = OK(socket(family, SOCK_STREAM, 0));
        OK(connect(fd, NAME(end)));
        exchange(fd, 100), raise(SIGSTOP), put_pattern(fd, 0, 100000), raise(SIGSTOP), exit(1);
    }
    if (!subject) exchange(fd = OK(accept(listener, NULL, NULL)), 100);
    SELF OK(waitpid(child, NULL, WUNTRACED)), usleep(1000000), kill(child, SIGCONT);
    PEER SHOW(get_pattern(fd, 0, 100000));
    SELF OK(waitpid(child, NULL, WUNTRACED)), kill(child, SIGKILL), reap(child);
    PEER SHOW(read(fd, buffer, 1));
}

enum { PROCESSES = 6, SLOW_MS = 2500 };

struct progress {
    _Atomic long sent, received, is_ending;
};

/* Sends pieces of all sizes and checks what comes, until `is_ending` and the end of the stream.
 * Every other process also keeps changing its path. */
static void send_and_receive(int fd, unsigned seed, struct progress *progress) {
    char *bytes = malloc(1 << 16);
    bool is_open = true, moves = subject && seed % 2 && !same_host;
    for (long most = 1L << rand_r(&seed) % 17, got = -1; got != 0;) {
        struct pollfd entry = {fd, POLLIN | (is_open ? POLLOUT : 0)};
        OK(poll(&entry, 1, 100));
        if (is_open && progress->is_ending) is_open = false, shutdown(fd, SHUT_WR);
        if (moves && rand_r(&seed) % 16 == 0) hand_back(fd);
        long len = 1 + rand_r(&seed) % most;
        pattern(bytes, progress->sent, len);
        if (is_open && (len = send(fd, bytes, len, MSG_DONTWAIT | MSG_NOSIGNAL)) > 0)
            progress->sent += len;
        got = recv(fd, bytes, 1 + rand_r(&seed) % (1 << 16), MSG_DONTWAIT);
        CHECK(got >= 0 ? is_pattern(bytes, progress->received, got) : errno == EAGAIN);
        progress->received += got > 0 ? got : 0;
        /* The peer only keeps the stream moving, and leaves the processors to the subject. */
        if (!subject && got < 0) usleep(2000);
    }
    if (is_open) shutdown(fd, SHUT_WR);
}

static struct progress *progress;
static int peers[PROCESSES];

static void *serve(void *index) {
    send_and_receive(peers[(long)index], (long)index, &progress[(long)index]);
    return NULL;
}

CASE(stopped_at_random_instants, STARTS | ALONE) {
    progress = mmap(NULL, PROCESSES * sizeof *progress, PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    address end = of_side(false, family, fresh_port());
    int listener = subject ? -1 : bound(SOCK_STREAM, end), stops = 0, delivered = 0;
    pid_t children[PROCESSES];
    pthread_t threads[PROCESSES];
    unsigned seed = 1;
    PEER OK(listen(listener, 1));
    for (long i = 0; i < PROCESSES; i++, meet()) {
        if (!subject) {
            peers[i] = OK(accept(listener, NULL, NULL));
            pthread_create(&threads[i], NULL, serve, (void *)i);
        } else if ((children[i] = fork()) == 0) {
            int fd = OK(socket(family, SOCK_STREAM, 0));
            OK(connect(fd, NAME(end)));
            send_and_receive(fd, i, &progress[i]), exit(0);
        } else {
            UNTIL(progress[i].received > 0);
            kill(children[i], SIGSTOP);
        }
    }
    for (; stops < atoi(getenv("BEHAVIOUR_STOPS") ?: "6"); stops += PROCESSES) {
        renew_timeout();
        for (int i = 0; subject && i < PROCESSES; i++) {
            kill(children[i], SIGCONT), usleep(rand_r(&seed) % 40000);
            kill(children[i], SIGSTOP), OK(waitpid(children[i], NULL, WUNTRACED));
        }
        for (int i = 0, waited = 0; i < PROCESSES; i++) {
            long sent = swap(progress[i].sent);
            while (!subject && progress[i].received < sent && waited++ < SLOW_MS) usleep(1000);
            delivered += swap(progress[i].received) >= progress[i].sent;
        }
        /* The keeper takes over only after a silence. */
        PEER usleep(1000000);
    }
    if (subject) note("delivered-while-stopped %d %d", delivered, stops);
    for (int i = 0; i < PROCESSES; i++) {
        renew_timeout();
        if (subject) {
            progress[i].is_ending = 1;
            kill(children[i], SIGCONT);
            CHECK(reap(children[i]) == 0);
        } else {
            pthread_join(threads[i], NULL);
        }
        CHECK(swap(progress[i].sent) == progress[i].received);
    }
}
