/* SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * The MXL Fabrics API, as the MXL SDK 1.1 and 1.2 have it. This header and its library are an
 * independent implementation. Flows, readers and writers still come from the SDK's libmxl.so.1.
 *
 * An initiator copies a flow to targets by remote write. For a transfer to go on, both must
 * keep calling: a target its Read functions, an initiator its MakeProgress functions. Either may
 * pause between transfers: where no kernel answers for it meanwhile, a thread does.
 *
 * Every function gives MXL_ERR_INVALID_ARG for a null pointer that it needs, and for a handle that
 * is null, destroyed or of another kind; and MXL_ERR_INVALID_STATE for use before set-up. Reasons go
 * to standard error, as far as MXL_LOG_LEVEL allows. Calls on one object wait for each other.
 */

#ifndef MXL_FABRICS_H
#define MXL_FABRICS_H

#include <stddef.h>
#include <stdint.h>

#if __has_include(<mxl/flow.h>)
#include <mxl/flow.h>
#include <mxl/mxl.h>
#else
/* Without the SDK's headers, what this one needs of them. */
typedef struct mxlInstance_t *mxlInstance;
typedef struct mxlFlowReader_t *mxlFlowReader;
typedef struct mxlFlowWriter_t *mxlFlowWriter;
typedef enum mxlStatus {
    MXL_STATUS_OK,
    MXL_ERR_UNKNOWN,
    MXL_ERR_FLOW_NOT_FOUND,
    MXL_ERR_OUT_OF_RANGE_TOO_LATE,
    MXL_ERR_OUT_OF_RANGE_TOO_EARLY,
    MXL_ERR_INVALID_FLOW_READER,
    MXL_ERR_INVALID_FLOW_WRITER,
    MXL_ERR_TIMEOUT,
    MXL_ERR_INVALID_ARG,
    MXL_ERR_CONFLICT,
    MXL_ERR_PERMISSION_DENIED,
    MXL_ERR_FLOW_INVALID,
    MXL_ERR_STRLEN = 1024,
    MXL_ERR_INTERRUPTED,
    MXL_ERR_NO_FABRIC,
    MXL_ERR_INVALID_STATE,
    MXL_ERR_INTERNAL,
    MXL_ERR_NOT_READY,
    MXL_ERR_NOT_FOUND,
    MXL_ERR_EXISTS,
    MXL_ERR_UNSUPPORTED_OPERATION
} mxlStatus;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The value of every `version` member. */
#define MXL_FABRICS_API_VERSION 0
#define MXL_FABRICS_FLAG(n) (1 << (n))

typedef struct mxlFabricsInstance_t *mxlFabricsInstance;
typedef struct mxlFabricsTarget_t *mxlFabricsTarget;
typedef struct mxlFabricsInitiator_t *mxlFabricsInitiator;
/* A target's addresses and keys. Whoever has them can feed the target. */
typedef struct mxlFabricsTargetInfo_t *mxlFabricsTargetInfo;

typedef enum mxlFabricsProvider_t {
    MXL_FABRICS_PROVIDER_ANY = 0, /* Only in a query. */
    MXL_FABRICS_PROVIDER_TCP = 1,
    MXL_FABRICS_PROVIDER_VERBS = 2,
    MXL_FABRICS_PROVIDER_EFA = 3,
    MXL_FABRICS_PROVIDER_SHM = 4
} mxlFabricsProvider;

typedef enum mxlFabricsInterfaceCapFlags_t {
    MXL_FABRICS_IFACE_CAP_BLOCKING_OPERATIONS = MXL_FABRICS_FLAG(0),
    MXL_FABRICS_IFACE_CAP_REMOTE_WRITE = MXL_FABRICS_FLAG(1), /* Set-up must ask for this. */
    MXL_FABRICS_IFACE_CAP_SEND_RECEIVE = MXL_FABRICS_FLAG(2)
} mxlFabricsInterfaceCapFlags;

typedef struct mxlFabricsEndpointAddress_t {
    /* A numeric address, or for shm any name. NULL takes the provider's first interface. */
    char const *node;
    /* A port, or for shm a name. It needs a node. NULL, "" and "0" leave it to the library. */
    char const *service;
} mxlFabricsEndpointAddress;

typedef struct mxlFabricsInterfaceCaps_t {
    int version;
    uint64_t flags;          /* Of mxlFabricsInterfaceCapFlags. */
    uint64_t maxMessageSize; /* Reported in a list; set-up does not read it. */
} mxlFabricsInterfaceCaps;

typedef struct mxlFabricsInterfaceConfig_t {
    int version;
    mxlFabricsProvider provider;
    mxlFabricsInterfaceCaps caps;
    mxlFabricsEndpointAddress address;
    char const *attr; /* In a list, a JSON object with members such as "device_name". */
} mxlFabricsInterfaceConfig;

typedef struct mxlFabricsInterfaceList_t {
    struct mxlFabricsInterfaceList_t *next;
    mxlFabricsInterfaceConfig interface;
} mxlFabricsInterfaceList;

typedef struct mxlFabricsTargetConfig_t {
    int version;
    mxlFabricsInterfaceConfig interface;
    mxlFlowWriter writer;
} mxlFabricsTargetConfig;

typedef struct mxlFabricsInitiatorConfig_t {
    int version;
    mxlFabricsInterfaceConfig interface;
    mxlFlowReader reader;
} mxlFabricsInitiatorConfig;

