/* A library for inline.c's loader, which uses the socket through functions that it finds with RTLD_NEXT.
 * With -DWRAPS=name it also replaces that function. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>

enum { SOCKET = 50 };
typedef long call(long, void *, long, long);
static call *next_send, *next_recv;

/* A preloaded library's constructor runs before libxlio's. */
__attribute__((constructor)) static void find(void) {
    assert(!dlsym(RTLD_NEXT, "no_such_function"));
    next_send = dlsym(RTLD_NEXT, "send"), next_recv = dlsym(RTLD_NEXT, "recv");
    assert(!dlerror());
}

void finish(void) {
    char echo;
    for (int i = 0; i < 3000; i++)
        assert(next_send(SOCKET, "b", 1, 0) == 1 && next_recv(SOCKET, &echo, 1, 0) == 1 && echo == 'b');
}

#ifdef WRAPS
#define TEXT(name) #name
#define NEXT(name) ((call *)dlsym(RTLD_NEXT, TEXT(name)))
long WRAPS(long fd, void *data, long len, long flags) { return NEXT(WRAPS)(fd, data, len, flags); }
#endif
