/* A stand-in for the SDK's libmxl.so.1. It opens flows that exist, and then behaves as the SDK does:
 * opening a grain overwrites its slot's index, and only a commit moves the head. */

#include "libmxl.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct flow {
    uint64_t *head, open;
    /* Slots and their files, or else samples, channels and their one file. */
    uint32_t slots, length, channels;
    uint8_t *media[16];
};

static void *map(mxlInstance domain, char const *id, char const *name, bool is_writer)
{
    char path[512];
    snprintf(path, sizeof path, "%s/%.36s.mxl-flow/%s", (char *)domain, id, name);
    int file = open(path, O_RDWR);
    return mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | (is_writer ? PROT_WRITE : 0), MAP_SHARED, file, 0);
}

static void *open_flow(mxlInstance domain, char const *id, bool is_writer)
{
    struct flow *flow = calloc(1, sizeof *flow);
    uint32_t *data = map(domain, id, "data", is_writer);
    *flow = (struct flow){.head = (uint64_t *)data + 25, .slots = data[38], .length = data[35], .channels = data[34]};
    if (!flow->slots)
        flow->media[0] = map(domain, id, "channels", is_writer);
    for (uint32_t slot = 0; slot < flow->slots; slot++) {
        char name[32];
        sprintf(name, "grains/data.%u", slot);
        flow->media[slot] = map(domain, id, name, is_writer);
    }
    return flow;
}

static mxlGrainInfo *grain(struct flow *flow, uint64_t index)
{
    return (mxlGrainInfo *)flow->media[index % flow->slots];
}

static void slice(struct flow *flow, uint64_t head, size_t count, mxlWrappedMultiBufferSlice *out)
{
    size_t start = (head + flow->length - count) % flow->length;
    size_t first = count < flow->length - start ? count : flow->length - start;
    *out = (mxlWrappedMultiBufferSlice){
        {{{flow->media[0] + 4 * start, 4 * first}, {flow->media[0], 4 * (count - first)}}}, 4 * flow->length, flow->channels};
}

#define FLOW ((struct flow *)handle)

mxlInstance mxlCreateInstance(char const *domain, char const *options)
{
    return (mxlInstance)strdup(domain);
}

mxlStatus mxlCreateFlowWriter(mxlInstance domain, char const *definition, char const *options, mxlFlowWriter *out, void *info, bool *is_new)
{
    *out = open_flow(domain, strchr(strstr(definition, "\"id\"") + 4, '"') + 1, true);
    return MXL_STATUS_OK;
}

mxlStatus mxlCreateFlowReader(mxlInstance domain, char const *id, char const *options, mxlFlowReader *out)
{
    *out = open_flow(domain, id, false);
    return MXL_STATUS_OK;
}

mxlStatus mxlFlowWriterGetGrainInfo(mxlFlowWriter handle, uint64_t index, mxlGrainInfo *info)
{
    if (!FLOW->slots)
        return MXL_ERR_INVALID_FLOW_WRITER;
    *info = *grain(FLOW, index);
    return MXL_STATUS_OK;
}

mxlStatus mxlFlowWriterOpenGrain(mxlFlowWriter handle, uint64_t index, mxlGrainInfo *info, uint8_t **payload)
{
    if (FLOW->slots) {
        FLOW->open = grain(FLOW, index)->index = index;
        *payload = (uint8_t *)grain(FLOW, index) + 8192;
    }
    return mxlFlowWriterGetGrainInfo(handle, index, info);
}

mxlStatus mxlFlowWriterCommitGrain(mxlFlowWriter handle, mxlGrainInfo const *info)
{
    *grain(FLOW, *FLOW->head = FLOW->open) = *info;
    return MXL_STATUS_OK;
}

mxlStatus mxlFlowWriterOpenSamples(mxlFlowWriter handle, uint64_t head, size_t count, mxlMutableWrappedMultiBufferSlice *out)
{
    if (FLOW->slots)
        return MXL_ERR_INVALID_FLOW_WRITER;
    slice(FLOW, FLOW->open = head, count, out);
    return MXL_STATUS_OK;
}

mxlStatus mxlFlowWriterCommitSamples(mxlFlowWriter handle)
{
    *FLOW->head = FLOW->open;
    return MXL_STATUS_OK;
}

mxlStatus mxlFlowWriterCancelGrain(mxlFlowWriter handle)
{
    FLOW->open = UINT64_MAX;
    return MXL_STATUS_OK;
}

mxlStatus mxlFlowWriterCancelSamples(mxlFlowWriter handle)
{
    return mxlFlowWriterCancelGrain(handle);
}

mxlStatus mxlFlowReaderGetRuntimeInfo(mxlFlowReader handle, uint64_t *info)
{
    *info = *FLOW->head;
    return MXL_STATUS_OK;
}

mxlStatus mxlFlowReaderGetGrainSliceNonBlocking(mxlFlowReader handle, uint64_t index, uint16_t slices, mxlGrainInfo *info, uint8_t **payload)
{
    if (!FLOW->slots)
        return MXL_ERR_INVALID_FLOW_READER;
    *info = *grain(FLOW, index);
    *payload = (uint8_t *)grain(FLOW, index) + 8192;
    bool is_there = index <= *FLOW->head && (info->validSlices >= slices || info->flags & 1);
    return is_there ? MXL_STATUS_OK : MXL_ERR_OUT_OF_RANGE_TOO_EARLY;
}

mxlStatus mxlFlowReaderGetSamplesNonBlocking(mxlFlowReader handle, uint64_t head, size_t count, mxlWrappedMultiBufferSlice *out)
{
    if (FLOW->slots)
        return MXL_ERR_INVALID_FLOW_READER;
    slice(FLOW, head, count, out);
    return head <= *FLOW->head ? MXL_STATUS_OK : MXL_ERR_OUT_OF_RANGE_TOO_EARLY;
}
