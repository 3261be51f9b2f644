/* Signals, long jumps and cancellation in calls that block. */
#include "case.h"
#include <setjmp.h>
#include <sys/time.h>

static _Atomic int handled;
static int handler_fd;
static sigjmp_buf escape;

static void count(int number) { handled++; }
static void reply(int number) { handled += write(handler_fd, "h", 1) == 1; }
static void jump(int number) { siglongjmp(escape, 1); }

static void handle(int number, void (*handler)(int), int flags) {
    handled = 0;
    OK(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

static void mask(int how, int number) {
    sigset_t set = {0};
    sigaddset(&set, number);
    OK(sigprocmask(how, &set, NULL));
}

CASE(interrupted_waits, STAYS) {
    handle(SIGUSR1, count, 0);
    for (int udp = 0; udp < 2; udp++) {
        int fd = udp ? datagrams(family, true) : stream();
        struct task task;
        SELF
            EACH_WAIT (wait)
                start(&task, *wait, fd), pthread_kill(task.thread, SIGUSR1), finish(&task),
                    SHOW(handled);
        prove(fd);
    }
}

CASE(restarted_waits, STAYS) {
    int fd = stream();
    struct task task;
    EACH_WAIT (wait) {
        bool restarts = wait < waits + READERS;
        SELF {
            handle(SIGUSR1, count, SA_RESTART);
            start(&task, *wait, fd);
            pthread_kill(task.thread, SIGUSR1);
            UNTIL(handled);
        }
        PEER
            if (restarts) put(fd, "x");
        SELF finish(&task);
    }
    /* signal(7): a call with a time limit is never restarted. */
    SELF
        set_timeout(fd, SO_RCVTIMEO, 100000), start(&task, waits[0], fd),
            pthread_kill(task.thread, SIGUSR1), finish(&task);
    prove(fd);
}

CASE(interrupted_while_spinning, STAYS) {
    int fd = stream();
    SELF {
        handle(SIGALRM, count, 0);
        OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 150}, {0, 150}}, NULL));
        EACH_WAIT (wait)
            for (int i = 0; i < 5; i++) show(wait->name, wait->run(fd));
        OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
    }
    prove(fd);
}

static long write_much(int fd) {
    enum { LEN = 16 << 20 };
    long sent = write(fd, mmap(NULL, LEN, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), LEN);
    return sent > 0 && sent < LEN;
}
static long read_much(int fd) { return recv(fd, buffer, 60, MSG_WAITALL); }

CASE(interruption_reports_progress, STAYS) {
    int fd = stream();
    struct task task;
    handle(SIGUSR1, count, SA_RESTART);
    deliver(fd, "abc");
    SELF {
        start(&task, (struct call){"recv", read_much}, fd), pthread_kill(task.thread, SIGUSR1),
            finish(&task);
        set(fd, SOL_SOCKET, SO_SNDBUF, 16384);
        start(&task, (struct call){"write is short", write_much}, fd),
            pthread_kill(task.thread, SIGUSR1), finish(&task);
    }
}

CASE(ignored_signals_interrupt_nothing, STAYS) {
    int fd = stream();
    struct task task;
    signal(SIGUSR1, SIG_IGN);
    EACH_WAIT (wait) {
        SELF
            start(&task, *wait, fd), pthread_kill(task.thread, SIGUSR1),
                pthread_kill(task.thread, SIGWINCH);
        PEER put(fd, "x");
        SELF finish(&task), recv(fd, buffer, 1, MSG_DONTWAIT);
    }
}

CASE(masks_of_waits, STAYS) {
    int fd = stream();
    for (int ready = 0; ready < 2; ready++) {
        if (ready) deliver(fd, "x");
        SELF
            for (int i = READERS + 1; i < COUNT(waits); i += 2) {
                sigset_t after;
                handle(SIGUSR1, count, 0);
                mask(SIG_BLOCK, SIGUSR1);
                raise(SIGUSR1);
                show(waits[i].name, waits[i].run(fd));
                sigprocmask(SIG_BLOCK, NULL, &after);
                SHOW(handled), SHOW(sigismember(&after, SIGUSR1)),
                    SHOW(sigismember(&after, SIGUSR2));
                mask(SIG_UNBLOCK, SIGUSR1);
                SHOW(handled);
            }
    }
}

