/* Multicast in both families. Each socket here also carries unicast, which marks the end of what
 * the peer has sent and proves the path. */
#include "case.h"

static int level(int f) { return f == AF_INET ? IPPROTO_IP : IPPROTO_IPV6; }

static address group(int f, int number, int port) {
    char ip[32];
    sprintf(ip, f == AF_INET ? "239.1.1.%d" : "ff15::%d", number);
    return parse(ip, port);
}

static int membership(int fd, int operation, address group, const address *source) {
    struct group_source_req request = {if_nametoindex(interface)};
    memcpy(&request.gsr_group, &group, sizeof group);
    if (source) memcpy(&request.gsr_source, source, sizeof *source);
    return setsockopt(fd, level(group.any.sa_family), operation, &request,
                      source ? sizeof request : sizeof(struct group_req));
}

static int sending(int fd, int f, bool loop) {
    struct ip_mreqn way = {.imr_ifindex = if_nametoindex(interface)};
    if (f == AF_INET)
        OK(setsockopt(fd, IPPROTO_IP, IP_MULTICAST_IF, &way, sizeof way));
    else
        set(fd, IPPROTO_IPV6, IPV6_MULTICAST_IF, way.imr_ifindex);
    set(fd, level(f), f == AF_INET ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP, loop);
    return fd;
}

/* The port that the subject's socket has. */
static int subject_port(int fd) {
    address local;
    OK(getsockname(fd, &local.any, &(socklen_t){sizeof local}));
    return port_of(subject ? &local : &other);
}

static int subscriber(int f, int port, address joined) {
    int fd = socket(f, SOCK_DGRAM, 0);
    address local = wildcard(f, port);
    set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    OK(bind(fd, NAME(local)));
    OK(membership(fd, MCAST_JOIN_GROUP, joined, NULL));
    return fd;
}

/* Shows the datagram that `text` makes if one is due, and then that nothing else has come. */
static void publish(int fd, int sender, const char *text, address to, bool due) {
    PEER send_to(sender, text, to);
    SELF
        if (due) show_datagram(fd, 512);
    exchange(fd, 2);
    SELF SHOW(events(fd));
}

CASE(any_source, STAYS | VETH) {
    EACH_FAMILY (f) {
        int fd = sending(datagrams(f, false), f, false), port = subject_port(fd);
        address joined = group(f, 1, port);
        set(fd, level(f), f == AF_INET ? IP_PKTINFO : IPV6_RECVPKTINFO, 1);
        publish(fd, fd, "too early", joined, false);
        SELF
            SHOW(membership(fd, MCAST_JOIN_GROUP, joined, NULL)),
                SHOW(membership(fd, MCAST_JOIN_GROUP, joined, NULL));
        for (int i = 0; i < 3; i++) publish(fd, fd, "joined", joined, true);
        publish(fd, fd, "another group", group(f, 2, port), false);
        PEER SHOW(sendto(fd, buffer, 9000, 0, NAME(joined)));
        SELF SHOW(read(fd, buffer, sizeof buffer));
        SELF SHOW(membership(fd, MCAST_LEAVE_GROUP, joined, NULL));
        publish(fd, fd, "too late", joined, false);
        prove(fd);
    }
}

CASE(source_specific, STAYS | VETH | ALONE) {
    PEER
        shell("ip address add 198.18.0.3/24 dev veth0; ip address add fd00::3/64 dev veth0 nodad "
              "preferred_lft 0");
    EACH_FAMILY (f) {
        int fd = datagrams(f, false), senders[2] = {-1, -1};
        address to = group(f, 3, subject_port(fd));
        address sources[] = {of_side(false, f, 0),
                             parse(f == AF_INET ? "198.18.0.3" : "fd00::3", 0)};
        PEER
            for (int i = 0; i < 2; i++)
                senders[i] = sending(bound(SOCK_DGRAM, sources[i]), f, false);
        const struct {
            int operation, source, hears[2];
        } steps[] = {
            {MCAST_JOIN_SOURCE_GROUP, 0, {1, 0}},  {MCAST_JOIN_SOURCE_GROUP, 1, {1, 1}},
            {MCAST_LEAVE_SOURCE_GROUP, 0, {0, 1}}, {MCAST_LEAVE_SOURCE_GROUP, 1, {0, 0}},
            {MCAST_JOIN_GROUP, -1, {1, 1}},        {MCAST_BLOCK_SOURCE, 1, {1, 0}},
            {MCAST_UNBLOCK_SOURCE, 1, {1, 1}},
        };
        for (int s = 0; s < COUNT(steps); s++) {
            SELF
                SHOW(membership(fd, steps[s].operation, to,
                                steps[s].source < 0 ? NULL : &sources[steps[s].source]));
            for (int i = 0; i < 2; i++) publish(fd, senders[i], "news", to, steps[s].hears[i]);
        }
        if (f == AF_INET) {
            address self = of_side(true, f, 0);
            struct ip_mreq_source request = {to.v4.sin_addr, self.v4.sin_addr, sources[1].v4.sin_addr};
            SELF {
                SHOW(membership(fd, MCAST_LEAVE_GROUP, to, NULL));
                SHOW(setsockopt(fd, IPPROTO_IP, IP_ADD_SOURCE_MEMBERSHIP, &request, sizeof request));
            }
            for (int i = 0; i < 2; i++) publish(fd, senders[i], "older call", to, i == 1);
        }
        prove(fd);
    }
}

