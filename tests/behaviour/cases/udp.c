/* Unicast and broadcast datagrams. */
#include "case.h"
#include <linux/errqueue.h>

void send_to(int fd, const char *text, address to) {
    CHECK(sendto(fd, text, strlen(text), 0, NAME(to)) == strlen(text));
}

static void show_control(struct cmsghdr *header) {
    unsigned char *data = CMSG_DATA(header);
    int len = header->cmsg_len - CMSG_LEN(0);
    char text[128] = "";
    if (header->cmsg_level == SOL_SOCKET && header->cmsg_type != SO_TIMESTAMPING &&
        len == sizeof(struct timespec)) {
        strcpy(text, labs(*(long *)data - time(NULL)) < 600 ? "now" : "another time");
    } else if (header->cmsg_level == SOL_SOCKET && header->cmsg_type == SO_TIMESTAMPING) {
        for (long *seconds = (long *)data; (char *)(seconds + 2) <= (char *)data + len; seconds += 2)
            strcat(text, !*seconds ? "none " : labs(*seconds - time(NULL)) < 600 ? "now " : "other ");
    } else {
        for (int i = 0; i < MIN(len, 40); i++) sprintf(text + 2 * i, "%02x", data[i]);
    }
    say("  control %d/%d: %s", header->cmsg_level, header->cmsg_type, text);
}

void show_datagram(int fd, size_t control_room) {
    address from;
    long control[64];
    struct msghdr message = {&from, sizeof from, &(struct iovec){buffer, 60},
                             1,     control,     control_room};
    if (READ(recvmsg(fd, &message, 0)) < 0) return;
    say("  from %s, name %d, control %zu, flags %#x", ip_of(&from), message.msg_namelen,
        message.msg_controllen, message.msg_flags);
    for (struct cmsghdr *header = CMSG_FIRSTHDR(&message); header;
         header = CMSG_NXTHDR(&message, header))
        show_control(header);
}

static void send_with(int fd, int len, int level, int type, const void *value, size_t value_len) {
    long control[8] = {0};
    struct msghdr message = {NAME(other), &(struct iovec){buffer, len}, 1, control,
                             CMSG_SPACE(value_len)};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(value_len), level, type};
    memcpy(CMSG_DATA((struct cmsghdr *)control), value, value_len);
    SHOW(sendmsg(fd, &message, 0));
}

CASE(datagram_boundaries, STAYS | UDP | LATE) {
    EACH_FAMILY (f)
        for (int connected = 0; connected < 2; connected++) {
            int fd = datagrams(f, connected);
            const char *texts[] = {"first", "", "third one", "fourth", "fifth"};
            PEER
                for (int i = 0; i < COUNT(texts); i++) send_to(fd, texts[i], other);
            SELF {
                READ(recv(fd, buffer, 2, MSG_PEEK)), SHOW(queued(fd, FIONREAD)), SHOW(events(fd));
                show_datagram(fd, 0), show_datagram(fd, 0);
                READ(recv(fd, buffer, 3, MSG_PEEK | MSG_TRUNC));
                struct msghdr message = {buffer + 64, 4, &(struct iovec){buffer, 3}, 1};
                READ(recvmsg(fd, &message, 0)), SHOW(message.msg_flags), SHOW(message.msg_namelen);
                READ(recv(fd, buffer, 0, 0));
                READ(recv(fd, buffer, 60, MSG_WAITALL));
                READ(recv(fd, buffer, 60, MSG_DONTWAIT)), SHOW(events(fd));
                SHOW(write(fd, "", 0));
            }
            PEER
                if (connected) SHOW(read(fd, buffer, 9));
            prove(fd);
        }
}

