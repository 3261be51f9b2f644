/* Preloaded under libibverbs in place of the kernel's uverbs interface. It decodes each command with
 * the kernel's own headers and passes it to the software adapter, whose socket stands for the device. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

/* As in command.rs. */
enum operation {
    OPEN, QUERY, MAP, EVENTS, CHANNEL, DOMAIN, REGISTER, COMPLETIONS, MODERATE, SEND_QUEUE, SEND_STATE,
    SEND_QUERY, PACE, RECEIVE_QUEUE, RECEIVE_STATE, TABLE, RECEIVER, RULE, DESTROY
};
/* As in steering.rs. */
struct key {
    uint8_t mac[6], tagged, vlan[2], ether_type[2], protocol, source[16], destination[16], has_ports, ports[4];
};
struct request {
    uint64_t operation, may_use_raw, words[10];
    union {
        uint8_t bytes[128];
        struct key match[2];
    };
};
struct reply {
    uint64_t error, words[2];
};

#define PREFIX "/dev/infiniband/uverbs"
#define COMMAND(what, ...) (&(struct request){.operation = what, .words = {__VA_ARGS__}})

static int is_node(const char *path) { return !strncmp(path, PREFIX, sizeof PREFIX - 1); }

static int is_device(int fd) {
    struct sockaddr_un peer = {0};
    socklen_t len = sizeof peer - 1;
    int saved = errno, found = !syscall(SYS_getpeername, fd, &peer, &len);
    errno = saved;
    return found && peer.sun_family == AF_UNIX && strstr(peer.sun_path, "/software-uverbs");
}

static int has_capability(int capability) {
    struct __user_cap_data_struct held[2];
    syscall(SYS_capget, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, held);
    return held[0].effective >> capability & 1;
}

/* How many bytes the process may pin. */
static uint64_t lockable(void) {
    struct rlimit limit;
    return has_capability(CAP_IPC_LOCK) || getrlimit(RLIMIT_MEMLOCK, &limit) ? UINT64_MAX : limit.rlim_cur;
}

/* Keeps another process that has the descriptor from taking our reply. */
static void lock_device(int fd, short type) {
    while (syscall(SYS_fcntl, fd, F_SETLKW, &(struct flock){.l_type = type}) && errno == EINTR) {}
}

