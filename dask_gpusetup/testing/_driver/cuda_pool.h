/* A memory pool. It is a count of bytes: each allocation has host memory of its own. */
#pragma once

#include "cuda_queue.h"

struct CUmemPoolHandle_st {
    enum handle_kind kind;
    CUdevice device;
    bool destroyed;
    uint64_t max_size, threshold;
    uint64_t reserved, reserved_high; /* taken from the device */
    uint64_t used, used_high;         /* allocated and not freed */
    uint64_t freeing;                 /* freed, but the stream has not got so far */
    struct freed *freed;              /* those blocks, the newest first */
    int follow_events, opportunistic, internal_dependencies;
    uint64_t peers; /* a bit for each other device that may access it */
    CUmemoryPool next;
};

CUresult pool_new(CUdevice ordinal, CUmemoryPool *made);
/* Gives idle bytes back to the device, until the pool has only `keep`. */
void pool_trim(CUmemoryPool pool, uint64_t keep);
CUresult pool_allocate(CUmemoryPool pool, size_t size, CUstream stream,
                       CUdeviceptr *pointer);
CUresult pool_free(struct allocation *allocation, CUstream stream);
