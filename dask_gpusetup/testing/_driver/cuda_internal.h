/* Shared by the files of libcuda.so.1.
 *
 * cuda.h renames functions to their newest version (cuMemAlloc to cuMemAlloc_v2), so
 * that is the one a definition gives. Where CUDA 12 and 13 differ on which that is, the
 * version is spelt out. Older ones are in cuda_legacy.c. */
#pragma once

#include <cuda.h>

#include "common.h"
#include "machine.h"

#if CUDA_VERSION < 12080
#error "The simulator needs the headers of CUDA 12.8 or later."
#endif

#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)

/* Begins an API function. The lock guards all of this process's driver state, and the
 * helpers below expect it to be held. */
#define ENTER()                                                                        \
    TRY(initialized());                                                                \
    HOLD(&driver_lock)

/* cuda_init.c */

extern pthread_mutex_t driver_lock;
extern struct attachment host;
extern int visible[MAX_GPUS]; /* by ordinal: the index into machine.devices */
extern int visible_count;

CUresult initialized(void);
uint64_t next_id(void);

static inline CUresult check_ordinal(CUdevice ordinal)
{
    bool valid = ordinal >= 0 && ordinal < visible_count;
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static inline struct device *device_at(CUdevice ordinal)
{
    return &host.machine->devices[visible[ordinal]];
}

static inline struct gpu *gpu_at(CUdevice ordinal)
{
    return &host.machine->gpus[device_at(ordinal)->gpu];
}

/* cuda_visibility.c: fills `visible` from the environment. */

CUresult choose_visible_devices(void);

/* cuda_device.c */

void parse_uuid(const struct device *device, CUuuid *uuid);
bool are_peers(CUdevice one, CUdevice other);

/* cuda_handles.c: lets a stale or made-up handle be an error rather than a crash. */

enum handle_kind { CONTEXT, STREAM, EVENT, POOL, GRAPH, EXECUTABLE_GRAPH };

void *handle_new(enum handle_kind kind, size_t size);
bool handle_is(const void *handle, enum handle_kind kind);
/* Makes the handle invalid, and leaves its memory to the caller. */
void handle_forget(void *handle);
void handle_delete(void *handle);

/* cuda_stream.c */

/* Streams, events and work end with their context, also if that is retained anew. */
struct owner {
    CUcontext context;
    uint64_t context_id;
};

enum { MAX_CAPTURE_STREAMS = 64 };

/* A place in a capture: how many nodes of each of its streams come before it. */
struct capture_point {
    unsigned nodes[MAX_CAPTURE_STREAMS];
};

struct CUstream_st {
    enum handle_kind kind;
    int users; /* its handle, its pending work, and a capture */
    struct owner owner;
    unsigned flags;
    int priority;
    uint64_t id;
    int pending; /* how much work is not done, from `first` to `last` */
    struct work *first, *last;
    CUstream next_busy, next_of_thread;
    struct capture *capture;
    int member; /* its position among the capture's streams */
    struct capture_point point;
};

void start_own_streams(CUcontext context);

/* cuda_context.c */

struct CUctx_st {
    enum handle_kind kind;
    CUdevice device;
    bool active;
    int retains;
    unsigned flags;
    uint64_t id;    /* new each time that it becomes active */
    uint64_t peers; /* a bit for each device that it has enabled access to */
    struct CUstream_st legacy;
    struct CUstream_st records; /* its work comes after all of the context's */
    struct CUstream_st waits;   /* all of the context's work comes after its work */
};

static inline struct owner owner_of(CUcontext context)
{
    return (struct owner){context, context->id};
}

/* From now until the process ends, its contexts on the device answer with the error. */
void set_fault(CUdevice ordinal, CUresult error);
CUresult check_device(CUdevice ordinal);
CUresult check_owner(struct owner owner);
CUresult given_or_current(CUcontext *context);
CUresult check_context(CUcontext context);
CUresult current_context(CUcontext *context);
CUresult cuCtxSynchronize_v2(CUcontext context); /* CUDA 12 does not declare it */
CUresult push_context(CUcontext context);
void pop_if_current(CUcontext context);

/* cuda_lifetime.c */

const struct lease *lease_of(CUdevice ordinal);
void close_inherited_leases(void);

/* cuda_queue.c */

/* Waits for all of a context's work, and releases the lock meanwhile. */
CUresult await_context(CUcontext context);
bool in_host_function(void);
/* For the end of the process: from now on no work is done, and nothing waits for it. */
void abandon_work(void);

/* cuda_capture.c. A check that fails invalidates the captures that it fails for. */

/* For a call that the thread's and the captures' modes may forbid. */
CUresult capture_check_unsafe_call(void);
/* For a call that concerns all of a context's streams. */
CUresult capture_check_context(CUcontext context);
void capture_forget_context(CUcontext context);

/* cuda_copy.c */

void count_copy(enum direction direction, size_t bytes);

/* cuda_pool.c */

/* Takes device memory, if need be from the idle bytes of pools other than `asking`. */
bool reserve_memory(CUdevice ordinal, uint64_t bytes, CUmemoryPool asking);
void pool_take_back(CUmemoryPool pool, size_t size);
/* Trims each pool to its release threshold, as a synchronisation does. */
void pools_release_excess(void);
void pools_empty(CUdevice ordinal);

/* cuda_allocation.c */

enum memory_kind { DEVICE, MANAGED, PINNED, REGISTERED };

/* A device pointer is the address of its host backing plus this. Linux maps nothing
 * so high unless asked to, so the host faults if it follows one. */
#define DEVICE_OFFSET ((CUdeviceptr)1 << 48)

struct allocation {
    CUdeviceptr start;
    size_t size;
    char *bytes;
    enum memory_kind kind;
    unsigned flags;
    bool sync_memops;
    uint64_t id;
    CUcontext context;
    CUmemoryPool pool; /* that it came from, if any */
    int users;         /* the table, each operation on it, and a pool that may reuse it */
    struct allocation *previous, *next;
};

/* `registered` is the caller's memory for REGISTERED, and otherwise NULL. */
CUresult allocation_new(enum memory_kind kind, size_t size, void *registered,
                        struct allocation **made);
/* For device memory that the pool has already reserved. */
CUresult allocation_in_pool(CUmemoryPool pool, CUcontext context, size_t size,
                            struct allocation **made);
/* Puts a pool's deleted allocation back in the table, as a new one. */
bool allocation_restore(struct allocation *allocation);
/* The allocation that starts at an address, if any. */
struct allocation *allocation_at(CUdeviceptr start);
/* The allocation that holds the whole of a range, if any. */
struct allocation *allocation_around(CUdeviceptr start, size_t size);
/* The allocation that overlaps a range, if any. */
struct allocation *allocation_find(CUdeviceptr start, size_t size);
void allocation_delete(struct allocation *allocation);
void allocation_delete_all(CUcontext context);
/* Ends one use. The last one gives the bytes back. */
void allocation_put(struct allocation *allocation);

static inline bool is_on_device(const struct allocation *allocation)
{
    return allocation && (allocation->kind == DEVICE || allocation->kind == MANAGED);
}
