/* What only the kernel implements hands the socket back, and then works. */
#include "case.h"
#include <linux/errqueue.h>
#include <linux/io_uring.h>
#include <linux/net_tstamp.h>
#include <sys/sendfile.h>

/* A connection with something unread, which has to survive the move. */
static int in_use(void) {
    int fd = stream();
    deliver(fd, "unread\n");
    return fd;
}

static void still_works(int fd) {
    SELF READ(read(fd, buffer, 60));
    exchange(fd, 10);
}

CASE(stdio_on_a_socket, RETURNS) {
    int fd = in_use();
    SELF {
        FILE *file = fdopen(fd, "r+");
        say("%s", fgets(buffer, 60, file));
        fprintf(file, "printed %d", 42);
        SHOW(fclose(file));
        CHECK(open("/dev/null", O_RDONLY) <= fd);
    }
    PEER READ(recv(fd, buffer, 60, MSG_WAITALL));
}

CASE(dprintf_on_a_socket, RETURNS) {
    int fd = in_use();
    SELF SHOW(dprintf(fd, "%d %s %.1f %d %d %d", 1, "two", 3.0, 4, 5, 6));
    PEER READ(recv(fd, buffer, 15, MSG_WAITALL));
    still_works(fd);
}

CASE(standard_input, RETURNS | ALONE) {
    int fd = in_use();
    SELF dup2(fd, 0), say("%s", fgets(buffer, 60, stdin));
    exchange(fd, 10);
}

CASE(splice_both_ways, RETURNS) {
    int fd = in_use(), ends[2];
    OK(pipe(ends));
    SELF
        SHOW(splice(fd, NULL, ends[1], NULL, 60, 0)), SHOW(splice(ends[0], NULL, fd, NULL, 60, 0));
    PEER READ(recv(fd, buffer, 7, MSG_WAITALL));
    exchange(fd, 10);
}

CASE(urgent_data_sent, RETURNS) {
    int fd = stream();
    SELF SHOW(send(fd, "ab!", 3, MSG_OOB));
    PEER await(fd, POLLPRI), READ(recv(fd, buffer, 1, MSG_OOB)), READ(read(fd, buffer, 9));
    exchange(fd, 10);
}

CASE(urgent_data_received, RETURNS) {
    int fd = in_use();
    PEER SHOW(send(fd, "ab!", 3, MSG_OOB));
    SELF
        await(fd, POLLPRI), READ(recv(fd, buffer, 1, MSG_OOB)), READ(read(fd, buffer, 60)),
            SHOW(sockatmark(fd));
    exchange(fd, 10);
}

static long read_all_of_60(int fd) { return recv(fd, buffer, 60, MSG_WAITALL); }

static struct task blocked;

/* A connection on which `call` sleeps, with "ab" there to read. */
static int stream_in(struct call call) {
    int fd = stream();
    deliver(fd, "ab");
    SELF start(&blocked, call, fd);
    return fd;
}

/* The same, after the call has gone on to the kernel. */
static int stream_moved_in(struct call call) {
    int fd = stream_in(call);
    SELF set(fd, SOL_SOCKET, SO_ZEROCOPY, 1), usleep(20000), until_asleep(blocked.id);
    return fd;
}

static void urgent_mark_ends_it(int fd) {
    PEER SHOW(send(fd, "!", 1, MSG_OOB));
    /* Linux ends the read only once there is something after the mark, or SIGURG. */
    SELF await(fd, POLLPRI);
    PEER put(fd, "c");
    SELF SHOW(finish(&blocked)), READ(recv(fd, buffer, 1, MSG_OOB)), READ(read(fd, buffer, 60));
    exchange(fd, 10);
}

CASE(urgent_mark_ends_a_waitall, RETURNS) {
    urgent_mark_ends_it(stream_in((struct call){"recv", read_all_of_60}));
}

CASE(urgent_mark_ends_a_waitall_that_changed_path, RETURNS) {
    urgent_mark_ends_it(stream_moved_in((struct call){"recv", read_all_of_60}));
}

CASE(a_reset_outlasts_a_waitall_that_changed_path, RETURNS) {
    int fd = stream_moved_in((struct call){"recv", read_all_of_60});
    PEER reset(fd);
    SELF SHOW(finish(&blocked)), READ(read(fd, buffer, 60));
}