CASE(datagram_errors, STAYS | UDP) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, false);
        address no_port = other, no_route = parse(f == AF_INET ? "198.19.9.9" : "fd00:99::9", 9);
        no_port.v4.sin_port = 0;
        SELF
            for (int i = 0; i < 3; i++) {
                SHOW(sendto(fd, buffer, f == AF_INET ? 65508 : 65528, 0, NAME(other)));
                SHOW(sendto(fd, "x", 1, 0, &other.any, 8));
                SHOW(sendto(fd, "x", 1, 0, NAME(no_port)));
                SHOW(sendto(fd, "x", 1, 0, NAME(no_route)));
                SHOW(send(fd, "x", 1, 0));
            }
        SELF
            set_timeout(fd, SO_RCVTIMEO, 5), SHOW(read(fd, buffer, 1)),
                set_timeout(fd, SO_RCVTIMEO, 0);
        prove(fd);
    }
}

CASE(fragments, STAYS | UDP) {
    const int sizes[] = {1452, 1453, 1472, 1473, 2960, 9001, 32768, 65507};
    EACH_FAMILY (f) {
        int fd = datagrams(f, true);
        for (int i = 0; i < COUNT(sizes); i++)
            for (int sender = 0; sender < 2; sender++) {
                TURN (subject == sender) put_pattern(fd, i, sizes[i]);
                TURN (subject != sender)
                    CHECK(is_pattern(buffer, i, SHOW(read(fd, buffer, sizeof buffer))));
            }
        prove(fd);
    }
}

CASE(dont_fragment, STAYS | UDP | VETH) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, true), most = f == AF_INET ? 1472 : 1452;
        if (f == AF_INET)
            set(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
        else
            set(fd, IPPROTO_IPV6, IPV6_DONTFRAG, 1);
        SELF SHOW(write(fd, buffer, most + 1)), SHOW(write(fd, buffer, most));
        PEER SHOW(read(fd, buffer, sizeof buffer));
        prove(fd);
    }
}

CASE(port_unreachable, STAYS | UDP) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, true);
        struct task task;
        PEER close(fd);
        SELF {
            put(fd, "x"), await(fd, POLLERR), SHOW(read(fd, buffer, 1)), SHOW(events(fd));
            put(fd, "x"), await(fd, POLLERR), SHOW(get(fd, SOL_SOCKET, SO_ERROR));
            /* A send looks for an error at most once in 100 microseconds. */
            put(fd, "x"), await(fd, POLLERR), usleep(200), SHOW(write(fd, "x", 1));
            start(&task, waits[0], fd), put(fd, "x"), finish(&task);
        }
    }
}

CASE(icmp_error_queue, STAYS | UDP) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, false);
        PEER close(fd);
        SELF {
            set(fd, f == AF_INET ? IPPROTO_IP : IPPROTO_IPV6,
                f == AF_INET ? IP_RECVERR : IPV6_RECVERR, 1);
            send_to(fd, "lost", other);
            SHOW(harvest(watch(fd, EPOLLIN), -1));
            long control[32];
            struct msghdr message = {NULL, 0,       &(struct iovec){buffer, 60},
                                     1,    control, sizeof control};
            READ(recvmsg(fd, &message, MSG_ERRQUEUE));
            struct sock_extended_err *error = (void *)CMSG_DATA(CMSG_FIRSTHDR(&message));
            say("errno %d, origin %d, type %d, code %d", error->ee_errno, error->ee_origin,
                error->ee_type, error->ee_code);
            SHOW(events(fd));
            send_to(fd, "lost", other), await(fd, POLLERR), usleep(200);
            SHOW(sendto(fd, "x", 1, 0, NAME(other)));
        }
    }
}

