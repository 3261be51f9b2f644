/* As much of the SDK's libmxl as application.c and the library call. With the SDK's headers on the
 * include path, application.c uses those instead. */

#include <mxl/fabrics.h>
#include <stdbool.h>

#if !__has_include(<mxl/flow.h>)
typedef struct {
    uint32_t version, size;
    uint64_t index;
    uint32_t flags, grainSize;
    uint16_t totalSlices, validSlices;
    uint8_t reserved[4068];
} mxlGrainInfo;

typedef struct {
    struct {
        struct {
            void *pointer;
            size_t size;
        } fragments[2];
    } base;
    size_t stride, count;
} mxlMutableWrappedMultiBufferSlice, mxlWrappedMultiBufferSlice;

mxlInstance mxlCreateInstance(char const *domain, char const *options);
mxlStatus mxlCreateFlowWriter(mxlInstance, char const *definition, char const *options, mxlFlowWriter *, void *, bool *);
mxlStatus mxlCreateFlowReader(mxlInstance, char const *id, char const *options, mxlFlowReader *);
mxlStatus mxlFlowWriterGetGrainInfo(mxlFlowWriter, uint64_t index, mxlGrainInfo *);
mxlStatus mxlFlowWriterOpenGrain(mxlFlowWriter, uint64_t index, mxlGrainInfo *, uint8_t **payload);
mxlStatus mxlFlowWriterCommitGrain(mxlFlowWriter, mxlGrainInfo const *);
mxlStatus mxlFlowWriterOpenSamples(mxlFlowWriter, uint64_t head, size_t count, mxlMutableWrappedMultiBufferSlice *);
mxlStatus mxlFlowWriterCommitSamples(mxlFlowWriter);
mxlStatus mxlFlowReaderGetGrainSliceNonBlocking(mxlFlowReader, uint64_t index, uint16_t slices, mxlGrainInfo *, uint8_t **payload);
mxlStatus mxlFlowReaderGetSamplesNonBlocking(mxlFlowReader, uint64_t head, size_t count, mxlWrappedMultiBufferSlice *);
#endif
