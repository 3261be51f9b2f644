/* Every way to a socket works, and no other file is ever taken for one. */
#include "case.h"
#include <aio.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <linux/aio_abi.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <wordexp.h>

extern ssize_t __read(int, void *, size_t), __write(int, const void *, size_t),
    __send(int, const void *, size_t, int);
extern int __close(int), __dup2(int, int), __fcntl(int, int, ...),
    __poll(struct pollfd *, nfds_t, int),
    __select(int, fd_set *, fd_set *, fd_set *, struct timeval *);
extern FILE *_IO_fdopen(int, const char *);

/* The subject sends `len` bytes somehow, after some that went the usual way. */
#define SENDS(len, how)                                                                            \
    do {                                                                                           \
        int fd = stream();                                                                         \
        SELF put(fd, "first "), how;                                                               \
        PEER READ(recv(fd, buffer, 6 + (len), MSG_WAITALL));                                       \
        exchange(fd, 10);                                                                          \
    } while (0)

static void print_to(FILE *file) { fputs("text", file), SHOW(fflush(file)); }

CASE(glibc_sends_for_itself, RETURNS) {
    SENDS(4, SHOW(__write(fd, "text", 4)));
    SENDS(4, SHOW(__send(fd, "text", 4, 0)));
    SENDS(4, SHOW(write(__fcntl(fd, F_DUPFD, 0), "text", 4)));
    SENDS(4, print_to(_IO_fdopen(fd, "w")));
    SENDS(8, SHOW(eventfd_write(fd, 0x4142434445464748)));
    SENDS(9, backtrace_symbols_fd((void *[]){(void *)0x1234}, 1, fd));
}

CASE(glibc_receives_for_itself, RETURNS) {
    int fd = stream();
    deliver(fd, "12345678");
    SELF READ(__read(fd, buffer, 60));
    fd = stream();
    deliver(fd, "12345678");
    SELF READ(eventfd_read(fd, (eventfd_t *)buffer));
}

CASE(second_names_that_stay_accelerated, STAYS) {
    int fd = stream();
    deliver(fd, "text");
    SELF {
        fd_set set = {};
        FD_SET(fd, &set);
        SHOW(__poll(&(struct pollfd){fd, POLLIN}, 1, -1));
        SHOW(__select(fd + 1, &set, NULL, NULL, NULL));
        READ(read(__dup2(fd, 200), buffer, 60));
        SHOW(__close(200)), SHOW(write(200, "x", 1));
    }
    prove(fd);
}

static void substitute_command(int fd) {
    OK(dup2(fd, 9));
    SHOW(wordexp("$(printf text >&9)", &(wordexp_t){}, 0));
}

CASE(wordexp_runs_a_shell, RETURNS | ALONE) { SENDS(4, substitute_command(fd)); }

static void posix_aio(int fd, bool listed) {
    struct aiocb request = {
        .aio_fildes = fd, .aio_buf = "text", .aio_nbytes = 4, .aio_lio_opcode = LIO_WRITE};
    SHOW(listed ? lio_listio(LIO_NOWAIT, (struct aiocb *[]){NULL, &request}, 2, NULL)
                : aio_write(&request));
    UNTIL(aio_error(&request) != EINPROGRESS);
    SHOW(aio_return(&request));
}

static void linux_aio(int fd) {
    aio_context_t context = 0;
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_PWRITE,
                           .aio_fildes = fd,
                           .aio_buf = (long)"text",
                           .aio_nbytes = 4};
    struct io_event event;
    OK(syscall(SYS_io_setup, 1, &context));
    SHOW(syscall(SYS_io_submit, context, 1, (struct iocb *[]){&request}));
    SHOW(syscall(SYS_io_getevents, context, 1, 1, &event, NULL)), SHOW(event.res);
}

CASE(asynchronous_io, RETURNS | ALONE) {
    SENDS(4, posix_aio(fd, false));
    SENDS(4, posix_aio(fd, true));
    SENDS(4, linux_aio(fd));
}