CASE(message_batches, STAYS | UDP | LATE) {
    int fd = datagrams(family, false);
    struct iovec pieces[8];
    struct mmsghdr batch[8];
    for (int sender = 0; sender < 2; sender++) {
        for (int i = 0; i < 8; i++) {
            pieces[i] = (struct iovec){buffer + 100 * i, subject == sender ? 10 + i : 100};
            batch[i] =
                (struct mmsghdr){{subject == sender ? &other : NULL, sizeof other, &pieces[i], 1}};
        }
        TURN (subject == sender)
            batch[6].msg_hdr.msg_namelen = 3, SHOW(sendmmsg(fd, batch, 8, 0)),
            SHOW(batch[5].msg_len);
        TURN (subject != sender) {
            SHOW(recvmmsg(fd, batch, 4, 0, NULL));
            SHOW(recvmmsg(fd, batch + 4, 4, 0, &(struct timespec){0}));
            SHOW(recvmmsg(fd, batch + 5, 3, MSG_WAITFORONE, NULL));
            SHOW(recvmmsg(fd, batch + 6, 2, MSG_DONTWAIT, NULL));
            for (int i = 0; i < 6; i++) SHOW(batch[i].msg_len);
        }
    }
    prove(fd);
}

CASE(control_messages, STAYS | UDP) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, false);
        set(fd, SOL_SOCKET, f == AF_INET ? SO_TIMESTAMP : SO_TIMESTAMPNS, 1);
        if (f == AF_INET) {
            set(fd, IPPROTO_IP, IP_PKTINFO, 1), set(fd, IPPROTO_IP, IP_RECVTTL, 1),
                set(fd, IPPROTO_IP, IP_RECVTOS, 1);
            set(fd, IPPROTO_IP, IP_TTL, 7), set(fd, IPPROTO_IP, IP_TOS, 0x28);
        } else {
            set(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1), set(fd, IPPROTO_IPV6, IPV6_RECVHOPLIMIT, 1),
                set(fd, IPPROTO_IPV6, IPV6_RECVTCLASS, 1);
            set(fd, IPPROTO_IPV6, IPV6_UNICAST_HOPS, 7), set(fd, IPPROTO_IPV6, IPV6_TCLASS, 0x28);
        }
        meet();
        const int rooms[] = {512, 56, 40, 8};
        for (int i = 0; i < COUNT(rooms); i++)
            send_to(fd, "hello", other), show_datagram(fd, rooms[i]);
        address own = of_side(subject, f, 0);
        for (int i = 0; i < 3; i++) {
            if (f == AF_INET)
                send_with(fd, 1, IPPROTO_IP, IP_PKTINFO, &(struct in_pktinfo){0, own.v4.sin_addr},
                          12);
            else
                send_with(fd, 1, IPPROTO_IPV6, IPV6_PKTINFO,
                          &(struct in6_pktinfo){own.v6.sin6_addr}, 20);
            show_datagram(fd, 512);
            send_with(fd, 1, f == AF_INET ? IPPROTO_IP : IPPROTO_IPV6,
                      f == AF_INET ? IP_TOS : IPV6_TCLASS, &(int){0x11}, 4);
            show_datagram(fd, 512);
        }
        prove(fd);
    }
}

CASE(dual_stack_socket, STAYS | UDP) {
    int port = fresh_port(), peer_port = fresh_port();
    int fd = bound(SOCK_DGRAM, subject ? wildcard(AF_INET6, port) : wildcard(AF_INET, peer_port));
    other = subject ? parse(loopback ? "::ffff:127.0.0.1" : "::ffff:198.18.0.2", peer_port)
                    : of_side(true, AF_INET, port);
    SELF set(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1), set(fd, IPPROTO_IP, IP_PKTINFO, 1);
    prove(fd);
    send_to(fd, "mapped", other);
    show_datagram(fd, 512);
}

static void show_segments(int fd, long total) {
    for (long done = 0, len; done < total; done += len) {
        len = SHOW(read(fd, buffer, sizeof buffer));
        CHECK(is_pattern(buffer, done, len));
    }
}

