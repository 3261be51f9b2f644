/* An application of the Fabrics API: application SOURCE-DOMAIN COPY-DOMAIN VIDEO-JSON AUDIO-JSON
 *
 * The video is v210a of 96 x 8, and the audio is stereo at 48 kHz. With -DSDK it leaves out what
 * the SDK's own library does not promise, and then passes there too. */

#include "libmxl.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

_Static_assert(sizeof(mxlFabricsInterfaceCaps) == 24 && sizeof(mxlFabricsInterfaceConfig) == 56, "");
_Static_assert(offsetof(mxlFabricsInterfaceConfig, address) == 32 && sizeof(mxlFabricsInterfaceList) == 64, "");
_Static_assert(offsetof(mxlFabricsTargetConfig, writer) == 64 && offsetof(mxlFabricsInitiatorConfig, reader) == 64, "");

#define IS(expected, found) \
    do { \
        long long value = (found); \
        if (value != (expected)) \
            printf("line %d: %s is %lld, not %s\n", __LINE__, #found, value, #expected), exit(1); \
    } while (0)
#define OK(call) IS(MXL_STATUS_OK, call)
#define BAD(call) IS(MXL_ERR_INVALID_ARG, call)
#define UNTIL(condition) \
    for (time_t start = time(NULL); !(condition);) \
    IS(true, time(NULL) - start < 60)

static mxlInstance source, copy;
static mxlFabricsInstance fabrics;

struct pair {
    mxlFlowWriter from, to;
    mxlFlowReader sent, received;
    mxlFabricsTarget target;
    mxlFabricsInitiator initiator;
    mxlFabricsTargetInfo info;
};

static mxlFabricsInterfaceConfig at(mxlFabricsProvider provider, char const *node, char const *service)
{
    return (mxlFabricsInterfaceConfig){.provider = provider, .caps = {.flags = 3, .maxMessageSize = 1}, .address = {node, service}};
}

static struct pair open_flows(char const *definition)
{
    struct pair pair;
    char id[37] = "";
    memcpy(id, strchr(strstr(definition, "\"id\"") + 4, '"') + 1, 36);
    OK(mxlCreateFlowWriter(source, definition, NULL, &pair.from, NULL, NULL));
    OK(mxlCreateFlowWriter(copy, definition, NULL, &pair.to, NULL, NULL));
    OK(mxlCreateFlowReader(source, id, NULL, &pair.sent));
    OK(mxlCreateFlowReader(copy, id, NULL, &pair.received));
    OK(mxlFabricsCreateTarget(fabrics, &pair.target));
    OK(mxlFabricsCreateInitiator(fabrics, &pair.initiator));
    return pair;
}

/* With `is_sdk`, the target info loses what only this library reads, as it would in the SDK's. */
static struct pair connect_pair(char const *definition, mxlFabricsProvider provider, bool is_sdk)
{
    struct pair pair = open_flows(definition);
    bool is_tcp = provider == MXL_FABRICS_PROVIDER_TCP;
    mxlFabricsTargetConfig target = {0, at(provider, is_tcp ? "127.0.0.1" : NULL, NULL), pair.to};
    mxlFabricsInitiatorConfig initiator = {0, target.interface, pair.sent};
    mxlFabricsTargetInfo info;
    OK(mxlFabricsTargetSetup(pair.target, &target, "{\"cqDepth\": 64}", &info));
    OK(mxlFabricsInitiatorSetup(pair.initiator, &initiator, NULL));

    char json[8192];
    size_t size = 0;
    OK(mxlFabricsTargetInfoToString(info, NULL, &size));
    size--;
    IS(MXL_ERR_STRLEN, mxlFabricsTargetInfoToString(info, json, &size));
    size++;
    OK(mxlFabricsTargetInfoToString(info, json, &size));
    IS(true, strlen(json) + 1 == size);
    OK(mxlFabricsFreeTargetInfo(info));
    if (is_sdk && strstr(json, "\"xlio\""))
        strstr(json, "\"xlio\"")[1] = strstr(json, "\"flowId\"")[1] = '_';
    OK(mxlFabricsTargetInfoFromString(json, &pair.info));

    IS(is_tcp ? MXL_ERR_INTERRUPTED : MXL_STATUS_OK, mxlFabricsInitiatorMakeProgressNonBlocking(pair.initiator));
    IS(MXL_ERR_NOT_FOUND, mxlFabricsInitiatorRemoveTarget(pair.initiator, pair.info));
    OK(mxlFabricsInitiatorAddTarget(pair.initiator, pair.info));
    if (!is_tcp)
        IS(MXL_ERR_EXISTS, mxlFabricsInitiatorAddTarget(pair.initiator, pair.info));
    uint64_t index;
    UNTIL(mxlFabricsTargetReadGrain(pair.target, 1, &index) == MXL_ERR_NOT_READY &&
          !mxlFabricsInitiatorMakeProgressBlocking(pair.initiator, 1));
    return pair;
}

static void close_pair(struct pair pair)
{
    OK(mxlFabricsInitiatorRemoveTarget(pair.initiator, pair.info));
    UNTIL(mxlFabricsInitiatorMakeProgressBlocking(pair.initiator, 10) != MXL_ERR_NOT_READY);
    OK(mxlFabricsFreeTargetInfo(pair.info));
    OK(mxlFabricsDestroyInitiator(fabrics, pair.initiator));
    OK(mxlFabricsDestroyTarget(fabrics, pair.target));
}

static void carry_slices(struct pair pair, uint64_t index, uint16_t first, uint16_t end, uint32_t flags)
{
    mxlGrainInfo info;
    uint8_t *sent, *received;
    OK(mxlFlowWriterOpenGrain(pair.from, index, &info, &sent));
    for (uint32_t at = 0; at < info.grainSize; at++)
        sent[at] = at % 251 + index;
    info.validSlices = end, info.flags = flags;
    OK(mxlFlowWriterCommitGrain(pair.from, &info));
    OK(mxlFabricsInitiatorTransferGrain(pair.initiator, index, first, end));

    uint64_t arrived;
    UNTIL((mxlFabricsInitiatorMakeProgressNonBlocking(pair.initiator), !mxlFabricsTargetReadGrainNonBlocking(pair.target, &arrived)));
    IS(true, arrived == index);
    /* It is the application that commits. */
    if (first == 0)
        IS(MXL_ERR_OUT_OF_RANGE_TOO_EARLY, mxlFlowReaderGetGrainSliceNonBlocking(pair.received, index, 0, &info, &received));
    OK(mxlFlowWriterOpenGrain(pair.to, index, &info, &received));
    OK(mxlFlowWriterCommitGrain(pair.to, &info));
    OK(mxlFlowReaderGetGrainSliceNonBlocking(pair.received, index, end, &info, &received));
    IS(true, info.validSlices == end && info.flags == flags);
    IS(0, memcmp(sent, received, end * 256) || memcmp(sent + 2048, received + 2048, end * 128));
    UNTIL(mxlFabricsTargetReadGrainNonBlocking(pair.target, &arrived) == MXL_ERR_NOT_READY &&
          !mxlFabricsInitiatorMakeProgressNonBlocking(pair.initiator));
}

static void carry_grains(char const *definition, mxlFabricsProvider provider, bool is_sdk)
{
    /* A multiple of the ring's 5 slots. */
    static uint64_t index = 1000;
    struct pair pair = connect_pair(definition, provider, is_sdk);
    mxlGrainInfo info;
    OK(mxlFlowWriterGetGrainInfo(pair.to, 0, &info));
    IS(true, info.index == (index == 1000 ? 0 : index - 5));
    for (int count = 0; count < 8; count++)
        carry_slices(pair, index++, 0, 8, 0);
    carry_slices(pair, index, 0, 3, 0);
    carry_slices(pair, index++, 3, 8, 0);
    carry_slices(pair, index++, 0, 0, 1);
    BAD(mxlFabricsInitiatorTransferGrain(pair.initiator, index, 5, 4));
    IS(MXL_ERR_INVALID_STATE, mxlFabricsInitiatorTransferGrain(pair.initiator, index, 0, 900));
    IS(MXL_ERR_INVALID_STATE, mxlFabricsInitiatorTransferSamples(pair.initiator, 480, 480));
    close_pair(pair);
}

static float *sample(mxlMutableWrappedMultiBufferSlice *slices, size_t channel, size_t at)
{
    size_t first = slices->base.fragments[0].size / 4;
    char *start = slices->base.fragments[at >= first].pointer;
    return (float *)(start + channel * slices->stride) + (at >= first ? at - first : at);
}

static void carry_samples(char const *definition, mxlFabricsProvider provider, bool is_sdk)
{
    static uint64_t head = 19000;
    struct pair pair = connect_pair(definition, provider, is_sdk);
    mxlMutableWrappedMultiBufferSlice slices;
    uint64_t arrived;
    size_t count;
    /* More than once round both the flow's ring and the target's. */
    for (int batch = 0; batch < 50; batch++) {
        OK(mxlFlowWriterOpenSamples(pair.from, head += 480, 480, &slices));
        for (size_t at = 0; at < 960; at++)
            *sample(&slices, at / 480, at % 480) = head + at;
        OK(mxlFlowWriterCommitSamples(pair.from));
        OK(mxlFabricsInitiatorTransferSamples(pair.initiator, head, 480));
        UNTIL((mxlFabricsInitiatorMakeProgressNonBlocking(pair.initiator),
               !(batch % 2 ? mxlFabricsTargetReadSamples(pair.target, 1, &arrived, &count)
                           : mxlFabricsTargetReadSamplesNonBlocking(pair.target, &arrived, &count))));
        IS(true, arrived == head && count == 480);
        OK(mxlFlowWriterOpenSamples(pair.to, head, count, &slices));
        OK(mxlFlowWriterCommitSamples(pair.to));
        for (size_t at = 0; at < 960; at++)
            IS(true, *sample(&slices, at / 480, at % 480) == head + at);
    }
    BAD(mxlFabricsInitiatorTransferSamples(pair.initiator, head, 0));
    BAD(mxlFabricsInitiatorTransferSamples(pair.initiator, head, 481));
    IS(MXL_ERR_INVALID_STATE, mxlFabricsInitiatorTransferGrain(pair.initiator, 0, 0, 1));
    OK(mxlFabricsInitiatorTransferSamples(pair.initiator, head, 480));
    UNTIL((mxlFabricsInitiatorMakeProgressNonBlocking(pair.initiator),
           mxlFabricsTargetReadGrain(pair.target, 1, &arrived) == MXL_ERR_INVALID_STATE));
    close_pair(pair);
}

static void list_interfaces(void)
{
    mxlFabricsInterfaceList *list;
    mxlFabricsInterfaceConfig query = at(MXL_FABRICS_PROVIDER_TCP, "127.0.0.1", NULL);
    OK(mxlFabricsGetInterfaces(fabrics, &query, &list));
    IS(true, list->interface.provider == MXL_FABRICS_PROVIDER_TCP && !strcmp(list->interface.address.node, "127.0.0.1"));
    IS(true, list->interface.caps.flags == 7 && list->interface.caps.maxMessageSize == UINT64_MAX);
    IS(true, strstr(list->interface.attr, "\"device_name\":\"lo\"") != NULL);
    OK(mxlFabricsFreeInterfaceList(list));
    query.address.node = "198.18.9.9";
    OK(mxlFabricsGetInterfaces(fabrics, &query, &list));
    IS(true, list == NULL);
    OK(mxlFabricsFreeInterfaceList(list));
    OK(mxlFabricsGetInterfaces(fabrics, NULL, &list));
    int providers = 0;
    for (mxlFabricsInterfaceList *entry = list; entry; entry = entry->next)
        providers |= 1 << entry->interface.provider;
    IS(1 << MXL_FABRICS_PROVIDER_TCP | 1 << MXL_FABRICS_PROVIDER_SHM, providers);
    OK(mxlFabricsFreeInterfaceList(list));

    char name[6];
    size_t size = 0;
    OK(mxlFabricsProviderToString(MXL_FABRICS_PROVIDER_VERBS, NULL, &size));
    IS(6, size--);
    IS(MXL_ERR_STRLEN, mxlFabricsProviderToString(MXL_FABRICS_PROVIDER_VERBS, name, &size));
    OK(mxlFabricsProviderToString(MXL_FABRICS_PROVIDER_EFA, name, &size));
    OK(mxlFabricsProviderFromString(name, &query.provider));
    IS(3, query.provider);
    BAD(mxlFabricsProviderFromString("TCP", &query.provider));
    BAD(mxlFabricsProviderToString(9, name, &size));
}

static void make_mistakes(char const *definition)
{
    struct pair pair = open_flows(definition);
    mxlFabricsInstance other;
    uint64_t index;
    size_t size = 0;
    IS(MXL_ERR_INVALID_STATE, mxlFabricsTargetReadGrainNonBlocking(pair.target, &index));
    IS(MXL_ERR_INVALID_STATE, mxlFabricsInitiatorTransferGrain(pair.initiator, 0, 0, 1));
    IS(MXL_ERR_INVALID_STATE, mxlFabricsInitiatorMakeProgressBlocking(pair.initiator, 1));

    struct {
        mxlFabricsInterfaceConfig interface;
        uint64_t flags;
        char const *options;
        mxlStatus status;
    } const setups[] = {
        {at(1, "127.0.0.1", NULL), 1, NULL, MXL_ERR_INVALID_ARG},
        {at(1, "127.0.0.1", NULL), 4, NULL, MXL_ERR_NO_FABRIC},
        {at(0, "127.0.0.1", NULL), 2, NULL, MXL_ERR_INVALID_STATE},
        {at(9, "127.0.0.1", NULL), 2, NULL, MXL_ERR_INVALID_ARG},
        {at(1, NULL, "7001"), 2, NULL, MXL_ERR_INVALID_ARG},
        {at(1, "localhost", NULL), 2, NULL, MXL_ERR_INVALID_ARG},
        {at(1, "198.18.9.9", NULL), 2, NULL, MXL_ERR_UNKNOWN},
        {at(1, "127.0.0.1", "port"), 2, NULL, MXL_ERR_UNKNOWN},
        {at(3, NULL, NULL), 2, NULL, MXL_ERR_UNKNOWN},
        {at(1, "127.0.0.1", NULL), 2, "{\"cqDepth\": 0}", MXL_ERR_INVALID_ARG},
        {at(1, "127.0.0.1", NULL), 2, "[", MXL_ERR_INVALID_ARG},
        {at(1, "127.0.0.1", "7001"), 2, "", MXL_STATUS_OK},
        {at(1, "127.0.0.1", "7001"), 2, "{}", MXL_STATUS_OK},
    };
    mxlFabricsTargetConfig config = {.writer = pair.to};
    for (size_t row = 0; row < sizeof setups / sizeof *setups; row++) {
        config.interface = setups[row].interface;
        config.interface.caps.flags = setups[row].flags;
        printf("set-up %zu\n", row);
        IS(setups[row].status, mxlFabricsTargetSetup(pair.target, &config, setups[row].options, &pair.info));
    }
    mxlFabricsTarget second;
    OK(mxlFabricsCreateTarget(fabrics, &second));
    IS(MXL_ERR_UNKNOWN, mxlFabricsTargetSetup(second, &config, NULL, &(mxlFabricsTargetInfo){0}));

    BAD(mxlFabricsCreateInstance(NULL, NULL, &other));
    BAD(mxlFabricsCreateInstance(source, NULL, NULL));
    BAD(mxlFabricsDestroyInstance(NULL));
    BAD(mxlFabricsGetInterfaces(fabrics, NULL, NULL));
    BAD(mxlFabricsCreateTarget(NULL, &second));
    BAD(mxlFabricsCreateInitiator(fabrics, NULL));
    BAD(mxlFabricsTargetSetup(pair.target, NULL, NULL, &pair.info));
    BAD(mxlFabricsTargetSetup(pair.target, &config, NULL, NULL));
    BAD(mxlFabricsTargetReadGrain(pair.target, 0, NULL));
    BAD(mxlFabricsTargetReadSamples(pair.target, 0, &index, NULL));
    BAD(mxlFabricsInitiatorSetup(pair.initiator, NULL, NULL));
    BAD(mxlFabricsInitiatorAddTarget(pair.initiator, NULL));
    BAD(mxlFabricsInitiatorRemoveTarget(NULL, pair.info));
    BAD(mxlFabricsProviderFromString(NULL, &config.interface.provider));
    BAD(mxlFabricsTargetInfoToString(pair.info, NULL, NULL));
    BAD(mxlFabricsTargetInfoFromString("{", &pair.info));
    IS(MXL_ERR_UNKNOWN, mxlFabricsTargetInfoFromString("{}", &pair.info));
    BAD(mxlFabricsFreeTargetInfo(NULL));
    OK(mxlFabricsCreateInstance(source, NULL, &other));
    BAD(mxlFabricsDestroyTarget(other, pair.target));
    BAD(mxlFabricsDestroyInitiator(other, pair.initiator));
    OK(mxlFabricsCreateTarget(other, &second));
    OK(mxlFabricsDestroyInstance(other));
    OK(mxlFabricsTargetInfoToString(pair.info, NULL, &size));
    OK(mxlFabricsFreeTargetInfo(pair.info));
#ifndef SDK
    BAD(mxlFabricsFreeTargetInfo(pair.info));
    BAD(mxlFabricsDestroyInstance(other));
    BAD(mxlFabricsTargetReadGrainNonBlocking(second, &index));
    BAD(mxlFabricsTargetReadGrainNonBlocking((mxlFabricsTarget)pair.initiator, &index));
    BAD(mxlFabricsInitiatorMakeProgressNonBlocking((mxlFabricsInitiator)&size));
    BAD(mxlFabricsFreeInterfaceList((mxlFabricsInterfaceList *)&size));
    config.writer = NULL;
    BAD(mxlFabricsTargetSetup(pair.target, &config, NULL, &pair.info));
#endif
    OK(mxlFabricsDestroyTarget(fabrics, pair.target));
}

static void on_signal(int number)
{
    (void)number;
}

int main(int argc, char **argv)
{
    IS(5, argc);
    signal(SIGINT, on_signal);
    source = mxlCreateInstance(argv[1], NULL);
    copy = mxlCreateInstance(argv[2], NULL);
    OK(mxlFabricsCreateInstance(source, NULL, &fabrics));
    list_interfaces();
    /* Loading libfabric has not replaced it. */
    IS(true, signal(SIGINT, SIG_DFL) == on_signal);
    make_mistakes(argv[3]);
    for (int is_sdk = 0; is_sdk < 2; is_sdk++) {
        carry_grains(argv[3], MXL_FABRICS_PROVIDER_TCP, is_sdk);
        carry_samples(argv[4], MXL_FABRICS_PROVIDER_TCP, is_sdk);
    }
#ifndef SDK
    carry_grains(argv[3], MXL_FABRICS_PROVIDER_SHM, false);
    carry_samples(argv[4], MXL_FABRICS_PROVIDER_SHM, false);
#endif
    OK(mxlFabricsDestroyInstance(fabrics));
    printf("passed\n");
}