CASE(looked_up_in_the_c_librarys_handle, STAYS) {
    int fd = stream();
    void *library = dlopen("libc.so.6", RTLD_NOW);
    deliver(fd, "text");
    SELF {
        READ(((typeof(&recv))dlsym(library, "recv"))(fd, buffer, 60, 0));
        SHOW(((typeof(&write))dlsym(library, "write"))(fd, "answer", 6));
        SHOW(dlsym(library, "getppid") == getppid), SHOW(dlerror() == NULL);
        SHOW(dlsym(library, "xlio_init") == NULL), SHOW(dlerror() == NULL);
        /* Only a lookup that knows its caller finds the definition after the program. */
        SHOW(dlsym(RTLD_NEXT, "write") == write);
    }
    PEER READ(recv(fd, buffer, 6, MSG_WAITALL));
    prove(fd);
}

/* The bytes that are written to a new file must be in it. */
static void is_a_file(int file) {
    struct stat status;
    SHOW(write(file, "private", 7)), fstat(file, &status), SHOW(status.st_size);
}

CASE(dup2_under_a_stream, RETURNS) {
    int fd = stream();
    SELF {
        FILE *file = fopen("/dev/null", "w");
        int number = OK(dup2(fd, fileno(file)));
        fputs("logged", file), SHOW(fclose(file));
        CHECK(memfd_create("file", 0) == number);
        is_a_file(number);
    }
    PEER READ(recv(fd, buffer, 6, MSG_WAITALL));
    exchange(fd, 10);
}

/* A system call that no preloaded library can see. */
static long unseen(long number, long a, long b, long c) {
    /* An inline one would keep every case on the kernel, so the C library's own dlsym finds this. */
    void *library = dlopen("libc.so.6", RTLD_NOW);
    typeof(&dlsym) find = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5") ?: dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
    return ((typeof(&syscall))find(library, "syscall"))(number, a, b, c);
}

static int pair[2], spare_file;
static int by_open(void) { return open("/tmp", O_TMPFILE | O_RDWR, 0600); }
static int by_openat(void) { return openat(AT_FDCWD, "/tmp", O_TMPFILE | O_RDWR, 0600); }
static int by_tmpfile(void) { return fileno(tmpfile()); }
static int by_memfd(void) { return memfd_create("file", 0); }
static int by_syscall(void) { return syscall(SYS_memfd_create, "file", 0); }
static int by_dup(void) { return dup(spare_file); }
static int by_fcntl(void) { return fcntl(spare_file, F_DUPFD, 0); }
static int by_passing(void) { return pass(pair[0], spare_file), take(pair[1]); }

CASE(number_reused_after_an_unseen_close, STARTS | ALONE) {
    int (*const ways[])(void) = {by_open, by_openat, by_memfd,   by_syscall,
                                 by_dup,  by_fcntl,  by_passing, by_tmpfile};
    spare_file = OK(memfd_create("spare", 0));
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    for (int i = 0; i < COUNT(ways); i++) {
        int fd = stream();
        SELF {
            for (int filler; (filler = dup(spare_file)) < fd || close(filler);) {}
            unseen(SYS_close, fd, 0, 0);
            CHECK(ways[i]() == fd);
            is_a_file(fd);
        }
        PEER SHOW(read(fd, buffer, 60) > 0);
    }
}

static void *use_everything(void *argument) {
    int port = fresh_port();
    address ends[] = {of_side(false, family, port), of_side(true, family, port + loopback)};
    int fd = connection(ends[0], ends[0], !subject), set = watch(fd, EPOLLIN);
    int udp = bound(SOCK_DGRAM, ends[subject]);
    OK(connect(udp, NAME(ends[!subject])));
    meet();
    deliver(fd, "text");
    SELF SHOW(harvest(set, -1)), SHOW(events(fd)), READ(read(fd, buffer, 60));
    exchange(udp, 100);
    OK(setsockopt(udp, SOL_SOCKET, SO_RCVBUF, &(int){1 << 16}, sizeof(int)));
    hand_back(fd), hand_back(udp);
    exchange(fd, 100), exchange(udp, 100);
    SELF {
        pid_t child = fork();
        if (!child) _exit(0);
        SHOW(reap(child)), SHOW(unshare(CLONE_SYSVSEM)), SHOW(chroot("/"));
    }
    exchange(fd, 100);
    close(fd), close(udp);
    return argument;
}

CASE(smallest_thread_stack, STARTS | ALONE) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    CHECK(!pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN));
    CHECK(!pthread_create(&thread, &attributes, use_everything, NULL));
    pthread_join(thread, NULL);
}