CASE(several_subscribers, STAYS | VETH | ALONE) {
    EACH_FAMILY (f) {
        int fd = sending(datagrams(f, false), f, false), fds[3], ends[2];
        address to = group(f, 4, fresh_port());
        pid_t child = 0;
        SELF {
            OK(pipe(ends));
            if ((child = fork()) == 0) {
                int own = subscriber(f, port_of(&to), to);
                put(ends[1], "x");
                for (int i = 0; i < 6; i++)
                    CHECK(read(own, buffer, 9) == 1 && buffer[0] == 'a' + i);
                _exit(0);
            }
            CHECK(read(ends[0], buffer, 1) == 1);
            for (int i = 0; i < 3; i++) fds[i] = subscriber(f, port_of(&to), to);
        }
        for (int round = 0; round < 6; round++) {
            PEER send_to(fd, (char[]){'a' + round, 0}, to);
            SELF {
                for (int i = round > 2; i < 3; i++)
                    READ(read(fds[i], buffer, 9)), SHOW(events(fds[i]));
                if (round == 2) close(fds[0]);
            }
        }
        SELF SHOW(reap(child));
    }
}

CASE(sending_hops_and_loop, STAYS | VETH) {
    EACH_FAMILY (f)
        for (int loop = 0; loop < 2; loop++) {
            int fd = sending(datagrams(f, false), f, loop);
            address to = group(f, 5, fresh_port());
            int member = subscriber(f, port_of(&to), to);
            set(member, level(f), f == AF_INET ? IP_RECVTTL : IPV6_RECVHOPLIMIT, 1);
            meet();
            long before = kernel_count(f == AF_INET ? "Udp" : "Udp6", "OutDatagrams");
            for (int i = 0; i < 12; i++) {
                SELF {
                    if (i == 6)
                        set(fd, level(f), f == AF_INET ? IP_MULTICAST_TTL : IPV6_MULTICAST_HOPS, 5);
                    send_to(fd, "published", to);
                    if (loop) show_datagram(member, 512);
                }
                PEER show_datagram(member, 512);
            }
            if (subject && !loop)
                note("udp-bypass %ld 12",
                     kernel_count(f == AF_INET ? "Udp" : "Udp6", "OutDatagrams") - before);
            SHOW(events(member));
            meet();
        }
}

CASE(membership_outlives_hand_back, RETURNS | VETH) {
    EACH_FAMILY (f) {
        int fd = sending(datagrams(f, false), f, false);
        address to = group(f, 6, subject_port(fd));
        SELF OK(membership(fd, MCAST_JOIN_GROUP, to, NULL));
        publish(fd, fd, "before", to, true);
        SELF hand_back(fd);
        publish(fd, fd, "after", to, true);
    }
}

CASE(unread_datagrams_reach_a_child, RETURNS | VETH | ALONE) {
    enum { WARM_UP = 40, UNREAD = 50 };
    for (int round = 0; round < 4; round++) {
        int f = round % 2 ? AF_INET6 : AF_INET, fd = sending(datagrams(f, false), f, false);
        address to = group(f, 7 + round, fresh_port()), source = of_side(false, f, 0);
        int member = subscriber(f, port_of(&to), to);
        bool names_source = round >= 2;
        if (subject && names_source)
            OK(membership(member, MCAST_LEAVE_GROUP, to, NULL)),
                OK(membership(member, MCAST_JOIN_SOURCE_GROUP, to, &source));
        for (int i = 0; i < WARM_UP + UNREAD; i++) {
            meet();
            PEER sprintf(buffer, "%d", i), send_to(fd, buffer, to);
            if (subject && i < WARM_UP) CHECK(read(member, buffer, 64) > 0);
        }
        exchange(fd, 2);
        SELF {
            if (round == 0) OK(membership(member, MCAST_LEAVE_GROUP, to, NULL));
            pid_t child = fork();
            if (child == 0) {
                for (int i = 0; i < UNREAD; i++) READ(read(member, buffer, 64));
                SHOW(recv(member, buffer, 64, MSG_DONTWAIT)), _exit(0);
            }
            reap(child);
        }
        /* The peer is a member too, and would hear any that left the subject's host. */
        PEER SHOW(events(member));
    }
}