CASE(segments_sent, STAYS | UDP) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, true);
        SELF {
            set(fd, SOL_UDP, UDP_SEGMENT, 1000), put_pattern(fd, 0, 2500);
            if (!loopback) set(fd, SOL_UDP, UDP_SEGMENT, 1480), SHOW(write(fd, buffer, 3000));
            set(fd, SOL_UDP, UDP_SEGMENT, 10), SHOW(write(fd, buffer, 5000));
            set(fd, SOL_UDP, UDP_SEGMENT, 0), pattern(buffer, 2500, 1400);
            send_with(fd, 1400, SOL_UDP, UDP_SEGMENT, &(uint16_t){700}, 2);
        }
        PEER show_segments(fd, 3900);
        prove(fd);
    }
}

CASE(segments_received, STAYS | UDP) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, true);
        PEER set(fd, SOL_UDP, UDP_SEGMENT, 1000), put_pattern(fd, 0, 2500);
        SELF show_segments(fd, 2500);
        prove(fd);
    }
}

/* udp(7) leaves it open which datagrams are merged, so the case splits them again. */
CASE(receive_offload, STAYS | UDP) {
    int fd = datagrams(family, true);
    SELF set(fd, SOL_UDP, UDP_GRO, 1);
    PEER set(fd, SOL_UDP, UDP_SEGMENT, 1000), put_pattern(fd, 0, 3500);
    SELF
        for (long done = 0, len; done < 3500; done += len) {
            long control[8];
            struct msghdr message = {NULL, 0,       &(struct iovec){buffer, sizeof buffer},
                                     1,    control, sizeof control};
            CHECK(is_pattern(buffer, done, len = OK(recvmsg(fd, &message, 0))));
            int segment = message.msg_controllen ? *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message)) : len;
            for (long left = len; left > 0; left -= segment) SHOW(MIN(left, segment));
        }
    prove(fd);
}

CASE(overflow_is_counted, STAYS | UDP) {
    enum { SENT = 200 };
    int fd = datagrams(family, true), marker = datagrams(family, true), kept = 0;
    SELF set(fd, SOL_SOCKET, SO_RCVBUF, 32768), set(fd, SOL_SOCKET, SO_RXQ_OVFL, 1);
    for (int i = 0; i < SENT; i++) {
        PEER put_pattern(fd, i, 1400);
        SELF events(fd);
    }
    /* It comes the same way, so nothing is still under way behind it. */
    PEER put(marker, "!");
    SELF {
        CHECK(read(marker, buffer, 1) == 1);
        while (recv(fd, buffer, 1400, MSG_DONTWAIT) == 1400)
            CHECK(is_pattern(buffer, kept++, 1400));
        SHOW(kept > 10 && kept < SENT / 2);
    }
    PEER put(fd, "next");
    SELF {
        long control[8] = {0};
        struct msghdr message = {NULL, 0, &(struct iovec){buffer, 60}, 1, control, sizeof control};
        READ(recvmsg(fd, &message, 0));
        SHOW(kept + *(int *)CMSG_DATA((struct cmsghdr *)control));
    }
}

CASE(wildcard_hears_loopback, STAYS | UDP) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, false);
        struct task task;
        SELF {
            address local;
            OK(getsockname(fd, &local.any, &(socklen_t){sizeof local}));
            local = parse(f == AF_INET ? "127.0.0.1" : "::1", port_of(&local));
            int sender = socket(f, SOCK_DGRAM, 0);
            EACH_WAIT (wait)
                start(&task, *wait, fd), send_to(sender, "local", local), finish(&task),
                    recv(fd, buffer, 9, MSG_DONTWAIT);
            send_to(sender, "local", local), show_datagram(fd, 0);
        }
        prove(fd);
    }
}

CASE(connect_filters_and_lets_go, RETURNS | UDP) {
    int fd = datagrams(family, true), other_peer = socket(family, SOCK_DGRAM, 0);
    PEER
        send_to(other_peer, "refused", other), send_to(other_peer, "refused", other),
            put(fd, "accepted");
    SELF
        show_datagram(fd, 0),
            SHOW(connect(fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr)));
    PEER send_to(other_peer, "welcome", other);
    SELF show_datagram(fd, 0);
}

