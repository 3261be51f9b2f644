/* Posts the requests of its input with libmlx5, on a queue of the size that the ring has.
 *
 * A line is: FORM CHECKSUMS SIGNALED IS_LAST SEGMENT_SIZE HEX_BYTES POINTERS (ADDRESS LENGTH KEY)...
 * Form 0 copies the bytes, form 1 makes them the first segment, and form 2 a segmentation header. */
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(call) ({ __auto_type result = (call); if (!result) { perror(#call); exit(1); } result; })

static struct {
    struct ibv_send_wr request;
    struct ibv_sge segments[20];
    uint8_t bytes[1024];
} batch[64];

int main(void) {
    struct ibv_device **device = MUST(ibv_get_device_list(NULL));
    while (strcmp(ibv_get_device_name(*device), "mlx5_0"))
        device++;
    struct ibv_context *context = MUST(ibv_open_device(*device));
    struct ibv_cq *completions = MUST(ibv_create_cq(context, 8191, NULL, NULL, 0));
    struct ibv_qp *queue = MUST(ibv_create_qp_ex(context, (&(struct ibv_qp_init_attr_ex){
        .send_cq = completions, .recv_cq = completions, .cap = {512, 0, 17, 0, 204}, .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_MAX_TSO_HEADER, .pd = MUST(ibv_alloc_pd(context)),
        .max_tso_header = 128})));
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        MUST(!ibv_modify_qp(queue, (&(struct ibv_qp_attr){.qp_state = state, .port_num = 1}),
                            IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));

    int count = 0, form, checksums, signaled, is_last, size, pointers;
    char hex[2049];
    while (scanf("%d %d %d %d %d %2048s %d", &form, &checksums, &signaled, &is_last, &size, hex, &pointers) == 7) {
        struct ibv_send_wr *request = &batch[count].request, *refused;
        struct ibv_sge *segment = batch[count].segments;
        int len = strlen(hex) / 2;
        for (int at = 0; at < len; at++)
            sscanf(hex + 2 * at, "%2hhx", &batch[count].bytes[at]);
        *request = (struct ibv_send_wr){
            .next = is_last ? NULL : &batch[count + 1].request, .sg_list = segment, .num_sge = pointers + (form != 2),
            .opcode = form == 2 ? IBV_WR_TSO : IBV_WR_SEND, .tso = {batch[count].bytes, len, size},
            .send_flags = checksums * IBV_SEND_IP_CSUM | signaled * IBV_SEND_SIGNALED | !form * IBV_SEND_INLINE};
        if (form != 2)
            *segment++ = (struct ibv_sge){(uintptr_t)batch[count].bytes, len, 0};
        for (; pointers--; segment++)
            MUST(scanf("%" SCNu64 " %u %u", &segment->addr, &segment->length, &segment->lkey) == 3);
        count++;
        if (is_last) {
            MUST(!ibv_post_send(queue, &batch[0].request, &refused));
            while (ibv_poll_cq(completions, 1, &(struct ibv_wc){0}) > 0) {}
            count = 0;
        }
    }
}