CASE(blocked_signals_stay_pending, STAYS) {
    int fd = stream();
    SELF {
        handle(SIGUSR1, count, 0);
        mask(SIG_BLOCK, SIGUSR1);
        kill(getpid(), SIGUSR1);
        SHOW(poll(&(struct pollfd){fd, POLLIN}, 1, 20)), SHOW(handled);
        mask(SIG_UNBLOCK, SIGUSR1);
        SHOW(handled);
    }
}

CASE(handler_calls_back_in, STAYS) {
    int fd = handler_fd = stream();
    struct task task;
    SELF
        handle(SIGUSR1, reply, SA_RESTART), start(&task, waits[0], fd),
            pthread_kill(task.thread, SIGUSR1);
    PEER READ(read(fd, buffer, 9)), put(fd, "answer");
    SELF finish(&task);
    prove(fd);
}

CASE(handlers_amid_traffic, STAYS | LATE) {
    int fd = stream();
    handler_fd = stream();
    SELF {
        handle(SIGALRM, reply, SA_RESTART);
        OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL));
    }
    for (int i = 0; i < 5; i++) exchange(fd, 100);
    SELF OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL)), close(handler_fd);
    long written = swap(handled);
    PEER {
        for (long got; (got = OK(read(handler_fd, buffer, sizeof buffer)));) written -= got;
        SHOW(written);
    }
}

static const struct call *escaping;
static long until_jump(int fd) { return sigsetjmp(escape, 1) ? 77 : escaping->run(fd); }

CASE(long_jump_out_of_waits, STAYS) {
    int fd = stream();
    struct task task;
    handle(SIGUSR1, jump, 0);
    SELF
        EACH_WAIT (wait) {
            escaping = wait;
            start(&task, (struct call){wait->name, until_jump}, fd),
                pthread_kill(task.thread, SIGUSR1), finish(&task);
        }
    prove(fd);
    SELF close(fd);
    PEER SHOW(read(fd, buffer, 1));
}

/* The process has one thread and no socket yet. */
CASE(long_jump_out_of_a_first_epoll_wait, STAYS | ALONE) {
    handle(SIGUSR1, jump, 0);
    mask(SIG_BLOCK, SIGUSR1);
    raise(SIGUSR1);
    if (!sigsetjmp(escape, 1))
        SHOW(epoll_pwait(OK(epoll_create1(0)), &(struct epoll_event){0}, 1, -1, &(sigset_t){0}));
    int fd = stream(), set = watch(fd, EPOLLIN);
    prove(fd);
    SELF SHOW(harvest(set, 0));
    deliver(fd, "x");
    SELF SHOW(harvest(set, -1));
}

static void cleanup(void *unused) { handled++; }
static long with_cleanup(int fd) {
    long result;
    pthread_cleanup_push(cleanup, NULL);
    result = escaping->run(fd);
    pthread_cleanup_pop(0);
    return result;
}

CASE(cancelled_waits, STAYS) {
    for (int udp = 0; udp < 2; udp++) {
        int fd = udp ? datagrams(family, true) : stream();
        struct task task;
        handled = 0;
        SELF
            EACH_WAIT (wait) {
                escaping = wait;
                start(&task, (struct call){wait->name, with_cleanup}, fd),
                    pthread_cancel(task.thread), finish(&task), SHOW(handled);
            }
        prove(fd);
        SELF close(fd);
        PEER
            if (!udp) SHOW(read(fd, buffer, 1));
    }
}

static long uncancellable(int fd) {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    return escaping->run(fd);
}

