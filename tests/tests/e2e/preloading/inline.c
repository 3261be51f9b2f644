/* Exchanges bytes with an echo server through the C library, and then by inline system calls.
 * Built with -DPLUGIN it is a library with those calls, which a build with -DLOADER loads in between. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SOCKET = 50 };

#ifdef __x86_64__
#define INLINE(number, a, b, c)                                                                    \
    ({                                                                                             \
        long result;                                                                               \
        asm volatile("syscall"                                                                     \
                     : "=a"(result)                                                                \
                     : "a"((long)(number)), "D"((long)(a)), "S"((long)(b)), "d"((long)(c))         \
                     : "rcx", "r11", "memory");                                                    \
        result;                                                                                    \
    })
#else
#define INLINE(number, a, b, c)                                                                    \
    ({                                                                                             \
        register long x8 asm("x8") = number, x0 asm("x0") = a, x1 asm("x1") = (long)(b),           \
                         x2 asm("x2") = c;                                                         \
        asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");                   \
        x0;                                                                                        \
    })
#endif

#ifdef LARGE
/* The linker puts this section before all other code. */
asm(".pushsection .text.unlikely, \"ax\"; .fill 32 << 20, 1, 0; .popsection");
#endif

#ifdef SPARE_PAGES
asm(".pushsection .text; .globl spare_pages; spare_pages: .fill 2 << 16, 1, 0; .popsection");
#endif

#if defined HARMLESS
void finish(void) { assert(INLINE(SYS_getpid, 0, 0, 0) > 0 && INLINE(SYS_write, 2, "", 0) == 0); }
#elif !defined LOADER
#ifdef CONSTRUCTOR
__attribute__((constructor))
#endif
void finish(void) {
    char echo[3];
    assert(write(SOCKET, "a", 1) == 1 && INLINE(SYS_write, SOCKET, "b", 1) == 1);
    assert(write(SOCKET, "c", 1) == 1 && INLINE(SYS_read, SOCKET, echo, 1) == 1);
    assert(recv(SOCKET, echo + 1, 2, MSG_WAITALL) == 2 && !memcmp(echo, "abc", 3));
    /* Another file takes the socket's number. */
    struct stat status;
    assert(INLINE(SYS_dup3, INLINE(SYS_memfd_create, "file", 0, 0), SOCKET, 0) == SOCKET);
    assert(write(SOCKET, "private", 7) == 7 && !fstat(SOCKET, &status) && status.st_size == 7);
}
#endif

#ifndef PLUGIN
static void ping(void) {
    char echo;
    for (int i = 0; i < 3000; i++) assert(write(SOCKET, "a", 1) == 1 && read(SOCKET, &echo, 1) == 1);
}

static void exchange(const char *ip) {
    struct sockaddr_in server = {.sin_family = AF_INET, htons(5201), {inet_addr(ip)}};
    assert(dup2(socket(AF_INET, SOCK_STREAM, 0), SOCKET) == SOCKET);
    assert(connect(SOCKET, (struct sockaddr *)&server, sizeof server) == 0);
    ping();
}

int main(int argc, char **argv) {
    assert(argc >= 2);
#ifdef LARGE
    /* Each child prints how many bytes it has read from files, and how many kB of them are resident. */
    for (int status, children = 0; children < 2; children++) {
        if (fork()) {
            assert(wait(&status) > 0 && status == 0);
            continue;
        }
        exchange(argv[1]);
        return system("echo $(awk '/^rchar|^RssFile/ { print $2 }' /proc/$PPID/io /proc/$PPID/status)");
    }
#elif defined LOADER
    exchange(argv[1]);
    void *plugin = dlopen(argv[2], RTLD_NOW | LOADER);
    assert(plugin);
    if (argc == 4) ((void (*)(void))dlsym(plugin, argv[3]))();
#ifdef GOES_ON
    ping();
#endif
#else
    exchange(argv[1]), finish();
#endif
}
#endif
