/* A case is one function that two processes run in step: the subject, whose sockets are under
 * test, and its peer. Whatever either one shows must be the same as on the kernel. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum trait {
    /* Every case declares one of these four. */
    STAYS = 1 << 0,     /* The subject's sockets are accelerated, and none is handed back. */
    RETURNS = 1 << 1,   /* One is accelerated and then handed back. */
    STARTS = 1 << 2,    /* One is accelerated. What follows depends on the back end. */
    UNTOUCHED = 1 << 3, /* None is accelerated. */

    LATE = 1 << 4,          /* Also runs with sockets that are adopted after a few calls. */
    ALONE = 1 << 5,         /* Changes its process or its host for good. */
    VETH = 1 << 6,          /* Needs two hosts. */
    TWO_LINKS = 1 << 7,     /* Needs two hosts of its own, with veth0 and veth1. */
    LOSSY = 1 << 8,         /* Needs two hosts of its own, on a link that loses frames. */
    SETUID = 1 << 9,        /* Needs real root. */
    UDP = 1 << 10,          /* Has no TCP connection, so the same-host path does not apply. */
    LEAVES_LOCAL = 1 << 11, /* On the same-host path it only STARTS. */
    SAME_HOST = 1 << 12,    /* Runs only on the same-host path. */
    CAPTURES = 1 << 13,     /* The peer captures frames, which its own XDP program would hide. */
};

#define CASE(name, traits)                                                                         \
    static void case_##name(void);                                                                 \
    __attribute__((constructor)) static void enrol_##name(void) {                                  \
        _Static_assert((traits) & 15, "a case declares its path");                                 \
        enrol(__FILE__, #name, #traits, case_##name);                                              \
    }                                                                                              \
    static void case_##name(void)

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* main.c: taking turns, and the transcript. */

extern bool subject, loopback, same_host, late;
extern const char *interface;
extern char buffer[1 << 17];
/* The Unix socket between the sides. Descriptors after it are closed when a case ends. */
enum { LINE = 3, FIRST_FREE };

void enrol(const char *file, const char *name, const char *traits, void (*run)(void));
/* Waits for the other side, and returns the value that it brought. */
long swap(long value);
#define meet() ((void)swap(0))
/* A block that one side runs while the other waits. */
#define TURN(mine)                                                                                 \
    for (bool due_ = true; due_; due_ = false, meet())                                             \
        for (bool go_ = (mine); go_; go_ = false)
#define SELF TURN (subject)
#define PEER TURN (!subject)
/* Both sides call this when the subject is about to end, so that they meet no more. */
void part(void);
/* Restarts the time limit, which only ends a case that hangs. */
void renew_timeout(void);

void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Evidence for the runner, which is not compared. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
long show(const char *what, long result);
long show_read(const char *what, long result);
_Noreturn void fail(const char *file, int line, const char *what);
/* Shows a result, or its errno. */
#define SHOW(call) show(#call, (long)(call))
/* The same, with the text that the call left in `buffer`. */
#define READ(call) (memset(buffer, 0, 64), show_read(#call, (call)))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call)                                                                                   \
    ({                                                                                             \
        long ok_ = (call);                                                                         \
        if (ok_ < 0) fail(__FILE__, __LINE__, #call);                                              \
        ok_;                                                                                       \
    })
#define UNTIL(condition)                                                                           \
    while (!(condition)) usleep(200)

/* sockets.c: addresses, connected sockets, and proof of their path. */

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} address;
#define NAME(a) &(a).any, ((a).any.sa_family == AF_INET ? sizeof(a).v4 : sizeof(a).v6)
#define EACH_FAMILY(f) for (int f = AF_INET; f; f = f == AF_INET ? AF_INET6 : 0)

/* Each case's name picks these, so that the suite covers all four combinations. */
extern int family;
extern bool subject_accepts;

int fresh_port(void);
address parse(const char *ip, int port);
address of_side(bool of_subject, int family, int port);
address wildcard(int family, int port);
const char *ip_of(const address *a);
int port_of(const address *a);
int bound(int type, address local);
int connection(address listen_on, address connect_to, bool accepts);
/* A connection between the sides. Unless `late`, it has been shown to be accelerated. */
int stream(void);
/* Likewise for UDP. `other` becomes the other side's address. */
int datagrams(int family, bool connected);
extern address other;

int get(int fd, int level, int name);
void set(int fd, int level, int name, int value);
void set_timeout(int fd, int name, int milliseconds);
int queued(int fd, int request);
int tcp_state(int fd);
int events(int fd);
void await(int fd, int events);
void put(int fd, const char *text);
/* Returns once `text` is in the subject's receive queue. */
void deliver(int fd, const char *text);
void reset(int fd);
void keep_on_exec(int fd);
/* Moves a socket to the kernel for the moment. */
void hand_back(int fd);

/* Both sides exchange messages on a connected socket. */
void exchange(int fd, int rounds);
extern _Atomic long rounds_exchanged;
/* The same, counting the packets that the subject's kernel carries. */
long kernel_share(int fd);
/* The same, until a preloaded subject's kernel carries none. */
void settle(int fd);
/* The same, and the runner checks that they are few. */
void prove(int fd);
long kernel_count(const char *protocol, const char *column);

/* A stream whose every byte depends on its offset. */
void pattern(char *to, long offset, long len);
bool is_pattern(const char *bytes, long offset, long len);
void put_pattern(int fd, long offset, long len);
/* Reads and checks `len` bytes, or fewer if the stream ends. */
long get_pattern(int fd, long offset, long len);
/* Queues the pattern until a send would block, and says how much. */
long fill(int fd);

/* tasks.c: threads that block, and other processes. */

struct call {
    const char *name;
    long (*run)(int fd);
};
/* Every way to wait for input. The first READERS of them also take it. */
extern const struct call waits[10];
enum { READERS = 4 };
#define EACH_WAIT(w) for (const struct call *w = waits; w < waits + COUNT(waits); w++)

struct task {
    struct call call;
    int fd, error;
    long result;
    pthread_t thread;
    _Atomic int id;
};
/* Returns once the call sleeps on a new thread. */
void start(struct task *task, struct call call, int fd);
void until_asleep(int thread_id);
long finish(struct task *task);

int watch(int fd, unsigned events);
void change(int set, int operation, int fd, unsigned events);
/* The events of one epoll entry, or 0. */
int harvest(int set, int timeout);

int reap(pid_t child);
/* Runs a shell command on this side's host, without the library. */
void shell(const char *format, ...) __attribute__((format(printf, 1, 2)));
long status_field(const char *name);
void pass(int channel, int fd);
int take(int channel);

/* udp.c */

void send_to(int fd, const char *text, address to);
/* Receives one datagram, and shows it with its sender's address and its control messages. */
void show_datagram(int fd, size_t control_room);

/* generated.c */

/* A number below `limit` from a seeded sequence (SplitMix64). */
long draw(uint64_t *state, long limit);
