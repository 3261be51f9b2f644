/* A bad pointer gives EFAULT and loses nothing, and the program's own faults stay its own. */
#include "case.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <threads.h>

enum { PAGE = 1 << 16 };

/* The start of a page with this protection, which follows an ordinary one. */
static void *page(int protection) {
    char *start = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(mprotect(start + PAGE, PAGE, protection));
    return start + PAGE;
}

/* A page beyond the end of its file, which raises SIGBUS. */
static void *truncated(void) {
    return mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, OK(memfd_create("empty", 0)), 0);
}

/* Runs each of its statements on a connection of its own, with "unread" waiting and `bad` at hand. */
#define EACH(...)                                                                                  \
    char *bad = page(PROT_NONE);                                                                   \
    for (int turn = 0, last = 1; turn < last; turn++) {                                            \
        int fd = stream(), index = 0;                                                              \
        deliver(fd, "unread");                                                                     \
        SELF { __VA_ARGS__; READ(read(fd, buffer, 60)); }                                          \
        last = swap(index) + index;                                                                \
        exchange(fd, 3), close(fd);                                                                \
    }
#define TRY(call) (index++ == turn ? SHOW(call) : 0)
#define VECTOR(...) ((struct iovec[]){__VA_ARGS__})
#define MESSAGE(...) (&(struct msghdr){__VA_ARGS__})

CASE(bad_buffers_in_sends, STARTS) {
    EACH(TRY(write(fd, bad, 10)), TRY(write(fd, bad - 5, 10)), TRY(write(fd, bad, 1 << 20)),
         TRY(send(fd, truncated(), 10, 0)), TRY(write(fd, (void *)(1ul << 63), 10)),
         TRY(writev(fd, VECTOR({"ab", 2}, {bad, 2}), 2)), TRY(writev(fd, (void *)bad, 1)),
         TRY(sendmsg(fd, (void *)bad, 0)), TRY(sendmmsg(fd, (void *)bad, 1, 0)),
         TRY(sendmsg(fd, MESSAGE(.msg_iov = (void *)bad, .msg_iovlen = 1), 0)),
         TRY(sendmsg(fd, MESSAGE(.msg_control = bad, .msg_controllen = 32), 0)),
         TRY(sendto(fd, "a", 1, 0, (void *)bad, 16)),
         TRY(sendfile(fd, OK(open("/proc/self/exe", O_RDONLY)), (void *)bad, 10)))
}

CASE(bad_buffers_in_receives, STARTS) {
    EACH(TRY(read(fd, bad, 10)), TRY(read(fd, bad - 3, 10)), TRY(read(fd, page(PROT_READ), 10)),
         TRY(recv(fd, truncated(), 10, MSG_PEEK)), TRY(recv(fd, bad, 2, MSG_TRUNC)),
         TRY(readv(fd, VECTOR({buffer, 2}, {bad, 2}), 2)), TRY(readv(fd, (void *)bad, 1)),
         TRY(recvmsg(fd, (void *)bad, 0)), TRY(recvmmsg(fd, (void *)bad, 1, 0, NULL)),
         TRY(recvfrom(fd, buffer, 2, 0, (void *)buffer, (void *)bad)))
}

CASE(bad_pointers_in_other_calls, STARTS) {
    socklen_t len = 4;
    EACH(TRY(ioctl(fd, FIONREAD, bad)), TRY(connect(fd, (void *)bad, 16)),
         TRY(setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, bad, 4)),
         TRY(getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, bad, &len)),
         TRY(getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, buffer, (void *)bad)),
         TRY(fcntl(fd, F_GETLK, bad)), TRY(execve(bad, (char *[]){"", NULL}, environ)))
}

CASE(bad_pointers_in_waits, STAYS) {
    char *bad = page(PROT_NONE);
    int fd = stream();
    deliver(fd, "unread");
    SELF {
        int set = watch(fd, EPOLLIN | EPOLLET);
        struct pollfd entry = {fd, POLLIN, 0};
        struct epoll_event event;
        SHOW(poll((void *)bad, 1, 0)), SHOW(ppoll(&entry, 1, NULL, (void *)bad));
        SHOW(select(fd + 1, (void *)bad, NULL, NULL, NULL));
        SHOW(epoll_ctl(set, EPOLL_CTL_MOD, fd, (void *)bad));
        SHOW(epoll_pwait(set, &event, 1, 0, (void *)bad));
        SHOW(epoll_wait(set, (void *)bad, 1, 1000)), SHOW(harvest(set, 0));
        SHOW(sendmsg(LINE, (void *)bad, 0));
#ifdef SYS_select
        fd_set readable = {0};
        FD_SET(fd, &readable);
        SHOW(syscall(SYS_select, fd + 1, &readable, NULL, NULL, page(PROT_READ)));
#endif
    }
    SELF READ(read(fd, buffer, 60));
    prove(fd);
}

