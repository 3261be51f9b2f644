/* What xlio-ring's example mlx5_instructions does, with libmlx5's ibv_post_send and ibv_poll_cq. */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(call) ({ __auto_type result = (call); if (!result) { perror(#call); exit(1); } result; })
#define ROUNDS 256

static uint8_t memory[65][2048];

__attribute__((noipa)) int measured_post(struct ibv_qp *queue, struct ibv_send_wr *first) {
    struct ibv_send_wr *refused;
    return ibv_post_send(queue, first, &refused);
}

__attribute__((noipa)) int measured_poll(struct ibv_cq *queue, struct ibv_wc *done) { return ibv_poll_cq(queue, 64, done); }

__attribute__((noipa)) int measured_reap(struct ibv_cq *queue, struct ibv_wc *done) { return ibv_poll_cq(queue, 64, done); }

__attribute__((noipa)) int measured_refill(struct ibv_wq *queue, struct ibv_recv_wr *first) {
    struct ibv_recv_wr *refused;
    return ibv_post_wq_recv(queue, first, &refused);
}

int main(int count, char **arguments) {
    MUST(count == 5);
    int size = atoi(arguments[3]), burst = atoi(arguments[4]), polled = 0;
    struct ibv_context *context = MUST(ibv_open_device(MUST(ibv_get_device_list(NULL))[0]));
    struct ibv_pd *domain = MUST(ibv_alloc_pd(context));
    uint32_t key = MUST(ibv_reg_mr(domain, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE))->lkey;
    struct ibv_cq *sent = MUST(ibv_create_cq(context, 255, NULL, NULL, 0));
    struct ibv_cq *received = MUST(ibv_create_cq(context, 255, NULL, NULL, 0));
    struct ibv_qp *sender = MUST(ibv_create_qp(domain, (&(struct ibv_qp_init_attr){
        .send_cq = sent, .recv_cq = sent, .cap = {512, 0, 2, 0, 204}, .qp_type = IBV_QPT_RAW_PACKET})));
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        MUST(!ibv_modify_qp(sender, (&(struct ibv_qp_attr){.qp_state = state, .port_num = 1}),
                            IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));

    struct ibv_wq *buffers = MUST(ibv_create_wq(context, (&(struct ibv_wq_init_attr){
        .wq_type = IBV_WQT_RQ, .max_wr = 64, .max_sge = 1, .pd = domain, .cq = received})));
    MUST(!ibv_modify_wq(buffers, (&(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY})));
    struct ibv_qp *receiver = MUST(ibv_create_qp_ex(context, (&(struct ibv_qp_init_attr_ex){
        .qp_type = IBV_QPT_RAW_PACKET, .pd = domain, .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, 40, memory[0], 0},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .rwq_ind_tbl = MUST(ibv_create_rwq_ind_table(context, (&(struct ibv_rwq_ind_table_init_attr){0, &buffers, 0})))})));
    struct {
        struct ibv_flow_attr head;
        struct ibv_flow_spec_tcp_udp ports;
    } rule = {{.size = sizeof rule, .num_of_specs = 1, .port = 1},
              {IBV_FLOW_SPEC_TCP, sizeof rule.ports, {htons(9), 0}, {0xffff, 0}}};
    MUST(ibv_create_flow(receiver, &rule.head));

    uint8_t *frame = memory[64];
    MUST(sscanf(arguments[2], "%hhx:%hhx:%hhx:%hhx:%hhx:%hhx", frame, frame + 1, frame + 2, frame + 3, frame + 4, frame + 5) == 6);
    memcpy(frame + 6, frame, 6);
    memcpy(frame + 12, (uint8_t[42]){8, 0, 0x45, 0, (40 + size) >> 8, 40 + size, 0, 0, 0, 0, 1, 6, 0, 0, 198, 19, 0, 1,
                                     198, 19, 0, 2, 0, 9, 0, 9, [34] = 0x50, 0x10}, 42);
    struct ibv_sge parts[] = {{(uintptr_t)frame, 54, key}, {(uintptr_t)frame + 64, size, key}};
    struct ibv_send_wr requests[64];
    for (int at = 0; at < burst; at++)
        requests[at] = (struct ibv_send_wr){
            .next = at + 1 < burst ? &requests[at + 1] : NULL, .sg_list = parts, .num_sge = 2, .opcode = IBV_WR_SEND,
            .send_flags = IBV_SEND_IP_CSUM | (at + 1 == burst) * IBV_SEND_SIGNALED | (54 + size <= 204) * IBV_SEND_INLINE};

    struct ibv_sge places[64];
    struct ibv_recv_wr refills[64];
    for (int at = 0; at < burst; at++) {
        places[at] = (struct ibv_sge){(uintptr_t)memory[at], 2048, key};
        refills[at] = (struct ibv_recv_wr){0, at + 1 < burst ? &refills[at + 1] : NULL, &places[at], 1};
    }

    for (int round = 0; round < ROUNDS; round++) {
        struct ibv_wc done[64];
        MUST(!measured_refill(buffers, refills));
        MUST(!measured_post(sender, requests));
        usleep(5000);
        int got = measured_poll(received, done);
        for (polled += got; got < burst;)
            got += ibv_poll_cq(received, 64, done);
        MUST(done[0].status == IBV_WC_SUCCESS && done[0].byte_len == 54 + size);
        measured_reap(sent, done);
    }
    printf("post=%d poll=%d\n", ROUNDS * burst, polled);
}
