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

enum handle_kind { CONTEXT, STREAM, EVENT };

void *handle_new(enum handle_kind kind, size_t size);
bool handle_is(const void *handle, enum handle_kind kind);
void handle_delete(void *handle);

/* cuda_context.c */

struct CUctx_st {
    enum handle_kind kind;
    CUdevice device;
    bool active;
    int retains;
    unsigned flags;
    uint64_t id;    /* new each time that it becomes active */
    uint64_t peers; /* a bit for each device that it has enabled access to */
};

CUresult check_context(CUcontext context);
CUresult current_context(CUcontext *context);
CUresult push_context(CUcontext context);
void pop_if_current(CUcontext context);

/* cuda_lifetime.c */

const struct lease *lease_of(CUcontext context);
void close_inherited_leases(void);

/* cuda_stream.c */

CUresult stream_context(CUstream stream, CUcontext *context);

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
    atomic_int users; /* the table, and each copy under way */
    struct allocation *previous, *next;
};

/* `registered` is the caller's memory for REGISTERED, and otherwise NULL. */
CUresult allocation_new(enum memory_kind kind, size_t size, void *registered,
                        struct allocation **made);
/* The allocation that overlaps a range, if any. */
struct allocation *allocation_find(CUdeviceptr start, size_t size);
void allocation_delete(struct allocation *allocation);
void allocation_delete_all(CUcontext context);
/* Ends one use, and needs no lock. The last one gives the bytes back. */
void allocation_put(struct allocation *allocation);

static inline bool is_on_device(const struct allocation *allocation)
{
    return allocation && (allocation->kind == DEVICE || allocation->kind == MANAGED);
}
