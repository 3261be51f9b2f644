/* Every socket option, ioctl and control message, with ordinary and edge values. They are taken by
 * number, so those of newer headers are among them. */
#include "case.h"

#include <limits.h>

static const struct { int level, first, last; } RANGES[] = {
    {SOL_SOCKET, 1, 100}, {IPPROTO_TCP, 1, 60}, {IPPROTO_UDP, 1, 110}, {IPPROTO_IP, 1, 60}, {IPPROTO_IPV6, 1, 90},
};
static const int VALUES[] = {0, 1, 2, 255, 100000, -1, INT_MAX, 0};

#define EACH_NAME(level, name)                                                                     \
    for (int range_ = 0; range_ < COUNT(RANGES); range_++)                                         \
        for (int level = RANGES[range_].level, name = RANGES[range_].first;                        \
             name <= RANGES[range_].last; name++)

/* Whether two runs on the kernel would agree on its value. */
static bool is_repeatable(int level, int name) {
    enum { SO_MEMINFO_ = 55, SO_COOKIE_ = 57, SO_NETNS_COOKIE_ = 71, SO_PEERNAME_ = 28 };
    if (level == SOL_SOCKET)
        return name != SO_MEMINFO_ && name != SO_COOKIE_ && name != SO_NETNS_COOKIE_ &&
               name != SO_PEERNAME_ && name != SO_INCOMING_CPU && name != SO_INCOMING_NAPI_ID;
    if (level == IPPROTO_TCP)
        return name != TCP_INFO && name != TCP_CC_INFO && name != TCP_TIMESTAMP &&
               name != TCP_QUICKACK && name != TCP_WINDOW_CLAMP &&
               (name != TCP_MAXSEG || !loopback);
    return true;
}

static void show_value(int fd, int level, int name) {
    unsigned char value[24] = {0};
    char hex[2 * sizeof value + 1] = "";
    socklen_t len = sizeof value;
    if (getsockopt(fd, level, name, value, &len) < 0)
        return say("get %d %d: %s", level, name, strerror(errno));
    for (int i = 0; i < (int)MIN(len, sizeof value) && is_repeatable(level, name); i++)
        sprintf(hex + 2 * i, "%02x", value[i]);
    say("get %d %d: %s", level, name, hex);
}

static void show_result(const char *call, int level, int name, int value, long result) {
    say("%s %d %d to %d: %s", call, level, name, value, result < 0 ? strerror(errno) : "done");
}

static bool is_known(int type, int level, int name) {
    int fd = OK(socket(family, type, 0)), value = 0;
    bool known = setsockopt(fd, level, name, &value, sizeof value) == 0 ||
                 (errno != ENOPROTOOPT && errno != EOPNOTSUPP);
    return close(fd), known;
}

/* An option that only the kernel implements moves its socket there, so each gets a new one. */
static void set_every_option(int type) {
    EACH_NAME(level, name) {
        if (!is_known(type, level, name)) continue;
        int fd = type == SOCK_STREAM ? stream() : datagrams(family, true);
        /* An adopted connection has its own default. */
        if (level == IPPROTO_TCP && name == TCP_CONGESTION) OK(setsockopt(fd, level, name, "reno", 4));
        SELF {
            for (const int *value = VALUES; value < VALUES + COUNT(VALUES); value++) {
                /* As an int, and at the start of a structure. */
                int wide[8] = {*value};
                show_result("set", level, name, *value, setsockopt(fd, level, name, wide, sizeof(int)));
                if (level != SOL_SOCKET || (name != SO_ATTACH_FILTER && name != SO_ATTACH_REUSEPORT_CBPF))
                    show_result("set wide", level, name, *value, setsockopt(fd, level, name, wide, sizeof wide));
                show_value(fd, level, name);
            }
            show_result("set short", level, name, 1, setsockopt(fd, level, name, "\1", 1));
            close(fd);
        }
        PEER close(fd);
        renew_timeout();
    }
}

CASE(setting_tcp_options, RETURNS | ALONE) { set_every_option(SOCK_STREAM); }
CASE(setting_udp_options, RETURNS | ALONE | UDP) { set_every_option(SOCK_DGRAM); }

static void read_every_option(int fd) {
    /* The kernel tunes the buffers, and an adopted connection has its own default congestion control. */
    set(fd, SOL_SOCKET, SO_SNDBUF, 100000), set(fd, SOL_SOCKET, SO_RCVBUF, 100000);
    if (get(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM)
        OK(setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4));
    SELF EACH_NAME(level, name) {
        if (level != IPPROTO_TCP || name != TCP_ZEROCOPY_RECEIVE) show_value(fd, level, name);
    }
    prove(fd);
}

CASE(reading_tcp_options, STAYS) { read_every_option(stream()); }
CASE(reading_udp_options, STAYS | UDP) { read_every_option(datagrams(family, true)); }

static void ask_every_ioctl(int fd) {
    enum { SIOCGSTAMP_ = 0x8906, SIOCGSTAMPNS_ = 0x8907 };
    static const int REQUESTS[] = {FIONREAD, SIOCOUTQ, SIOCOUTQNSD, SIOCATMARK, FIOGETOWN, SIOCGPGRP,
                                   FIOQSIZE, TIOCGWINSZ, FIOCLEX, SIOCGSTAMP_, SIOCGSTAMPNS_};
    deliver(fd, "unread");
    SELF for (const int *request = REQUESTS; request < REQUESTS + COUNT(REQUESTS); request++) {
        long answer[8] = {0}, result = ioctl(fd, *request, answer);
        bool is_time = *request == SIOCGSTAMP_ || *request == SIOCGSTAMPNS_;
        show_result("ioctl", 0, *request, is_time ? 0 : answer[0], result);
    }
    SELF READ(read(fd, buffer, 64));
}

CASE(tcp_ioctls, STARTS) { ask_every_ioctl(stream()); }
CASE(udp_ioctls, STARTS | UDP) { ask_every_ioctl(datagrams(family, true)); }

/* Whatever a send with a control message reports as sent, arrives. */
static void send_every_control_message(int type) {
    for (int range = 0; range < COUNT(RANGES); range++) {
        int fd = type == SOCK_STREAM ? stream() : datagrams(family, true), level = RANGES[range].level;
        for (int name = RANGES[range].first; name <= RANGES[range].last; name++) {
            union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof(int))]; } control = {
                .header = {CMSG_LEN(sizeof(int)), level, name}};
            struct msghdr message = {.msg_iov = &(struct iovec){"x", 1}, .msg_iovlen = 1,
                                     .msg_control = &control, .msg_controllen = sizeof control};
            *(int *)CMSG_DATA(&control.header) = 4;
            long sent = subject ? sendmsg(fd, &message, 0) : 0;
            if (subject) show_result("send", level, name, 4, sent);
            if (swap(sent) == 1 && !subject) CHECK(read(fd, buffer, 1) == 1);
        }
        meet(), close(fd);
    }
}

CASE(tcp_control_messages, RETURNS | ALONE) { send_every_control_message(SOCK_STREAM); }
CASE(udp_control_messages, STARTS | ALONE | UDP) { send_every_control_message(SOCK_DGRAM); }
