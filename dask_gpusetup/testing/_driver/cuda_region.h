/* What copies and fills have in common. */
#pragma once

#include "cuda_queue.h"

/* One end of a copy: rows that lie `pitch` bytes apart. */
struct region {
    CUdeviceptr start;
    size_t pitch;
    CUmemorytype type; /* where the caller says that it is */
    struct allocation *allocation;
    char *bytes;
};

static inline struct region region(CUmemorytype type, CUdeviceptr start, size_t pitch)
{
    return (struct region){.start = start, .pitch = pitch, .type = type};
}

/* Which form of a function was called: the one that takes a stream, or the plain one. */
struct call {
    CUstream stream;
    bool async;
};

#define ASYNC(handle) ((struct call){.stream = handle, .async = true})
#define BLOCKING ((struct call){.stream = NULL})

/* Checks a region, and fills in its allocation (NULL for pageable memory) and bytes. */
CUresult locate(struct region *region, size_t width, size_t height);
/* As `stream_open`, for the calls that also need a current context. */
CUresult open_in_context(CUstream handle, CUstream *stream);

/* Whether even a plain call may return before it has finished with this memory. */
static inline bool may_lag(const struct region *region)
{
    const struct allocation *allocation = region->allocation;
    return allocation && allocation->kind == DEVICE && !allocation->sync_memops;
}