static long write_more_than_fits(int fd) {
    static char more[1 << 25];
    long sent = send(fd, more, sizeof more, MSG_NOSIGNAL);
    return sent > 0 && sent < (long)sizeof more;
}

CASE(a_reset_outlasts_a_write_that_changed_path, RETURNS) {
    int fd = stream_moved_in((struct call){"send", write_more_than_fits});
    PEER reset(fd);
    SELF SHOW(finish(&blocked)), SHOW(send(fd, "a", 1, MSG_NOSIGNAL));
}

/* Takes the number from under a call that has changed path. */
static void leaves_the_next_owner_alone(struct call call) {
    int fd = stream_moved_in(call), ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
    put(ends[1], "theirs");
    SELF OK(dup2(ends[0], fd));
    PEER reset(fd);
    SELF SHOW(finish(&blocked)), SHOW(queued(ends[0], FIONREAD)), SHOW(queued(ends[1], FIONREAD));
}

CASE(a_write_that_changed_path_keeps_to_its_socket, RETURNS) {
    leaves_the_next_owner_alone((struct call){"send", write_more_than_fits});
}

CASE(a_waitall_that_changed_path_keeps_to_its_socket, RETURNS) {
    leaves_the_next_owner_alone((struct call){"recv", read_all_of_60});
}

enum { MUCH = 12 << 20 };
static char much[MUCH];

static long write_much(int fd) { return pattern(much, 0, MUCH), write(fd, much, MUCH); }

static long send_large_file(int fd) {
    int file = OK(memfd_create("large", 0));
    CHECK(write_much(file) == MUCH);
    return sendfile(fd, file, &(off_t){0}, MUCH);
}

/* Another file gets the number of a socket that has nothing unread. */
static void close_under_call(int fd) {
    SELF OK(dup2(OK(open("/dev/null", O_PATH)), fd)), usleep(20000);
}

static void write_outlives_close(struct call call, bool moves, bool has_error_queue) {
    int fd = stream();
    SELF {
        start(&blocked, call, fd);
        if (moves) set(fd, SOL_SOCKET, SO_ZEROCOPY, 1), usleep(20000);
        /* A timestamp for each acknowledgment. */
        int stamps = SOF_TIMESTAMPING_TX_ACK | SOF_TIMESTAMPING_SOFTWARE;
        if (has_error_queue) set(fd, SOL_SOCKET, SO_TIMESTAMPING, stamps);
    }
    close_under_call(fd);
    PEER SHOW(get_pattern(fd, 0, MUCH + 1));
    SELF SHOW(finish(&blocked));
}

CASE(a_write_that_changed_path_outlives_a_close, RETURNS) {
    write_outlives_close((struct call){"write", write_much}, true, false);
    write_outlives_close((struct call){"write", write_much}, true, true);
}

CASE(sendfile_outlives_a_close, RETURNS) {
    write_outlives_close((struct call){"sendfile", send_large_file}, false, false);
    write_outlives_close((struct call){"sendfile", send_large_file}, true, false);
}

CASE(a_waitall_that_changed_path_outlives_a_close, RETURNS) {
    int fd = stream_moved_in((struct call){"recv", read_all_of_60});
    close_under_call(fd);
    PEER put_pattern(fd, 0, 58);
    SELF SHOW(finish(&blocked));
    PEER READ(read(fd, buffer, 1));
}

static long read_all_of_50_and_10(int fd) {
    struct iovec pieces[] = {{buffer, 50}, {buffer + 50, 10}};
    return recvmsg(fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2}, MSG_WAITALL);
}

CASE(a_waitall_that_changed_path_ends_below_the_low_water_mark, RETURNS) {
    int fd = stream_moved_in((struct call){"recvmsg", read_all_of_50_and_10});
    SELF set(fd, SOL_SOCKET, SO_RCVLOWAT, 32);
    PEER put_pattern(fd, 0, 58);
    SELF SHOW(finish(&blocked));
}

