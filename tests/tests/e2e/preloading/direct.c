/* Talks to an echo server with XLIO_ADOPT_AFTER=200, so that most calls before the adoption are direct. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ADOPT_AFTER = 200 };

static struct sockaddr_in server = {.sin_family = AF_INET};
static int fd;
static _Atomic pid_t reader;

static int file_has(const char *path, const char *text) {
    char line[512];
    int has = 0;
    FILE *file = fopen(path, "r");
    while (!has && fgets(line, sizeof line, file)) has = strstr(line, text) != NULL;
    fclose(file);
    return has;
}

static int is_adopted(void) { return file_has("log", "path=packet"); }

/* Two calls each time. Every fifth send is of a kind that is never direct. */
static void exchange(int on, int times) {
    for (int i = 0; i < times; i++) {
        char out = i, in;
        struct iovec vector = {&out, 1};
        assert((i % 5 == 4 ? writev(on, &vector, 1) : i % 2 ? write(on, &out, 1) : send(on, &out, 1, 0)) == 1);
        assert((i % 2 ? read(on, &in, 1) : recv(on, &in, 1, 0)) == 1 && in == out);
    }
}

static int connected(int type) {
    int new = socket(AF_INET, type, 0);
    assert(connect(new, (void *)&server, sizeof server) == 0);
    return new;
}

static void *read_one(void *unused) {
    char byte;
    reader = gettid();
    assert(recv(fd, &byte, 1, 0) == 1);
    return unused;
}

static void await_reader(void) {
    char path[64];
    while (!reader) usleep(1000);
    sprintf(path, "/proc/self/task/%d/wchan", reader);
    while (!file_has(path, "wait_woken") && !file_has(path, "sk_wait_data")) usleep(1000);
}

/* Makes the socket due while the reader is blocked, and then lets that go on. */
static void call_past_reader(int unused) {
    (void)unused;
    for (int i = 0; i < 2 * ADOPT_AFTER; i++) assert(send(fd, "", 0, 0) == 0);
    assert(!is_adopted() && file_has("log", "waiting"));
    assert(send(fd, "x", 1, 0) == 1);
}

static void *interrupt_reader(void *unused) {
    await_reader();
    tgkill(getpid(), reader, SIGUSR1);
    return unused;
}

int main(int count, char **words) {
    assert(count == 4);
    const char *scenario = words[3];
    pthread_t thread;
    inet_pton(AF_INET, words[1], &server.sin_addr);
    server.sin_port = htons(atoi(words[2]));
    /* The server takes one connection at a time. */
    fd = connected(strcmp(scenario, "replace") ? SOCK_STREAM : SOCK_DGRAM);
    exchange(fd, 3);

    if (!strcmp(scenario, "count")) {
        exchange(fd, ADOPT_AFTER / 2 - 3);
        assert(!is_adopted());
        assert(send(fd, "", 0, 0) == 0 && is_adopted());
    } else if (!strcmp(scenario, "duplicate")) {
        fd = dup(fd);
    } else if (!strcmp(scenario, "replace")) {
        int other = connected(SOCK_STREAM);
        exchange(other, ADOPT_AFTER);
        assert(is_adopted() && dup2(other, fd) == fd);
    } else if (!strcmp(scenario, "fork")) {
        int status, closed[2];
        assert(pipe(closed) == 0);
        if (fork()) {
            close(fd);
            close(closed[1]);
            return wait(&status) < 0 || status != 0;
        }
        close(closed[1]);
        assert(read(closed[0], &status, 1) == 0);
    } else if (!strcmp(scenario, "thread")) {
        pthread_create(&thread, NULL, read_one, NULL);
        await_reader();
        call_past_reader(0);
        pthread_join(thread, NULL);
    } else {
        assert(!strcmp(scenario, "handler"));
        signal(SIGUSR1, call_past_reader);
        pthread_create(&thread, NULL, interrupt_reader, NULL);
        read_one(NULL);
        pthread_join(thread, NULL);
    }
    exchange(fd, 1000);
    assert(is_adopted());
}