/* Linux looks only at the bytes that it copies. */
CASE(a_buffer_may_end_after_the_data, STAYS) {
    char *end = page(PROT_NONE);
    int fd = stream();
    SELF SHOW(recv(fd, end, 10, MSG_DONTWAIT));
    deliver(fd, "unread");
    SELF SHOW(read(fd, end - 6, 1 << 20)), SHOW(memcmp(end - 6, "unread", 6));
    prove(fd);
}

CASE(bad_buffers_for_datagrams, STARTS | UDP) {
    char *bad = page(PROT_NONE);
    int fd = datagrams(family, true);
    PEER put(fd, "lost"), put(fd, "second"), put(fd, "third");
    SELF {
        await(fd, POLLIN);
        SHOW(recv(fd, bad, 10, MSG_PEEK)), SHOW(recv(fd, bad, 10, 0)), SHOW(recv(fd, bad - 6, 99, 0));
        SHOW(send(fd, bad - 3, 10, 0)), SHOW(send(fd, "good", 4, 0));
    }
    PEER READ(recv(fd, buffer, 60, 0));
    SELF SHOW(recvfrom(fd, buffer, 60, 0, (void *)bad, &(socklen_t){16}));
}

static sigjmp_buf after_fault;
static void *volatile fault_address;

static void on_fault(int number, siginfo_t *info, void *context) {
    fault_address = info->si_addr;
    siglongjmp(after_fault, number);
}

static void show_action(int number) {
    struct sigaction action;
    OK(sigaction(number, NULL, &action));
    SHOW(action.sa_handler == SIG_DFL), SHOW(action.sa_sigaction == on_fault);
    SHOW(action.sa_handler == SIG_IGN), SHOW(action.sa_flags), SHOW(action.sa_restorer != NULL);
    SHOW(sigismember(&action.sa_mask, SIGSEGV));
}

CASE(the_programs_fault_handler_gets_only_its_own_faults, STARTS | ALONE) {
    char *bad = page(PROT_NONE);
    int fd = stream();
    deliver(fd, "unread");
    SELF {
        show_action(SIGSEGV);
        struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_RESETHAND};
        OK(sigaction(SIGSEGV, &action, NULL)), show_action(SIGSEGV);
        SHOW(read(fd, bad, 6)), SHOW(fault_address), READ(read(fd, buffer, 60));
        if (!sigsetjmp(after_fault, 1)) *(volatile char *)bad = 1;
        SHOW(fault_address == bad);
        SHOW(signal(SIGSEGV, SIG_DFL) == SIG_DFL), SHOW(poll((void *)bad, 1, 0));
    }
    exchange(fd, 3);
}

static int tested;

/* Shows that bad pointers do no harm in this thread, and what it takes its mask to be. */
static void *try_bad_pointers(void *unused) {
    sigset_t mask;
    struct pollfd entry = {tested, POLLIN, 0};
    SHOW(recv(tested, page(PROT_NONE), 6, MSG_PEEK)), SHOW(recv(tested, truncated(), 6, MSG_PEEK));
    SHOW(poll(page(PROT_NONE), 1, 0)), SHOW(poll(&entry, 1, 0));
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
    SHOW(sigismember(&mask, SIGSEGV)), SHOW(sigismember(&mask, SIGBUS)), SHOW(sigismember(&mask, SIGINT));
    return NULL;
}

static void try_in_a_thread(pthread_attr_t *attributes) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, attributes, try_bad_pointers, NULL) && !pthread_join(thread, NULL));
}

static int try_and_return(void *result) { return try_bad_pointers(NULL), *(int *)result; }

static void try_in_a_c11_thread(void) {
    thrd_t thread;
    int result = 0;
    CHECK(thrd_create(&thread, try_and_return, &(int){42}) == thrd_success);
    SHOW(thrd_join(thread, &result)), SHOW(result);
}

static void try_in_a_handler(int number) { try_bad_pointers(NULL); }

/* Shows whether a program without the library inherits SIGSEGV as blocked or ignored. */
static void show_inherited(const char *field) {
    char pattern[64];
    pid_t child;
    sprintf(pattern, "^%s:.*[4567cdef]..$", field);
    char *words[] = {"grep", "-q", pattern, "/proc/self/status", NULL};
    CHECK(posix_spawnp(&child, "grep", NULL, NULL, words, (char *[]){"XLIO_TRACELEVEL=none", NULL}) == 0);
    SHOW(reap(child));
}

