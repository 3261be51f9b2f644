/* Addresses, connected sockets, and proof of their path. */
#include "case.h"

enum { WARM_UP = 6, PROOF = 24, MEETING_TRIES = 100 };

int family;
bool subject_accepts;
address other;
_Atomic long rounds_exchanged;

int fresh_port(void) {
    static int port = 10000;
    return port++;
}

address parse(const char *ip, int port) {
    address a = {0};
    a.any.sa_family = strchr(ip, ':') ? AF_INET6 : AF_INET;
    a.v4.sin_port = htons(port);
    void *bytes = a.any.sa_family == AF_INET ? (void *)&a.v4.sin_addr : &a.v6.sin6_addr;
    CHECK(inet_pton(a.any.sa_family, ip, bytes) == 1);
    return a;
}

address of_side(bool of_subject, int family, int port) {
    if (loopback) return parse(family == AF_INET ? "127.0.0.1" : "::1", port);
    if (family == AF_INET) return parse(of_subject ? "198.18.0.1" : "198.18.0.2", port);
    return parse(of_subject ? "fd00::1" : "fd00::2", port);
}

address wildcard(int family, int port) { return parse(family == AF_INET ? "0.0.0.0" : "::", port); }

const char *ip_of(const address *a) {
    static char text[INET6_ADDRSTRLEN];
    const void *bytes = a->any.sa_family == AF_INET ? (void *)&a->v4.sin_addr : &a->v6.sin6_addr;
    return inet_ntop(a->any.sa_family, bytes, text, sizeof text) ?: "none";
}

int port_of(const address *a) { return ntohs(a->v4.sin_port); }

int bound(int type, address local) {
    int fd = OK(socket(local.any.sa_family, type | SOCK_CLOEXEC, 0));
    OK(bind(fd, NAME(local)));
    return fd;
}

int connection(address listen_on, address connect_to, bool accepts) {
    int fd;
    if (accepts) {
        int listener = bound(SOCK_STREAM, listen_on);
        OK(listen(listener, 8));
        meet();
        fd = OK(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
        close(listener);
    } else {
        meet();
        fd = OK(socket(connect_to.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
        OK(connect(fd, NAME(connect_to)));
    }
    meet();
    return fd;
}

int stream(void) {
    address server = of_side(subject_accepts, family, fresh_port());
    int fd = connection(server, server, subject == subject_accepts);
    if (!late) prove(fd);
    return fd;
}

int datagrams(int family, bool connected) {
    int ports[2];
    for (int i = 0; i < 2; i++) ports[i] = fresh_port();
    int fd = bound(SOCK_DGRAM, wildcard(family, ports[subject]));
    other = of_side(!subject, family, ports[!subject]);
    if (connected) OK(connect(fd, NAME(other)));
    meet();
    if (!late) prove(fd);
    return fd;
}

int get(int fd, int level, int name) {
    int value = 0;
    socklen_t len = sizeof value;
    return getsockopt(fd, level, name, &value, &len) ?: value;
}

void set(int fd, int level, int name, int value) {
    OK(setsockopt(fd, level, name, &value, sizeof value));
}

void set_timeout(int fd, int name, int milliseconds) {
    struct timeval time = {milliseconds / 1000, milliseconds % 1000 * 1000};
    OK(setsockopt(fd, SOL_SOCKET, name, &time, sizeof time));
}

int queued(int fd, int request) {
    int len;
    return ioctl(fd, request, &len) ?: len;
}

int tcp_state(int fd) {
    struct tcp_info info;
    socklen_t len = sizeof info;
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &len) ?: info.tcpi_state;
}

int events(int fd) {
    struct pollfd entry = {fd, POLLIN | POLLOUT | POLLPRI | POLLRDHUP};
    OK(poll(&entry, 1, 0));
    return entry.revents;
}

void await(int fd, int events) {
    struct pollfd entry = {fd, events};
    do OK(poll(&entry, 1, -1));
    while (!(entry.revents & events));
}

void put(int fd, const char *text) { CHECK(write(fd, text, strlen(text)) == strlen(text)); }

void deliver(int fd, const char *text) {
    int before = queued(fd, FIONREAD);
    meet();
    PEER put(fd, text);
    SELF UNTIL(queued(fd, FIONREAD) == before + strlen(text));
}

void reset(int fd) {
    struct linger at_once = {1, 0};
    OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once));
    close(fd);
}