CASE(most_specific_socket_receives, STARTS | UDP) {
    int port = fresh_port(), fds[2];
    address peer = of_side(false, family, fresh_port());
    for (int i = 0; i < 2; i++) {
        address local = subject ? wildcard(family, port) : i ? peer : wildcard(family, 0);
        set(fds[i] = socket(family, SOCK_DGRAM, 0), SOL_SOCKET, SO_REUSEADDR, subject);
        OK(bind(fds[i], NAME(local)));
    }
    SELF OK(connect(fds[1], NAME(peer)));
    other = of_side(true, family, port);
    for (int round = 0; round < 3; round++) {
        PEER
            send_to(fds[0], "to the wildcard", other), send_to(fds[1], "to the connected", other);
        SELF
            for (int i = 0; i < 2; i++) show_datagram(fds[i], 0), SHOW(events(fds[i]));
    }
}

CASE(hand_back_keeps_datagrams, RETURNS | UDP | LATE) {
    EACH_FAMILY (f) {
        int fd = datagrams(f, false);
        exchange(fd, 4);
        PEER send_to(fd, "one", other), send_to(fd, "", other), send_to(fd, "three", other);
        SELF {
            await(fd, POLLIN), hand_back(fd);
            for (int i = 0; i < 3; i++) show_datagram(fd, 0);
            SHOW(events(fd));
        }
        prove(fd);
    }
}

CASE(hand_back_keeps_hop_limit_and_traffic_class, RETURNS | UDP) {
    EACH_FAMILY (f) {
        bool v4 = f == AF_INET;
        int fd = datagrams(f, false), level = v4 ? IPPROTO_IP : IPPROTO_IPV6;
        set(fd, level, v4 ? IP_TTL : IPV6_UNICAST_HOPS, 255), set(fd, level, v4 ? IP_TOS : IPV6_TCLASS, 0xb9);
        set(fd, level, v4 ? IP_RECVTTL : IPV6_RECVHOPLIMIT, 1), set(fd, level, v4 ? IP_RECVTOS : IPV6_RECVTCLASS, 1);
        exchange(fd, 4), meet();
        PEER send_to(fd, "unread", other);
        SELF await(fd, POLLIN), hand_back(fd), show_datagram(fd, 512);
    }
}

CASE(corked_datagram, RETURNS | UDP) {
    int fd = datagrams(family, true);
    SELF SHOW(send(fd, "ab", 2, MSG_MORE)), SHOW(send(fd, "cd", 2, 0));
    PEER show_datagram(fd, 0);
}

CASE(broadcast, STAYS | UDP | VETH) {
    int fd = datagrams(AF_INET, false);
    address all = parse("198.18.0.255", port_of(&other));
    SHOW(sendto(fd, "x", 1, 0, NAME(all))), SHOW(sendto(fd, "x", 1, 0, NAME(all)));
    set(fd, SOL_SOCKET, SO_BROADCAST, 1), set(fd, IPPROTO_IP, IP_PKTINFO, 1);
    meet();
    for (int i = 0; i < 3; i++) send_to(fd, "everyone", all), show_datagram(fd, 512);
    meet();
    prove(fd);
}

CASE(bound_by_the_first_send, STAYS | UDP | LATE) {
    address server = of_side(false, family, fresh_port());
    int fd = subject ? socket(family, SOCK_DGRAM, 0) : bound(SOCK_DGRAM, server);
    other = server;
    meet();
    SELF send_to(fd, "hello", other);
    PEER READ(recvfrom(fd, buffer, 60, 0, &other.any, &(socklen_t){sizeof other}));
    prove(fd);
}

