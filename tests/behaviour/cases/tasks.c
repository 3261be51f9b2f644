/* Threads that block, epoll sets, and other processes. */
#include "case.h"
#include <spawn.h>
#include <stdarg.h>
#include <sys/uio.h>

int watch(int fd, unsigned events) {
    int set = OK(epoll_create1(EPOLL_CLOEXEC));
    change(set, EPOLL_CTL_ADD, fd, events);
    return set;
}

void change(int set, int operation, int fd, unsigned events) {
    OK(epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.fd = fd}}));
}

int harvest(int set, int timeout) {
    struct epoll_event ready[4];
    int count = epoll_wait(set, ready, COUNT(ready), timeout);
    CHECK(count <= 1);
    return count == 1 ? (int)ready[0].events : count;
}

static long by_read(int fd) { return read(fd, buffer, 64); }
static long by_recvfrom(int fd) { return recvfrom(fd, buffer, 64, 0, NULL, NULL); }
static long by_readv(int fd) { return readv(fd, &(struct iovec){buffer, 64}, 1); }
static long by_recvmmsg(int fd) {
    struct mmsghdr message = {{.msg_iov = &(struct iovec){buffer, 64}, .msg_iovlen = 1}};
    return recvmmsg(fd, &message, 1, 0, NULL);
}
static long by_poll(int fd) { return poll(&(struct pollfd){fd, POLLIN}, 1, -1); }
static long by_ppoll(int fd) {
    return ppoll(&(struct pollfd){fd, POLLIN}, 1, NULL, &(sigset_t){0});
}
static long by_select(int fd) {
    fd_set set = {0};
    FD_SET(fd, &set);
    return select(fd + 1, &set, NULL, NULL, NULL);
}
static long by_pselect(int fd) {
    fd_set set = {0};
    FD_SET(fd, &set);
    return pselect(fd + 1, &set, NULL, NULL, NULL, &(sigset_t){0});
}
static long by_epoll(int fd) { return harvest(watch(fd, EPOLLIN), -1); }
static long by_epoll_pwait(int fd) {
    return epoll_pwait(watch(fd, EPOLLIN | EPOLLET), &(struct epoll_event){0}, 1, -1,
                       &(sigset_t){0});
}

const struct call waits[] = {
    {"read", by_read},        {"recvfrom", by_recvfrom},
    {"readv", by_readv},      {"recvmmsg", by_recvmmsg},
    {"poll", by_poll},        {"ppoll", by_ppoll},
    {"select", by_select},    {"pselect", by_pselect},
    {"epoll_wait", by_epoll}, {"epoll_pwait", by_epoll_pwait},
};

static void *run_task(void *argument) {
    struct task *task = argument;
    task->id = gettid();
    task->result = task->call.run(task->fd);
    task->error = errno;
    return NULL;
}

static void read_about(int thread_id, const char *name, char text[static 64]) {
    char path[64];
    sprintf(path, "/proc/%d/%s", thread_id, name);
    int fd = OK(open(path, O_RDONLY | O_CLOEXEC));
    text[OK(read(fd, text, 63))] = 0;
    close(fd);
}

/* A thread that waits for a lock, or for the keeper, has not reached its wait yet. */
static bool is_asleep(int thread_id) {
    char text[64];
    long number, operation;
    /* The library's own sleep is a plain private FUTEX_WAIT. Its locks use FUTEX_WAIT_BITSET. */
    read_about(thread_id, "syscall", text);
    if (sscanf(text, "%ld %*x %lx", &number, &operation) == 2 && number == SYS_futex)
        return operation == 128;
    read_about(thread_id, "wchan", text);
    const char *places[] = {"poll",           "select",       "wait_woken", "sk_wait",
                            "sk_stream_wait", "more_packets", "csk_accept"};
    for (int i = 0; i < COUNT(places); i++)
        if (strstr(text, places[i])) return true;
    return false;
}

void until_asleep(int thread_id) { UNTIL(is_asleep(thread_id)); }

void start(struct task *task, struct call call, int fd) {
    *task = (struct task){.call = call, .fd = fd};
    CHECK(pthread_create(&task->thread, NULL, run_task, task) == 0);
    UNTIL(task->id);
    until_asleep(task->id);
}

long finish(struct task *task) {
    void *value;
    CHECK(pthread_join(task->thread, &value) == 0);
    if (value == PTHREAD_CANCELED) return say("%s was cancelled", task->call.name), -1;
    errno = task->error;
    return show(task->call.name, task->result);
}

int reap(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

void shell(const char *format, ...) {
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    char *words[] = {"sh", "-ec", command, NULL},
         *environment[] = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin", NULL};
    pid_t child;
    CHECK(posix_spawn(&child, "/bin/sh", NULL, NULL, words, environment) == 0);
    CHECK(reap(child) == 0);
}

long status_field(const char *name) {
    char text[8192] = "";
    int fd = OK(open("/proc/self/status", O_RDONLY | O_CLOEXEC));
    OK(read(fd, text, sizeof text - 1));
    close(fd);
    return atol(strstr(text, name) + strlen(name));
}

struct rights {
    struct cmsghdr header;
    int fd;
};

void pass(int channel, int fd) {
    struct rights rights = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}, fd};
    OK(sendmsg(channel,
               &(struct msghdr){NULL, 0, &(struct iovec){"x", 1}, 1, &rights, sizeof rights}, 0));
}

int take(int channel) {
    struct rights rights = {.fd = -1};
    OK(recvmsg(channel,
               &(struct msghdr){NULL, 0, &(struct iovec){buffer, 1}, 1, &rights, sizeof rights},
               0));
    return OK(rights.fd);
}