void keep_on_exec(int fd) { OK(fcntl(fd, F_SETFD, 0)); }

void hand_back(int fd) {
    int value = 1;
    CHECK(setsockopt(fd, SOL_SOCKET, 9999, &value, sizeof value) == -1 && errno == ENOPROTOOPT);
}

void exchange(int fd, int rounds) {
    address remote;
    bool named = getpeername(fd, &remote.any, &(socklen_t){sizeof remote}) != 0;
    rounds_exchanged += rounds;
    for (char round = 0, heard; round < rounds; round++) {
        if (!subject) CHECK(read(fd, &heard, 1) == 1 && heard == round);
        CHECK((named ? sendto(fd, &round, 1, 0, NAME(other)) : write(fd, &round, 1)) == 1);
        if (subject) CHECK(read(fd, &heard, 1) == 1 && heard == round);
    }
}

static void read_file(const char *path, char *text, size_t room) {
    int fd = OK(open(path, O_RDONLY | O_CLOEXEC)), len = 0;
    for (int got; (got = read(fd, text + len, room - 1 - len)) > 0;) len += got;
    text[len] = 0;
    close(fd);
}

long kernel_count(const char *protocol, const char *column) {
    char text[16384], label[64];
    if (!strcmp(protocol, "Udp6")) {
        read_file("/proc/thread-self/net/snmp6", text, sizeof text);
        sprintf(label, "Udp6%s", column);
        return atol(strstr(text, label) + strlen(label));
    }
    /* A line of names, then a line of values. */
    read_file("/proc/thread-self/net/snmp", text, sizeof text);
    sprintf(label, "\n%s:", protocol);
    char *name = strstr(text, label), *value = strstr(name + 1, label);
    while (strncmp(name, column, strlen(column))) {
        name = strchr(name, ' ') + 1;
        value = strchr(value, ' ') + 1;
    }
    return atol(value);
}

static long kernel_traffic(int fd) {
    if (!subject) return 0;
    if (get(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM) return kernel_count("Tcp", "OutSegs");
    long count = 0;
    for (int i = 0; i < 4; i++)
        count += kernel_count(i & 1 ? "Udp6" : "Udp", i & 2 ? "InDatagrams" : "OutDatagrams");
    return count;
}

long kernel_share(int fd) {
    exchange(fd, WARM_UP);
    long before = kernel_traffic(fd);
    exchange(fd, PROOF);
    return kernel_traffic(fd) - before;
}

void settle(int fd) {
    for (bool moved = false; !moved; usleep(200)) {
        moved = kernel_share(fd) < PROOF / 2 || !getenv("LD_PRELOAD");
        moved &= swap(moved);
    }
}

void prove(int fd) {
    bool is_stream = get(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM;
    long packets = kernel_share(fd);
    /* Ends that have missed each other try again after up to a thousand calls. */
    for (int i = 0; same_host && is_stream && i < MEETING_TRIES && swap(packets) + packets > 1; i++)
        packets = kernel_share(fd);
    if (subject) note("%s-bypass %ld %d", is_stream ? "tcp" : "udp", packets, PROOF);
    meet();
}

static char pattern_byte(unsigned long offset) { return (offset * 0x9e3779b97f4a7c15) >> 56; }

void pattern(char *to, long offset, long len) {
    for (long i = 0; i < len; i++) to[i] = pattern_byte(offset + i);
}

bool is_pattern(const char *bytes, long offset, long len) {
    for (long i = 0; i < len; i++)
        if (bytes[i] != pattern_byte(offset + i)) return false;
    return true;
}

void put_pattern(int fd, long offset, long len) {
    char *bytes = malloc(len);
    pattern(bytes, offset, len);
    CHECK(write(fd, bytes, len) == len);
    free(bytes);
}

long get_pattern(int fd, long offset, long len) {
    char bytes[65536];
    long done = 0;
    for (long got; done < len && (got = OK(read(fd, bytes, MIN(len - done, sizeof bytes))));
         done += got)
        CHECK(is_pattern(bytes, offset + done, got));
    return done;
}

long fill(int fd) {
    for (long done = 0, sent;; done += sent) {
        pattern(buffer, done, 32768);
        if ((sent = send(fd, buffer, 32768, MSG_DONTWAIT)) < 0) {
            CHECK(errno == EAGAIN);
            return done;
        }
    }
}
