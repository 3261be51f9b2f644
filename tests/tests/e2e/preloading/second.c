/* A second preloaded library, which reaches the kernel in each of the usual ways. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <sys/syscall.h>

long syscall(long, ...);
int __sigaction(int, void *, void *), __select(int, void *, void *, void *, void *);

#define BY_NUMBER(name)                                                                            \
    long name(long a, long b, long c, long d, long e) { return syscall(SYS_##name, a, b, c, d, e, 8); }

BY_NUMBER(close)
BY_NUMBER(dup)
BY_NUMBER(dup3)
BY_NUMBER(epoll_ctl)
BY_NUMBER(epoll_pwait)
BY_NUMBER(fcntl)
BY_NUMBER(ioctl)
BY_NUMBER(recvmmsg)
BY_NUMBER(sendmmsg)
BY_NUMBER(sendmsg)
BY_NUMBER(unshare)

int poll(void *set, long count, int timeout) {
    long limit[] = {timeout / 1000, timeout % 1000 * 1000000};
    return syscall(SYS_ppoll, set, count, timeout < 0 ? NULL : limit, NULL, 8);
}

int sigaction(int number, void *action, void *before) { return __sigaction(number, action, before); }

int select(int count, void *a, void *b, void *c, void *limit) { return __select(count, a, b, c, limit); }

void *dlvsym(void *handle, const char *name, const char *version) {
    return ((typeof(&dlvsym))dlsym(RTLD_NEXT, "dlvsym"))(handle, name, version);
}