CASE(urgent_data_reaches_epoll, RETURNS) {
    int fd = stream(), set = subject ? watch(fd, EPOLLPRI) : -1;
    PEER SHOW(send(fd, "!", 1, MSG_OOB));
    SELF SHOW(harvest(set, -1)), READ(recv(fd, buffer, 1, MSG_OOB));
    exchange(fd, 10);
}

CASE(error_queue, RETURNS) {
    int fd = in_use();
    SELF set(fd, SOL_SOCKET, SO_ZEROCOPY, 1), SHOW(send(fd, "zero", 4, MSG_ZEROCOPY));
    PEER READ(read(fd, buffer, 9));
    SELF {
        struct msghdr message = {.msg_control = buffer, .msg_controllen = 256};
        await(fd, POLLERR);
        SHOW(recvmsg(fd, &message, MSG_ERRQUEUE));
        SHOW(((struct sock_extended_err *)CMSG_DATA(CMSG_FIRSTHDR(&message)))->ee_origin);
    }
    still_works(fd);
}

CASE(kernel_tls, RETURNS) {
    int fd = in_use();
    SELF SHOW(setsockopt(fd, IPPROTO_TCP, TCP_ULP, "tls", 3));
    still_works(fd);
}

CASE(unknown_option, RETURNS) {
    int fd = in_use();
    SELF
        set(fd, IPPROTO_TCP, TCP_THIN_LINEAR_TIMEOUTS, 1),
            SHOW(get(fd, IPPROTO_TCP, TCP_THIN_LINEAR_TIMEOUTS));
    still_works(fd);
}

CASE(refused_option_is_passing, RETURNS) {
    int fd = in_use();
    SELF hand_back(fd);
    still_works(fd);
    prove(fd);
}

CASE(hand_back_with_full_queues, RETURNS | LATE) {
    int fd = stream();
    long theirs = swap(fill(fd));
    SELF hand_back(fd);
    SHOW(get_pattern(fd, 0, theirs) == theirs);
    prove(fd);
}

CASE(signal_driven_io, RETURNS) {
    int fd = stream();
    sigset_t io = {0};
    sigaddset(&io, SIGIO);
    SELF
        sigprocmask(SIG_BLOCK, &io, NULL), fcntl(fd, F_SETOWN, getpid()),
            fcntl(fd, F_SETFL, O_ASYNC);
    PEER put(fd, "x");
    SELF
        SHOW(sigwaitinfo(&io, NULL)), fcntl(fd, F_SETFL, 0), signal(SIGIO, SIG_IGN),
            sigprocmask(SIG_UNBLOCK, &io, NULL);
    still_works(fd);
}

CASE(raw_system_calls, RETURNS) {
    int fd = in_use();
    SELF READ(syscall(SYS_read, fd, buffer, 3)), SHOW(syscall(SYS_write, fd, "raw", 3));
    PEER READ(read(fd, buffer, 9));
    still_works(fd);
}

CASE(io_uring, RETURNS | ALONE) {
    int fd = in_use();
    SELF {
        struct io_uring_params p = {0};
        int ring = syscall(SYS_io_uring_setup, 1, &p);
        /* Many machines turn io_uring off; asking for it is enough to hand the socket back. */
        if (SHOW(ring >= 0)) {
            char *queues =
                mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
            struct io_uring_sqe *entry =
                mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
            *entry = (struct io_uring_sqe){
                .opcode = IORING_OP_RECV, .fd = fd, .addr = (long)buffer, .len = 3};
            *(unsigned *)(queues + p.sq_off.tail) = 1;
            SHOW(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0));
            say("%d %.3s", ((struct io_uring_cqe *)(queues + p.cq_off.cqes))->res, buffer);
        }
    }
    still_works(fd);
}

CASE(segment_size_outlives_hand_back, RETURNS | LATE | VETH) {
    EACH_FAMILY (f)
        for (int accepts = 0; accepts < 2; accepts++) {
            family = f, subject_accepts = accepts;
            int fd = stream();
            exchange(fd, 4);
            SELF
                set(fd, IPPROTO_TCP, TCP_THIN_LINEAR_TIMEOUTS, 1),
                    SHOW(get(fd, IPPROTO_TCP, TCP_MAXSEG));
            exchange(fd, 4);
            SHOW(get(fd, IPPROTO_TCP, TCP_MAXSEG));
        }
}