CASE(bad_pointers_with_faults_blocked, STARTS | ALONE) {
    sigset_t all, before, pending;
    sigfillset(&all), tested = stream();
    deliver(tested, "unread");
    SELF {
        struct epoll_event *events = page(PROT_NONE);
        SHOW(epoll_pwait(watch(tested, EPOLLIN), events, 1, 1000, &all));
        OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = try_in_a_handler, .sa_mask = all}, NULL));
        raise(SIGUSR1), show_action(SIGUSR1), try_bad_pointers(NULL);

        pthread_attr_t attributes;
        pthread_attr_init(&attributes), pthread_attr_setsigmask_np(&attributes, &all);
        try_in_a_thread(&attributes);
        OK(sigprocmask(SIG_BLOCK, &all, &before));
        try_in_a_c11_thread();
        try_bad_pointers(NULL), try_in_a_thread(NULL), show_inherited("SigBlk"), try_bad_pointers(NULL);

        /* One that is sent waits, as it would for a thread that collects every signal. */
        siginfo_t info;
        OK(kill(getpid(), SIGSEGV)), raise(SIGBUS), OK(sigpending(&pending));
        SHOW(sigismember(&pending, SIGSEGV)), SHOW(sigismember(&pending, SIGBUS));
        sigemptyset(&pending), sigaddset(&pending, SIGSEGV), sigaddset(&pending, SIGBUS);
        for (int i = 0; i < 2; i++) SHOW(sigwaitinfo(&pending, &info)), SHOW(info.si_pid == getpid());
        OK(sigprocmask(SIG_SETMASK, &before, NULL));
        try_bad_pointers(NULL), show_inherited("SigBlk");

        if (!sigsetjmp(after_fault, 1)) OK(sigprocmask(SIG_BLOCK, &all, NULL)), siglongjmp(after_fault, 1);
        try_bad_pointers(NULL), READ(read(tested, buffer, 60));
    }
    exchange(tested, 3);
}

static void block(int number) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, number), sigprocmask(SIG_BLOCK, &set, NULL);
}

static void show_blocked(void) {
    sigset_t mask;
    OK(sigprocmask(SIG_BLOCK, NULL, &mask));
    SHOW(sigismember(&mask, SIGSEGV)), SHOW(sigismember(&mask, SIGBUS));
}

CASE(a_blocked_fault_ends_with_the_mask_that_it_was_in, STAYS | ALONE) {
    SELF {
        sigset_t all, before;
        block(SIGUSR2);
        if (!sigsetjmp(after_fault, 1)) block(SIGSEGV), show_blocked(), siglongjmp(after_fault, 1);
        show_blocked();

        sigfillset(&all), OK(sigprocmask(SIG_BLOCK, &all, &before));
        pid_t child = vfork();
        if (child == 0) sigprocmask(SIG_SETMASK, &before, NULL), _exit(0);
        reap(child), show_blocked();
        OK(sigprocmask(SIG_SETMASK, &before, NULL));
        child = vfork();
        if (child == 0) block(SIGSEGV), _exit(0);
        reap(child), show_blocked();
    }
    prove(stream());
}

static pthread_barrier_t started;

static void *wait_twice(void *unused) {
    pthread_barrier_wait(&started), pthread_barrier_wait(&started);
    pthread_exit(NULL);
}

static long mapped_mib(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%ld", &pages) == 1), fclose(file);
    return pages * getpagesize() >> 20;
}

/* glibc reserves 64 MiB for a thread that calls malloc or free, which `ulimit -v` counts. */
CASE(starting_a_thread_reserves_no_arena, STAYS | ALONE) {
    enum { THREADS = 8 };
    SELF {
        sigset_t all, before;
        pthread_t threads[THREADS];
        pthread_attr_t attributes;
        pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 1 << 18);
        pthread_barrier_init(&started, NULL, THREADS + 1);
        sigfillset(&all), OK(sigprocmask(SIG_BLOCK, &all, &before));
        long mapped = mapped_mib();
        for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], &attributes, wait_twice, NULL));
        pthread_barrier_wait(&started);
        SHOW(mapped_mib() - mapped < 256);
        pthread_barrier_wait(&started);
        for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
        OK(sigprocmask(SIG_SETMASK, &before, NULL));
    }
    prove(stream());
}

CASE(bad_pointers_with_faults_ignored, STARTS | ALONE) {
    tested = stream();
    deliver(tested, "unread");
    SELF {
        signal(SIGSEGV, SIG_IGN), signal(SIGBUS, SIG_IGN), show_action(SIGSEGV), raise(SIGSEGV);
        show_inherited("SigIgn"), try_bad_pointers(NULL), READ(read(tested, buffer, 60));
        pid_t child = fork();
        if (child == 0) OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0})), _exit(*(volatile char *)page(PROT_NONE));
        SHOW(WTERMSIG(reap(child)));
    }
    exchange(tested, 3);
}

CASE(a_fault_without_a_handler_is_fatal, STAYS) {
    for (int way = 0; subject && way < 4; way++) {
        pid_t child = fork();
        if (child == 0) {
            OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
            if (way < 2) *(volatile char *)(way ? truncated() : page(PROT_READ)) = 1;
            _exit(kill(getpid(), way == 2 ? SIGSEGV : SIGBUS));
        }
        SHOW(WTERMSIG(reap(child)));
    }
    prove(stream());
}

CASE(a_fault_is_fatal_where_sigaction_is_refused, STAYS) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigaction, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    pid_t child = subject ? fork() : -1;
    if (child == 0) {
        OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0})), OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
        OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(code), code}));
        _exit(*(volatile char *)page(PROT_NONE));
    }
    if (subject) SHOW(WTERMSIG(reap(child)));
    prove(stream());
}