CASE(cancellation_turned_off, STAYS) {
    int fd = stream();
    struct task task;
    EACH_WAIT (wait) {
        escaping = wait;
        SELF
            start(&task, (struct call){wait->name, uncancellable}, fd), pthread_cancel(task.thread),
                usleep(2000);
        PEER put(fd, "x");
        SELF finish(&task), recv(fd, buffer, 1, MSG_DONTWAIT);
    }
}

CASE(broken_pipe, STAYS) {
    int fd = stream();
    SELF {
        handle(SIGPIPE, count, 0);
        shutdown(fd, SHUT_WR);
        SHOW(send(fd, "x", 1, MSG_NOSIGNAL)), SHOW(handled);
        SHOW(write(fd, "x", 1)), SHOW(handled);
        SHOW(sendmsg(fd, &(struct msghdr){NULL, 0, &(struct iovec){"x", 1}, 1}, 0)), SHOW(handled);
    }
}

CASE(broken_pipe_kills, STAYS | ALONE) {
    int fd = stream();
    part();
    if (subject) signal(SIGPIPE, SIG_DFL), shutdown(fd, SHUT_WR), SHOW(write(fd, "x", 1));
}

CASE(handlers_read_back, UNTOUCHED) {
    struct sigaction action;
    handle(SIGUSR2, count, SA_RESETHAND | SA_NODEFER);
    sigaction(SIGUSR2, NULL, &action);
    SHOW(action.sa_handler == count),
        SHOW(action.sa_flags & (SA_SIGINFO | SA_NODEFER | SA_RESTART));
    raise(SIGUSR2);
    SHOW(handled), SHOW(signal(SIGUSR2, jump) == SIG_DFL), SHOW(signal(SIGUSR2, SIG_DFL) == jump);
}

static _Atomic int values;
static void record(int number, siginfo_t *info, void *context) {
    values += info->si_value.sival_int;
    handled++;
}

CASE(queued_signals_keep_their_values, STAYS) {
    int fd = stream();
    struct task task;
    handled = 0;
    OK(sigaction(SIGRTMIN,
                 &(struct sigaction){.sa_sigaction = record, .sa_flags = SA_SIGINFO | SA_RESTART},
                 NULL));
    SELF {
        start(&task, waits[0], fd);
        for (int i = 0; i < 8; i++) pthread_sigqueue(task.thread, SIGRTMIN, (union sigval){1 << i});
        UNTIL(handled == 8);
        SHOW(values);
    }
    PEER put(fd, "x");
    SELF finish(&task);
}

CASE(one_time_handler_in_a_wait, STAYS) {
    int fd = stream();
    struct task task;
    SELF {
        handle(SIGUSR1, count, SA_RESETHAND);
        start(&task, waits[0], fd), pthread_kill(task.thread, SIGUSR1), finish(&task);
        SHOW(handled), SHOW(signal(SIGUSR1, SIG_IGN) == SIG_DFL);
    }
}

CASE(stopped_and_continued, STAYS | ALONE) {
    int fd = stream();
    struct task task;
    SELF start(&task, waits[0], fd);
    pid_t other_side = swap(getpid());
    PEER kill(other_side, SIGSTOP), usleep(20000), put(fd, "x"), kill(other_side, SIGCONT);
    SELF finish(&task);
    prove(fd);
}

/* The timer's second signal ends a call that missed the first. One may come before its call. */
CASE(signal_while_a_send_copies, STARTS) {
    static char huge[64 << 20];
    int missed = 0;
    for (int i = 0; i < 4; i++) {
        int fd = stream();
        SELF {
            handle(SIGUSR1, count, 0);
            timer_t timer;
            struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
            OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
            OK(timer_settime(timer, 0, &(struct itimerspec){{3, 0}, {0, 50000}}, NULL));
            CHECK(send(fd, huge, sizeof huge, 0) > 0);
            missed += handled > 1;
            OK(timer_delete(timer));
        }
    }
    SHOW(missed < 2);
}