/* Sends `*passed` along unless it is -1, and replaces it with the reply's descriptor. */
static int ask(int fd, struct request *request, struct reply *reply, int *passed) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    request->may_use_raw = has_capability(CAP_NET_RAW);
    struct {
        struct cmsghdr header;
        int fd;
    } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}, passed ? *passed : -1};
    struct iovec bytes = {request, sizeof *request};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1, .msg_control = &control};
    message.msg_controllen = control.fd < 0 ? 0 : sizeof control;

    pthread_mutex_lock(&lock);
    lock_device(fd, F_WRLCK);
    long done = syscall(SYS_sendmsg, fd, &message, MSG_NOSIGNAL);
    bytes = (struct iovec){reply, sizeof *reply};
    message.msg_controllen = sizeof control;
    control.fd = -1;
    if (done > 0)
        while ((done = syscall(SYS_recvmsg, fd, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) {}
    lock_device(fd, F_UNLCK);
    pthread_mutex_unlock(&lock);
    if (passed)
        *passed = control.fd;
    return done > 0 ? (int)reply->error : EIO;
}

static uint64_t inode(int fd) {
    struct stat status;
    return fstatat(fd, "", &status, AT_EMPTY_PATH) ? 0 : status.st_ino;
}

/* A pipe that the adapter writes events to, and knows by its inode. */
static int event_pipe(int fd, enum operation what, int *readable) {
    int ends[2];
    if (syscall(SYS_pipe2, ends, O_CLOEXEC))
        return errno;
    int passed = ends[1], error = ask(fd, COMMAND(what, inode(ends[0])), &(struct reply){0}, &passed);
    syscall(SYS_close, ends[1]);
    if (error)
        syscall(SYS_close, ends[0]);
    *readable = ends[0];
    return error;
}

static int create_flow(int fd, const struct ib_uverbs_create_flow *flow, struct reply *reply) {
    const struct ib_uverbs_flow_attr *head = &flow->flow_attr;
    struct request request = *COMMAND(RULE, flow->qp_handle, head->priority, head->flags, 0, head->port,
                                      gettid() == getpid());
    const void *at = head + 1;
    for (int count = 0; count < head->num_of_specs; count++) {
        const struct ib_uverbs_flow_spec_hdr *spec = at;
        at += spec->size;
        for (int is_mask = 0; is_mask < 2; is_mask++) {
            struct key *key = &request.match[is_mask];
#define FILTER(kind) &((const struct ib_uverbs_flow_spec_##kind *)spec)->val + is_mask
            const struct ib_uverbs_flow_eth_filter *link = FILTER(eth);
            const struct ib_uverbs_flow_ipv4_filter *ipv4 = FILTER(ipv4);
            const struct ib_uverbs_flow_ipv6_filter *ipv6 = FILTER(ipv6);
#define MISSIZED(number, kind) (spec->type == number && spec->size != sizeof(struct ib_uverbs_flow_spec_##kind))
            if (MISSIZED(0x20, eth) || MISSIZED(0x30, ipv4) || MISSIZED(0x31, ipv6) || MISSIZED(0x40, tcp_udp) || MISSIZED(0x41, tcp_udp) ||
                MISSIZED(0x1000, action_tag))
                return EINVAL;
            switch (spec->type) {
            case 0x20:
                memcpy(key->mac, link->dst_mac, 6);
                memcpy(key->vlan, &link->vlan_tag, 2);
                memcpy(key->ether_type, &link->ether_type, 2);
                key->tagged = link[1 - is_mask].vlan_tag != 0;
                break;
            case 0x30:
                memcpy(key->source, &ipv4->src_ip, 4);
                memcpy(key->destination, &ipv4->dst_ip, 4);
                key->protocol = ipv4->proto;
                break;
            case 0x31:
                memcpy(key->source, ipv6->src_ip, 16);
                memcpy(key->destination, ipv6->dst_ip, 16);
                key->protocol = ipv6->next_hdr;
                break;
            case 0x40:
            case 0x41:
                memcpy(key->ports, FILTER(tcp_udp), 4);
                key->protocol = is_mask ? 0xff : spec->type == 0x40 ? 6 : 17;
                key->has_ports = 1;
                break;
            case 0x1000:
                request.words[3] = ((const struct ib_uverbs_flow_spec_action_tag *)spec)->tag_id;
                break;
            default:
                return EOPNOTSUPP;
            }
        }
    }
    if (at != (const void *)(head + 1) + head->size)
        return EINVAL;
    return head->type ? EOPNOTSUPP : ask(fd, &request, reply, NULL);
}

static int query_device(int fd, struct ib_uverbs_ex_query_device_resp *core, struct mlx5_ib_query_device_resp *driver) {
    struct reply offloads;
    int error = ask(fd, COMMAND(QUERY), &offloads, NULL), raw = 1 << IB_UVERBS_QPT_RAW_PACKET;
    core->base = (struct ib_uverbs_query_device_resp){
        .vendor_id = 0x2c9, .max_qp_wr = 32768, .max_sge = 30, .max_cqe = 1 << 22, .phys_port_cnt = 1,
        .device_cap_flags = IB_UVERBS_DEVICE_RAW_IP_CSUM};
    core->response_length = sizeof *core;
    core->timestamp_mask = INT64_MAX;
    core->hca_core_clock = 250000;
    core->cq_moderation_caps = (struct ib_uverbs_cq_moderation_caps){65535, 4095, 0};
    if (offloads.words[0]) {
        driver->tso_caps = (struct mlx5_ib_tso_caps){262144, raw};
        driver->striding_rq_caps = (struct mlx5_ib_striding_rq_caps){6, 13, 9, 16, raw, 0};
        driver->packet_pacing_caps = (struct mlx5_packet_pacing_caps){1000, 100000000, raw, 0, {0}};
    }
    return error;
}

/* `in` and `out` are the core's parts of the command and the response, and `extra` and `more` the driver's. */
static int execute(int fd, int command, int is_extended, const void *in, const void *extra, void *out, void *more) {
    struct reply reply = {0};
    int error;
#define IN(type) ((const struct ib_uverbs_##type *)in)
#define OUT(type) ((struct ib_uverbs_##type##_resp *)out)
#define ASK(...) (error = ask(fd, COMMAND(__VA_ARGS__), &reply, NULL))
    switch (command) {
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        return is_extended ? query_device(fd, out, more) : EOPNOTSUPP;
    case IB_USER_VERBS_CMD_QUERY_PORT:
        *OUT(query_port) = (struct ib_uverbs_query_port_resp){.state = 4, .active_mtu = 3, .link_layer = 2};
        return IN(query_port)->port_num == 1 ? 0 : EINVAL;
    case IB_USER_VERBS_CMD_ALLOC_PD:
        ASK(DOMAIN);
        OUT(alloc_pd)->pd_handle = reply.words[0];
        return error;
    case IB_USER_VERBS_CMD_REG_MR:
        ASK(REGISTER, IN(reg_mr)->pd_handle, IN(reg_mr)->start, IN(reg_mr)->length, IN(reg_mr)->hca_va, IN(reg_mr)->access_flags,
            lockable());
        *OUT(reg_mr) = (struct ib_uverbs_reg_mr_resp){reply.words[0], reply.words[0], reply.words[0]};
        return error;
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
        return event_pipe(fd, CHANNEL, (int *)&OUT(create_comp_channel)->fd);
    case IB_USER_VERBS_CMD_CREATE_CQ: {
        /* The old form has the response's address first, and then the same fields. */
        const struct ib_uverbs_ex_create_cq *core = is_extended ? in : in + 8;
        const struct mlx5_ib_create_cq *driver = is_extended ? extra : IN(create_cq)->driver_data;
        ASK(COMPLETIONS, driver->buf_addr, driver->db_addr, core->cqe + 1, driver->cqe_size, core->user_handle, inode(core->comp_channel),
            core->comp_vector);
        *OUT(create_cq) = (struct ib_uverbs_create_cq_resp){reply.words[0], core->cqe};
        ((struct mlx5_ib_create_cq_resp *)(is_extended ? more : OUT(create_cq)->driver_data))->cqn = reply.words[0];
        return error;
    }
    case IB_USER_VERBS_EX_CMD_MODIFY_CQ:
        return ASK(MODERATE, IN(ex_modify_cq)->cq_handle, IN(ex_modify_cq)->attr.cq_count, IN(ex_modify_cq)->attr.cq_period);
    case IB_USER_VERBS_CMD_CREATE_QP: {
        const struct ib_uverbs_ex_create_qp *core = is_extended ? in : in + 8;
        if (core->qp_type != IB_UVERBS_QPT_RAW_PACKET || core->max_recv_wr)
            return EOPNOTSUPP;
        if (is_extended && core->comp_mask & IB_UVERBS_CREATE_QP_MASK_IND_TABLE) {
            const struct mlx5_ib_create_qp_rss *hash = extra;
            struct request request = *COMMAND(RECEIVER, core->rwq_ind_tbl_handle, hash->rx_hash_function, hash->rx_key_len, hash->rx_hash_fields_mask);
            memcpy(request.bytes, hash->rx_hash_key, sizeof request.bytes);
            error = ask(fd, &request, &reply, NULL);
        } else {
            const struct mlx5_ib_create_qp *driver = is_extended ? extra : IN(create_qp)->driver_data;
            ASK(SEND_QUEUE, core->pd_handle, core->send_cq_handle, driver->sq_buf_addr, driver->db_addr, driver->sq_wqe_count,
                driver->uidx);
            ((struct mlx5_ib_create_qp_resp *)(is_extended ? more : OUT(create_qp)->driver_data))->bfreg_index = reply.words[1] >> 24;
        }
        OUT(create_qp)->qp_handle = reply.words[0];
        OUT(create_qp)->qpn = reply.words[1] & 0xffffff;
        return error;
    }
    case IB_USER_VERBS_CMD_QUERY_QP:
        return ASK(SEND_QUERY, IN(query_qp)->qp_handle);
    case IB_USER_VERBS_CMD_MODIFY_QP:
        if (IN(modify_qp)->attr_mask & 1 << 25)
            return ASK(PACE, IN(modify_qp)->qp_handle, IN(ex_modify_qp)->rate_limit);
        return ASK(SEND_STATE, IN(modify_qp)->qp_handle, IN(modify_qp)->qp_state, IN(modify_qp)->attr_mask, IN(modify_qp)->port_num);
    case IB_USER_VERBS_EX_CMD_CREATE_WQ: {
        const struct mlx5_ib_create_wq *driver = extra;
        ASK(RECEIVE_QUEUE, IN(ex_create_wq)->pd_handle, IN(ex_create_wq)->cq_handle, driver->buf_addr, driver->db_addr,
            driver->rq_wqe_count, driver->rq_wqe_shift, driver->single_stride_log_num_of_bytes,
            driver->single_wqe_log_num_of_strides, driver->two_byte_shift_en | driver->flags, driver->user_index);
        *OUT(ex_create_wq) = (struct ib_uverbs_ex_create_wq_resp){
            0, sizeof *OUT(ex_create_wq), reply.words[0], driver->rq_wqe_count, 1, reply.words[0]};
        return error;
    }
    case IB_USER_VERBS_EX_CMD_MODIFY_WQ:
        return ASK(RECEIVE_STATE, IN(ex_modify_wq)->wq_handle, IN(ex_modify_wq)->wq_state, IN(ex_modify_wq)->attr_mask, IN(ex_modify_wq)->curr_wq_state);
    case IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL:
        ASK(TABLE, IN(ex_create_rwq_ind_table)->log_ind_tbl_size, IN(ex_create_rwq_ind_table)->wq_handles[0]);
        *OUT(ex_create_rwq_ind_table) = (struct ib_uverbs_ex_create_rwq_ind_table_resp){
            0, sizeof *OUT(ex_create_rwq_ind_table), reply.words[0], reply.words[0]};
        return error;
    case IB_USER_VERBS_EX_CMD_CREATE_FLOW:
        error = create_flow(fd, in, &reply);
        OUT(create_flow)->flow_handle = reply.words[0];
        return error;
    case IB_USER_VERBS_CMD_DEALLOC_PD:
    case IB_USER_VERBS_CMD_DEREG_MR:
        return ASK(DESTROY, IN(dealloc_pd)->pd_handle);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        /* The library waits until it has acknowledged as many events as the kernel says were read. */
        ASK(DESTROY, IN(destroy_cq)->cq_handle);
        if (reply.words[0])
            OUT(destroy_cq)->comp_events_reported = ((struct ibv_cq *)reply.words[0])->comp_events_completed;
        return error;
    case IB_USER_VERBS_CMD_DESTROY_QP:
        return ASK(DESTROY, IN(destroy_qp)->qp_handle);
    case IB_USER_VERBS_EX_CMD_DESTROY_WQ:
    case IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL:
    case IB_USER_VERBS_EX_CMD_DESTROY_FLOW:
        return ASK(DESTROY, IN(destroy_flow)->flow_handle);
    default:
        return EOPNOTSUPP;
    }
}

static long fail(int error, long otherwise) { return error ? errno = error, -1 : otherwise; }

ssize_t write(int fd, const void *bytes, size_t len) {
    const struct ib_uverbs_cmd_hdr *head = bytes;
    if (len < 12 || len > 1024 || head->command & 0x7fffff00 || !is_device(fd)) {
        static ssize_t (*next)(int, const void *, size_t);
        if (!next)
            next = dlsym(RTLD_NEXT, "write");
        return next(fd, bytes, len);
    }
    const struct ib_uverbs_ex_cmd_hdr *tail = (const void *)(head + 1);
    int is_extended = head->command >> 31;
    size_t room = is_extended ? (head->out_words + tail->provider_out_words) * 8 : head->out_words * 4;
    void *out = room ? memset((void *)(uintptr_t)tail->response, 0, room) : NULL;
    const void *in = is_extended ? (const void *)(tail + 1) : tail;
    return fail(execute(fd, head->command & 0xff, is_extended, in, in + head->in_words * 8, out, out + head->out_words * 8), len);
}

/* A command of the `write` interface inside an ioctl. Only the rules' are known, so libibverbs goes on writing. */
static int invoke_write(int fd, struct ib_uverbs_ioctl_hdr *call) {
    const struct ib_uverbs_attr *found[UVERBS_ATTR_WRITE_CMD + 1] = {0};
    for (struct ib_uverbs_attr *field = call->attrs; field < call->attrs + call->num_attrs; field++)
        if (field->attr_id <= UVERBS_ATTR_WRITE_CMD)
            found[field->attr_id] = field;
    const struct ib_uverbs_attr *in = found[UVERBS_ATTR_CORE_IN], *out = found[UVERBS_ATTR_CORE_OUT];
    uint64_t command = found[UVERBS_ATTR_WRITE_CMD] ? found[UVERBS_ATTR_WRITE_CMD]->data ^ IB_USER_VERBS_CMD_FLAG_EXTENDED : 0;
    if (command != IB_USER_VERBS_EX_CMD_CREATE_FLOW && command != IB_USER_VERBS_EX_CMD_DESTROY_FLOW)
        return EPROTONOSUPPORT;
    if (call->driver_id != RDMA_DRIVER_MLX5 || call->length != sizeof *call + call->num_attrs * sizeof *call->attrs || !in)
        return EINVAL;
    if (command == IB_USER_VERBS_EX_CMD_CREATE_FLOW && (!out || out->len < sizeof(struct ib_uverbs_create_flow_resp)))
        return ENOSPC;
    const void *request = in->len <= sizeof in->data ? &in->data : (const void *)(uintptr_t)in->data;
    return execute(fd, command, 1, request, NULL, out ? (void *)(uintptr_t)out->data : NULL, NULL);
}

/* libibverbs only opens this way, since only so does it learn that optional access flags work. */
static int invoke(int fd, struct ib_uverbs_ioctl_hdr *call) {
    if (call->object_id == UVERBS_OBJECT_DEVICE && call->method_id == UVERBS_METHOD_INVOKE_WRITE)
        return invoke_write(fd, call);
    if (call->object_id == UVERBS_OBJECT_ASYNC_EVENT) {
        int readable = -1, error = event_pipe(fd, EVENTS, &readable);
        call->attrs[0].data = readable;
        return error;
    }
    if (call->object_id != UVERBS_OBJECT_DEVICE || call->method_id != UVERBS_METHOD_GET_CONTEXT)
        return EPROTONOSUPPORT;
    struct reply has_clock = {0};
    int error = ask(fd, COMMAND(OPEN), &has_clock, NULL);
    const struct mlx5_ib_alloc_ucontext_resp context = {
        .qp_tab_size = 1 << 18, .bf_reg_size = 512, .tot_bfregs = 16, .cache_line_size = 64, .max_sq_desc_sz = 1024,
        .max_rq_desc_sz = 512, .max_send_wqebb = 32768, .max_recv_wr = 32768, .num_ports = 1,
        .comp_mask = has_clock.words[0] ? MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET : 0, .response_length = sizeof context,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE, .eth_min_inline = MLX5_USER_INLINE_MODE_L2,
        .cqe_version = 1, .log_uar_size = 12, .num_uars_per_page = 1};
    for (struct ib_uverbs_attr *field = call->attrs; field < call->attrs + call->num_attrs; field++) {
        void *out = (void *)(uintptr_t)field->data;
        if (field->attr_id == UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS)
            *(uint32_t *)out = 8; /* VECTORS of lib.rs. */
        else if (field->attr_id == UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT)
            *(uint64_t *)out = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS;
        else if (field->attr_id == UVERBS_ATTR_UHW_OUT)
            memcpy(out, &context, field->len < sizeof context ? field->len : sizeof context);
    }
    return error;
}

#define LAST_ARGUMENT(type, after) ({ va_list rest; va_start(rest, after); type last = va_arg(rest, type); va_end(rest); last; })

int ioctl(int fd, unsigned long command, ...) {
    void *argument = LAST_ARGUMENT(void *, command);
    if (command == RDMA_VERBS_IOCTL && is_device(fd))
        return fail(invoke(fd, argument), 0);
    static int (*next)(int, unsigned long, ...);
    if (!next)
        next = dlsym(RTLD_NEXT, "ioctl");
    return next(fd, command, argument);
}

void *mmap(void *address, size_t len, int access, int flags, int fd, off_t offset) {
    if (fd < 0 || !is_device(fd))
        return (void *)syscall(SYS_mmap, address, len, access, flags, fd, offset);
    struct reply reply;
    int pages = -1;
    if (fail(ask(fd, COMMAND(MAP, offset / 4096), &reply, &pages), 0))
        return MAP_FAILED;
    void *start = (void *)syscall(SYS_mmap, address, len, access, flags, pages, reply.words[0]);
    syscall(SYS_close, pages);
    return start;
}

/* Read at the start, since nginx's workers clear their environment. */
static char sockets_dir[sizeof(struct sockaddr_un) - 32];
__attribute__((constructor)) static void find_sockets(void) {
    snprintf(sockets_dir, sizeof sockets_dir, "%s", getenv("SYSFS_PATH") ?: "");
}

int open(const char *path, int flags, ...) {
    if (!is_node(path))
        return openat(AT_FDCWD, path, flags, LAST_ARGUMENT(int, flags));
    struct sockaddr_un adapter = {.sun_family = AF_UNIX};
    snprintf(adapter.sun_path, sizeof adapter.sun_path, "%s/software-uverbs%s", sockets_dir, path + sizeof PREFIX - 1);
    int fd = syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || !syscall(SYS_connect, fd, &adapter, sizeof adapter))
        return fd;
    syscall(SYS_close, fd);
    return fail(ENOENT, 0);
}

int __open_2(const char *path, int flags) { return open(path, flags, 0); }

/* The device's number is that of /dev/null. */
int stat(const char *path, struct stat *status) { return fstatat(AT_FDCWD, is_node(path) ? "/dev/null" : path, status, 0); }

int fstat(int fd, struct stat *status) {
    int result = fd < 0 ? fail(EBADF, 0) : fstatat(fd, "", status, AT_EMPTY_PATH);
    return !result && S_ISSOCK(status->st_mode) && is_device(fd) ? stat("/dev/null", status) : result;
}

/* A kernel with RDMA would list its own devices, and libibverbs would not look at SYSFS_PATH. */
int socket(int domain, int type, int protocol) {
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
        return fail(EPROTONOSUPPORT, 0);
    return syscall(SYS_socket, domain, type, protocol);
}

/* Makes libibverbs look older than it is. */
void *dlvsym(void *library, const char *name, const char *version) {
    const char *hidden = getenv("ADAPTER_HIDDEN_SYMBOL");
    void *(*next)(void *, const char *, const char *) = dlsym(RTLD_NEXT, "dlvsym");
    return hidden && !strcmp(hidden, name) ? NULL : next(library, name, version);
}