static bool leaves_groups_to_kernel(void) {
    const char *named = getenv("XLIO_INTERFACES");
    return late || (named && strstr(named, "xdp"));
}

CASE(unread_datagrams_reach_only_their_own_subscriber, RETURNS | VETH | ALONE) {
    enum { WARM_UP = 40, UNREAD = 20, MEMBERS = 3 };
    /* Members that come late are bound to the group. */
    const struct {
        int family, option;
        bool names_group, others_come_late;
    } rounds[] = {{AF_INET, SO_REUSEADDR},       {AF_INET, SO_REUSEPORT},  {AF_INET, SO_REUSEADDR, true},
                  {AF_INET, SO_REUSEADDR, 0, 1}, {AF_INET6, SO_REUSEADDR, true}, {AF_INET6, SO_REUSEADDR, 0, 1},
                  {AF_INET6, SO_REUSEPORT}, {AF_INET6, SO_REUSEADDR, true, 1}};
    for (int r = 0; r < COUNT(rounds); r++) {
        int f = rounds[r].family, fd = sending(datagrams(f, false), f, false), members[MEMBERS];
        bool is_late = rounds[r].others_come_late;
        address to = group(f, 11 + r, fresh_port());
        long before = kernel_count(f == AF_INET ? "Udp" : "Udp6", "InDatagrams");
        for (int i = 0, count = 0; i < WARM_UP + UNREAD; i++) {
            int joined = count;
            for (; subject && count < (is_late && i < WARM_UP ? 1 : MEMBERS); count++) {
                address local = rounds[r].names_group || (is_late && count) ? to : wildcard(f, port_of(&to));
                members[count] = socket(f, SOCK_DGRAM, 0);
                set(members[count], SOL_SOCKET, rounds[r].option, 1);
                OK(bind(members[count], NAME(local)));
            }
            while (joined < count) OK(membership(members[joined++], MCAST_JOIN_GROUP, to, NULL));
            meet();
            PEER sprintf(buffer, "%d", i), send_to(fd, buffer, to);
            for (int m = 0; i < WARM_UP && m < count; m++) CHECK(read(members[m], buffer, 64) > 0);
        }
        exchange(fd, 2);
        SELF {
            if (!leaves_groups_to_kernel() && !is_late)
                note("udp-bypass %ld %d", kernel_count(f == AF_INET ? "Udp" : "Udp6", "InDatagrams") - before,
                     MEMBERS * WARM_UP);
            pid_t child = fork();
            if (child == 0) {
                for (int m = 0; m < MEMBERS; m++)
                    for (int i = 0; i < UNREAD; i++) READ(read(members[m], buffer, 64));
                for (int m = 0; m < MEMBERS; m++)
                    SHOW(events(members[m])), say("cpu %d", get(members[m], SOL_SOCKET, SO_INCOMING_CPU));
                _exit(0);
            }
            reap(child);
        }
    }
}

CASE(unread_datagrams_outlive_a_connected_rival, RETURNS | VETH | ALONE) {
    enum { WARM_UP = 40, UNREAD = 20 };
    int fd = sending(datagrams(AF_INET, false), AF_INET, false), members[2];
    address to = group(AF_INET, 19, fresh_port());
    for (int m = 0; subject && m < 2; m++) set(members[m] = socket(AF_INET, SOCK_DGRAM, 0), SOL_SOCKET, SO_REUSEADDR, 1);
    SELF OK(bind(members[0], NAME(to))), OK(membership(members[0], MCAST_JOIN_GROUP, to, NULL));
    for (int i = 0; i < WARM_UP + UNREAD; i++) {
        meet();
        PEER sprintf(buffer, "%d", i), send_to(fd, buffer, to);
        if (subject && i < WARM_UP) CHECK(read(members[0], buffer, 64) > 0);
    }
    exchange(fd, 2);
    SELF {
        OK(bind(members[1], NAME(to))), OK(connect(members[1], NAME(other)));
        hand_back(members[0]);
        for (int i = 0; i < UNREAD; i++) READ(read(members[0], buffer, 64));
    }
}

