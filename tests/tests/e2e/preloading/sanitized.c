/* Makes 1,000 exchanges with argv[1] on each of two threads. */
#include <arpa/inet.h>
#include <assert.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static volatile sig_atomic_t signalled;
static void on_signal(int number) { signalled = number; }

static void *exchange(void *host) {
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(5201)};
    to.sin_addr.s_addr = inet_addr(host);
    int fd = socket(AF_INET, SOCK_STREAM, 0), *answer = malloc(sizeof *answer);
    assert(connect(fd, (struct sockaddr *)&to, sizeof to) == 0);
    for (int i = 0; i < 1000; i++) {
        assert(write(fd, &i, sizeof i) == sizeof i);
        assert(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) == 1);
        assert(read(fd, answer, sizeof *answer) == sizeof *answer && *answer == i);
    }
    free(answer), close(fd);
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t other;
    assert(count == 2);
    signal(SIGUSR1, on_signal), raise(SIGUSR1);
    assert(pthread_create(&other, NULL, exchange, arguments[1]) == 0);
    exchange(arguments[1]);
    return pthread_join(other, NULL) || signalled != SIGUSR1;
}