CASE(port_is_free_at_once, STAYS | UDP) {
    int ports[] = {fresh_port(), 0};
    ports[1] = fresh_port();
    other = of_side(!subject, family, ports[!subject]);
    for (int round = 0; round < 3; round++) {
        int fd = bound(SOCK_DGRAM, wildcard(family, ports[subject]));
        meet();
        SHOW(events(fd));
        meet();
        prove(fd);
        PEER send_to(fd, "unread", other);
        SELF await(fd, POLLIN);
        close(fd);
    }
}

CASE(datagrams_to_itself, STAYS | UDP) {
    int fd = datagrams(family, false);
    address own;
    OK(getsockname(fd, &own.any, &(socklen_t){sizeof own}));
    own = of_side(subject, family, port_of(&own));
    for (int i = 0; i < 4; i++) send_to(fd, "own", own), show_datagram(fd, 0);
    meet();
    prove(fd);
}

CASE(connects_elsewhere, STAYS | UDP) {
    int fd = datagrams(family, true), second = -1;
    address elsewhere = of_side(false, family, fresh_port());
    PEER second = bound(SOCK_DGRAM, elsewhere), OK(connect(second, NAME(other)));
    SELF SHOW(connect(fd, NAME(elsewhere)));
    PEER put(fd, "refused"), put(second, "accepted");
    SELF show_datagram(fd, 0), SHOW(events(fd));
    prove(subject ? fd : second);
}

CASE(shared_port_loses_nothing, STARTS | UDP) {
    int port = fresh_port(), set_fd = epoll_create1(0);
    address local = wildcard(family, port);
    SELF
        for (int i = 0; i < 3; i++) {
            int fd = socket(family, SOCK_DGRAM, 0);
            set(fd, SOL_SOCKET, SO_REUSEPORT, 1), OK(bind(fd, NAME(local))),
                change(set_fd, EPOLL_CTL_ADD, fd, EPOLLIN);
        }
    unsigned long receivers = 0;
    for (int i = 0; i < 40; i++) {
        struct epoll_event event;
        PEER send_to(socket(family, SOCK_DGRAM, 0), "x", of_side(true, family, port));
        SELF {
            CHECK(epoll_wait(set_fd, &event, 1, -1) == 1 && read(event.data.fd, buffer, 9) == 1);
            receivers |= 1ul << event.data.fd;
        }
    }
    SELF SHOW(__builtin_popcountl(receivers) > 1), SHOW(harvest(set_fd, 0));
}

/* On hosts of its own, since Linux sends a peer only six ICMP errors in a burst. */
CASE(error_after_pollerr, STAYS | UDP | TWO_LINKS | ALONE) {
    int fd = datagrams(family, true), set = watch(fd, 0);
    PEER close(fd);
    SELF
        for (int i = 0; i < 4; i++) {
            SHOW(send(fd, "x", 1, 0));
            if (i % 2) SHOW(harvest(set, -1));
            else await(fd, POLLERR);
            if (i >= 2) SHOW(send(fd, buffer, 65530, 0));
            SHOW(send(fd, "x", 1, 0));
        }
}

CASE(dont_fragment_flag, STAYS | UDP | TWO_LINKS | ALONE) {
    int fd = datagrams(AF_INET, false), port = fresh_port();
    int wire = OK(socket(AF_INET, SOCK_RAW, IPPROTO_UDP));
    meet();
    for (int locked = 0; locked < 2; locked++) {
        if (locked) SELF shell("ip route add 198.18.0.2 dev veth0 mtu lock 1400");
        for (int mode = IP_PMTUDISC_DONT; mode <= IP_PMTUDISC_OMIT; mode++) {
            SELF {
                set(fd, IPPROTO_IP, IP_MTU_DISCOVER, mode);
                for (int i = 0; i < 3; i++) send_to(fd, "x", of_side(false, AF_INET, port));
            }
            PEER
                for (int i = 0; i < 3; i++)
                    OK(read(wire, buffer, 60)), say("mode %d, flags %x", mode, buffer[6]);
        }
    }
    close(wire);
    prove(fd);
}