/* Has `member` drop datagrams for want of room, and leaves it empty. */
static void overflow(int member, int sender, address to) {
    SELF set(member, SOL_SOCKET, SO_RCVBUF, 4096), recv(member, buffer, 64, MSG_DONTWAIT);
    PEER
        for (int i = 0; i < 100; i++) send_to(sender, "too many", to);
    exchange(sender, 2);
    SELF {
        while (poll(&(struct pollfd){member, POLLIN, 0}, 1, 20) == 1) OK(read(member, buffer, 64));
        set(member, SOL_SOCKET, SO_RCVBUF, 200000);
    }
}

/* Of every four rounds, two have unicast and two repeat one payload. Every fifth begins with an overflow.
 * The call that adopts outwaits a burst here, so only a round's first hand-back meets arriving datagrams.
 * Every third round has another, while what came during that call is unread. */
CASE(each_is_read_once_while_the_path_changes, RETURNS | VETH | ALONE) {
    enum { BURST = 100 };
    int rounds = getenv("BEHAVIOUR_MOVES") ? atoi(getenv("BEHAVIOUR_MOVES")) : 40;
    int fd = sending(datagrams(AF_INET, false), AF_INET, false), wrong = 0;
    for (int round = 0; round < rounds; round++) {
        bool repeats = round & 1;
        address to = round & 2 ? of_side(true, AF_INET, fresh_port()) : group(AF_INET, 20, fresh_port());
        int member = !subject ? -1 : round & 2 ? bound(SOCK_DGRAM, to) : subscriber(AF_INET, port_of(&to), to);
        if (subject) recv(member, buffer, 64, MSG_DONTWAIT);
        renew_timeout(), meet();
        if (round % 5 == 4) overflow(member, fd, to);
        int times[BURST] = {};
        for (int i = 0; i < BURST; i++) {
            if (!subject) {
                sprintf(buffer, "%d", repeats ? 0 : i), send_to(fd, buffer, to);
                continue;
            }
            if (i == round % 20 || (round % 3 == 0 && i == 50)) hand_back(member);
            if (poll(&(struct pollfd){member, POLLIN, 0}, 1, 5000) != 1) break;
            buffer[OK(read(member, buffer, 64))] = 0, times[atoi(buffer)]++;
        }
        meet();
        if (!subject) continue;
        for (long len; (len = recv(member, buffer, 64, MSG_DONTWAIT)) > 0;) buffer[len] = 0, times[atoi(buffer)]++;
        for (int i = 0; i < (repeats ? 1 : BURST); i++)
            if (times[i] != (repeats ? BURST : 1)) wrong++, say("round %d: %d came %d times", round, i, times[i]);
        close(member);
    }
    SHOW(wrong);
}

/* Drops for want of room count like those of the shadow's filter. */
CASE(none_is_read_twice_while_the_buffer_overflows, RETURNS | VETH | ALONE) {
    enum { BURST = 2000 };
    int rounds = getenv("BEHAVIOUR_MOVES") ? atoi(getenv("BEHAVIOUR_MOVES")) / 10 : 4;
    int fd = sending(datagrams(AF_INET, false), AF_INET, false), wrong = 0;
    for (int round = 0; round < rounds; round++) {
        address to = group(AF_INET, 21, fresh_port());
        int member = subject ? subscriber(AF_INET, port_of(&to), to) : -1;
        renew_timeout();
        SELF set(member, SOL_SOCKET, SO_RCVBUF, 4096), recv(member, buffer, 64, MSG_DONTWAIT);
        bool is_read[BURST] = {};
        for (int i = 0; i < BURST; i++) {
            if (!subject) {
                sprintf(buffer, "%d", i), send_to(fd, buffer, to);
                continue;
            }
            if (i % 10 == 5) hand_back(member);
            if (poll(&(struct pollfd){member, POLLIN, 0}, 1, 20) != 1) break;
            buffer[OK(read(member, buffer, 64))] = 0;
            if (is_read[atoi(buffer)]) wrong++, say("round %d: %s came twice", round, buffer);
            is_read[atoi(buffer)] = true;
        }
        meet();
        if (subject) close(member);
    }
    SHOW(wrong);
}
