/* One end of the MXL SDK's protocol on the system's libfabric, sharing no code with the product.
 * It only moves bytes: the test decides what goes where, and reads FILE to see what came.
 *
 *   sdk_peer target PROVIDER NODE FILE REGIONS
 *       Cuts FILE into regions. Prints the address format and the address, then each region's
 *       address and key, and then the immediate data of each write.
 *   sdk_peer initiator PROVIDER NODE FILE ADDRESS
 *       Prints "connected", and then for each line "OFFSET LENGTH ADDRESS KEY DATA" writes from FILE
 *       and prints "written". DATA is -1 for none. */

#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#define TRY(call) \
    do { \
        long result = (call); \
        if (result < 0) \
            printf("failed: %s: %s\n", #call, fi_strerror(-result)), exit(1); \
    } while (0)

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *events;
static struct fid_cq *queue;
static struct fid_av *peers;
static struct fid_ep *endpoint;

static struct fid_mr *register_memory(void *start, size_t length, uint64_t access)
{
    struct fid_mr *region;
    uint64_t key;
    TRY(getrandom(&key, sizeof key, 0));
    TRY(fi_mr_reg(domain, start, length, access, 0, key, 0, &region, NULL));
    return region;
}

static void open_endpoint(struct fi_info *about)
{
    TRY(fi_endpoint(domain, about, &endpoint, NULL));
    TRY(fi_ep_bind(endpoint, peers ? &peers->fid : &events->fid, 0));
    TRY(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV));
    TRY(fi_enable(endpoint));
}

static struct fi_info *await_event(uint32_t wanted)
{
    uint32_t event;
    char entry[512];
    ssize_t length;
    while ((length = fi_eq_read(events, &event, entry, sizeof entry, 0)) == -FI_EAGAIN)
        usleep(1000);
    TRY(length);
    TRY(event == wanted ? 0 : -FI_ECONNRESET);
    /* The SDK's initiator sends no private data. */
    TRY(event != FI_CONNREQ || strcmp(info->fabric_attr->prov_name, "tcp") || length == sizeof(struct fi_eq_cm_entry) ? 0 : -FI_EINVAL);
    return ((struct fi_eq_cm_entry *)entry)->info;
}

static int try_completion(struct fi_cq_data_entry *done)
{
    ssize_t count = fi_cq_read(queue, done, 1);
    if (count == -FI_EAGAIN)
        return usleep(1000), 0;
    TRY(count);
    return 1;
}

static void target(char *memory, size_t size, size_t regions)
{
    struct fid_pep *listener = NULL;
    unsigned char name[256];
    size_t length = sizeof name;
    if (peers) {
        open_endpoint(info);
    } else {
        TRY(fi_passive_ep(fabric, info, &listener, NULL));
        TRY(fi_pep_bind(listener, &events->fid, 0));
        TRY(fi_listen(listener));
    }
    TRY(fi_getname(peers ? &endpoint->fid : &listener->fid, name, &length));
    printf("%u", peers ? info->addr_format : length == 16 ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6);
    for (size_t at = 0; at < length; at++)
        printf(" %u", name[at]);
    printf("\n");
    for (char *start = memory; start < memory + size; start += size / regions) {
        uint64_t key = fi_mr_key(register_memory(start, size / regions, FI_REMOTE_WRITE));
        printf("%lu %lu\n", info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)start : 0, key);
    }
    if (!peers) {
        open_endpoint(await_event(FI_CONNREQ));
        TRY(fi_accept(endpoint, "", 1));
        await_event(FI_CONNECTED);
    }
    for (uint64_t unused;;) {
        struct fi_cq_data_entry done;
        if (!strcmp(info->fabric_attr->prov_name, "verbs"))
            TRY(fi_recv(endpoint, &unused, sizeof unused, NULL, FI_ADDR_UNSPEC, NULL));
        while (!try_completion(&done)) {
        }
        printf("%u\n", (uint32_t)done.data);
    }
}

static void initiator(char *memory, size_t size, char const *address)
{
    void *descriptor = fi_mr_desc(register_memory(memory, size, FI_WRITE));
    fi_addr_t peer = FI_ADDR_UNSPEC;
    info->dest_addr = calloc(1, 256);
    for (info->dest_addrlen = 0; address[2 * info->dest_addrlen]; info->dest_addrlen++)
        sscanf(address + 2 * info->dest_addrlen, "%2hhx", (unsigned char *)info->dest_addr + info->dest_addrlen);
    open_endpoint(info);
    if (peers) {
        TRY(fi_av_insert(peers, info->dest_addr, 1, &peer, 0, NULL));
    } else {
        TRY(fi_connect(endpoint, info->dest_addr, NULL, 0));
        await_event(FI_CONNECTED);
    }
    printf("connected\n");
    size_t offset;
    struct fi_rma_iov there;
    for (long data; scanf("%zu %zu %lu %lu %ld", &offset, &there.len, &there.addr, &there.key, &data) == 5;) {
        struct iovec here = {memory + offset, there.len};
        struct fi_msg_rma message = {&here, &descriptor, 1, peer, &there, 1, NULL, data};
        struct fi_cq_data_entry done;
        ssize_t posted;
        while ((posted = fi_writemsg(endpoint, &message, FI_DELIVERY_COMPLETE | (data < 0 ? 0 : FI_REMOTE_CQ_DATA))) == -FI_EAGAIN)
            try_completion(&done);
        TRY(posted);
        while (!try_completion(&done)) {
        }
        printf("written\n");
    }
    fi_close(&endpoint->fid);
}

int main(int argc, char **argv)
{
    TRY(argc == 6 ? 0 : -FI_EINVAL);
    setlinebuf(stdout);
    int is_target = !strcmp(argv[1], "target"), is_shm = !strcmp(argv[2], "shm"), file = open(argv[4], O_RDWR);
    size_t size = lseek(file, 0, SEEK_END);
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = argv[2];
    hints->ep_attr->type = is_shm ? FI_EP_RDM : FI_EP_MSG;
    hints->caps = FI_RMA | (is_target ? FI_REMOTE_WRITE : FI_WRITE);
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    /* The shm of libfabric 1.17 crashes when a peer comes back under the same name. */
    char service[16];
    sprintf(service, "%d", getpid());
    TRY(fi_getinfo(FI_VERSION(1, 17), argv[3], is_shm ? service : NULL, FI_SOURCE, hints, &info));
    TRY(fi_fabric(info->fabric_attr, &fabric, NULL));
    TRY(fi_domain(fabric, info, &domain, NULL));
    TRY(fi_cq_open(domain, &(struct fi_cq_attr){.size = 8, .format = FI_CQ_FORMAT_DATA}, &queue, NULL));
    if (is_shm)
        TRY(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE, .count = 4}, &peers, NULL));
    else
        TRY(fi_eq_open(fabric, &(struct fi_eq_attr){.size = 8, .wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    if (is_target)
        target(memory, size, atoi(argv[5]));
    else
        initiator(memory, size, argv[5]);
}
