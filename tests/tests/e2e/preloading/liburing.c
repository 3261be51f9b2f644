/* Exchanges bytes with an echo server through the C library, and then through an io_uring. */
#include <arpa/inet.h>
#include <assert.h>
#include <liburing.h>

int main(int argc, char **argv) {
    assert(argc == 2);
    struct sockaddr_in server = {.sin_family = AF_INET, htons(5201), {inet_addr(argv[1])}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    char echo;
    assert(connect(fd, (struct sockaddr *)&server, sizeof server) == 0);
    for (int i = 0; i < 1000; i++) assert(send(fd, "a", 1, 0) == 1 && recv(fd, &echo, 1, 0) == 1);

    struct io_uring ring;
    struct io_uring_cqe *completion;
    assert(send(fd, "b", 1, 0) == 1 && io_uring_queue_init(1, &ring, 0) == 0);
    io_uring_prep_recv(io_uring_get_sqe(&ring), fd, &echo, 1, 0);
    assert(io_uring_submit(&ring) == 1 && io_uring_wait_cqe(&ring, &completion) == 0);
    assert(completion->res == 1 && echo == 'b');
}