/* No options are defined. Sets FI_MR_CACHE_MONITOR=disabled in the environment, unless it is set. */
mxlStatus mxlFabricsCreateInstance(mxlInstance mxl, char const *options, mxlFabricsInstance *instance);
/* Also destroys its targets and initiators. */
mxlStatus mxlFabricsDestroyInstance(mxlFabricsInstance instance);

/* Lists the interfaces with the query's provider and node, or without a query all. No match gives NULL. */
mxlStatus mxlFabricsGetInterfaces(mxlFabricsInstance instance, mxlFabricsInterfaceConfig const *query,
                                  mxlFabricsInterfaceList **list);
/* Frees a whole list with its strings. NULL is allowed. */
mxlStatus mxlFabricsFreeInterfaceList(mxlFabricsInterfaceList *list);

mxlStatus mxlFabricsCreateTarget(mxlFabricsInstance instance, mxlFabricsTarget *target);
mxlStatus mxlFabricsDestroyTarget(mxlFabricsInstance instance, mxlFabricsTarget target);

/* Listens, in place of any earlier set-up. The writer must have nothing open. The options are NULL,
 * empty or JSON: "cqDepth" is the least size of libfabric's completion queues. Free `info` after use. */
mxlStatus mxlFabricsTargetSetup(mxlFabricsTarget target, mxlFabricsTargetConfig const *config,
                                char const *options, mxlFabricsTargetInfo *info);

/* Gives a grain of which more has arrived, or MXL_ERR_NOT_READY. Its payload and header are in
 * place: open it with the writer, and commit it. A signal may give MXL_ERR_INTERRUPTED. */
mxlStatus mxlFabricsTargetReadGrain(mxlFabricsTarget target, uint16_t timeoutMs, uint64_t *index);
mxlStatus mxlFabricsTargetReadGrainNonBlocking(mxlFabricsTarget target, uint64_t *index);

/* The same for the `count` samples before `head`. */
mxlStatus mxlFabricsTargetReadSamples(mxlFabricsTarget target, uint16_t timeoutMs, uint64_t *head, size_t *count);
mxlStatus mxlFabricsTargetReadSamplesNonBlocking(mxlFabricsTarget target, uint64_t *head, size_t *count);

mxlStatus mxlFabricsCreateInitiator(mxlFabricsInstance instance, mxlFabricsInitiator *initiator);
mxlStatus mxlFabricsDestroyInitiator(mxlFabricsInstance instance, mxlFabricsInitiator initiator);

/* Opens an endpoint, in place of any earlier set-up and its targets. No options are defined. */
mxlStatus mxlFabricsInitiatorSetup(mxlFabricsInitiator initiator, mxlFabricsInitiatorConfig const *config,
                                   char const *options);

/* Adds one of at most 24 targets, and copies `info`. Progress connects it, and reconnects it until
 * it is removed. On shm and EFA, adding it twice gives MXL_ERR_EXISTS. */
mxlStatus mxlFabricsInitiatorAddTarget(mxlFabricsInitiator initiator, mxlFabricsTargetInfo info);
/* Also drops what is queued for it. MXL_ERR_NOT_FOUND if it was not added. */
mxlStatus mxlFabricsInitiatorRemoveTarget(mxlFabricsInitiator initiator, mxlFabricsTargetInfo info);

/* Queues the slices from `start` to before `end` for each target that is connected. Send an invalid
 * grain as 0, 0. A grain that its slot does not hold, or no longer holds, arrives as invalid. A valid
 * one needs a later MakeProgress. Both transfers give MXL_ERR_NOT_READY if a queue is full. */
mxlStatus mxlFabricsInitiatorTransferGrain(mxlFabricsInitiator initiator, uint64_t index, uint16_t start,
                                           uint16_t end);
/* Queues the `count` samples before `head`. Each target takes its flow's maxSyncBatchSizeHint at once. */
mxlStatus mxlFabricsInitiatorTransferSamples(mxlFabricsInitiator initiator, uint64_t head, size_t count);

/* MXL_ERR_NOT_READY while a transfer is unfinished, or a target has yet to be reached for the first
 * time. On tcp and verbs, MXL_ERR_INTERRUPTED if there is no target. */
mxlStatus mxlFabricsInitiatorMakeProgressBlocking(mxlFabricsInitiator initiator, uint16_t timeoutMs);
mxlStatus mxlFabricsInitiatorMakeProgressNonBlocking(mxlFabricsInitiator initiator);

/* The names are "any", "tcp", "verbs", "efa" and "shm". */
mxlStatus mxlFabricsProviderFromString(char const *name, mxlFabricsProvider *provider);
/* With a NULL buffer, both ToString functions store the size that is needed, its NUL included. A
 * smaller buffer gives MXL_ERR_STRLEN. */
mxlStatus mxlFabricsProviderToString(mxlFabricsProvider provider, char *buffer, size_t *size);

/* The text is JSON. */
mxlStatus mxlFabricsTargetInfoToString(mxlFabricsTargetInfo info, char *buffer, size_t *size);
mxlStatus mxlFabricsTargetInfoFromString(char const *json, mxlFabricsTargetInfo *info);
mxlStatus mxlFabricsFreeTargetInfo(mxlFabricsTargetInfo info);

#ifdef __cplusplus
}
#endif

#endif
