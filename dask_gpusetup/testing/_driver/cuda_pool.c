/* Stream-ordered allocation: what a pool reserves, reuses and gives back. */
#include "cuda_pool.h"

#include <stdlib.h>

/* A block that was freed on a stream, whose earlier work may still use it. */
struct freed {
    struct allocation *allocation;
    uint64_t stream_id;
    struct work *marker;
    struct freed *next;
};

static CUmemoryPool pools;

CUresult pool_new(CUdevice ordinal, CUmemoryPool *made)
{
    CUmemoryPool pool = handle_new(POOL, sizeof *pool);
    if (!pool)
        return CUDA_ERROR_OUT_OF_MEMORY;
    pool->device = ordinal;
    pool->max_size = UINT64_MAX;
    pool->follow_events = pool->opportunistic = pool->internal_dependencies = 1;
    pool->next = pools;
    *made = pools = pool;
    return CUDA_SUCCESS;
}

static uint64_t idle_bytes(CUmemoryPool pool)
{
    return pool->reserved - pool->used - pool->freeing;
}

/* Counts the block that `link` points to as idle, and takes it off the list. */
static void reclaim(CUmemoryPool pool, struct freed **link)
{
    struct freed *block = *link;
    *link = block->next;
    pool->freeing -= block->allocation->size;
    allocation_put(block->allocation);
    work_put(block->marker);
    free(block);
}

/* Reclaims the blocks whose free is done, or was queued on `stream`, if given. */
static void reclaim_safe(CUmemoryPool pool, CUstream stream)
{
    for (struct freed **link = &pool->freed; *link;) {
        if ((*link)->marker->state == DONE ||
            (stream && (*link)->stream_id == stream->id))
            reclaim(pool, link);
        else
            link = &(*link)->next;
    }
}

void pool_trim(CUmemoryPool pool, uint64_t keep)
{
    reclaim_safe(pool, NULL);
    uint64_t excess = pool->reserved > keep ? pool->reserved - keep : 0;
    uint64_t bytes = excess < idle_bytes(pool) ? excess : idle_bytes(pool);
    if (bytes)
        lease_release(&host, lease_of(pool->device), bytes);
    pool->reserved -= bytes;
}

void pools_release_excess(void)
{
    for (CUmemoryPool *link = &pools, pool; (pool = *link);) {
        pool_trim(pool, pool->threshold);
        if (pool->destroyed && !pool->reserved) {
            *link = pool->next;
            free(pool);
        } else {
            link = &pool->next;
        }
    }
}

void pools_empty(CUdevice ordinal)
{
    for (CUmemoryPool pool = pools; pool; pool = pool->next) {
        if (pool->device != ordinal)
            continue;
        while (pool->freed)
            reclaim(pool, &pool->freed);
        pool_trim(pool, 0);
    }
}

bool reserve_memory(CUdevice ordinal, uint64_t bytes, CUmemoryPool asking)
{
    if (lease_reserve(&host, lease_of(ordinal), bytes))
        return true;
    if (bytes > device_at(ordinal)->memory)
        return false;
    for (CUmemoryPool pool = pools; pool; pool = pool->next)
        if (pool->device == ordinal && pool != asking)
            pool_trim(pool, 0);
    return lease_reserve(&host, lease_of(ordinal), bytes);
}

/* Grows the pool, if need be, until it has `size` idle bytes. */
static bool grow(CUmemoryPool pool, size_t size)
{
    if (size <= idle_bytes(pool))
        return true;
    uint64_t more = size - idle_bytes(pool);
    if (more > pool->max_size - pool->reserved ||
        !reserve_memory(pool->device, more, pool))
        return false;
    pool->reserved += more;
    if (pool->reserved > pool->reserved_high)
        pool->reserved_high = pool->reserved;
    return true;
}

/* The address of a block that was freed on the same stream is handed out again at once,
 * so other streams that do not wait meet its earlier user's bytes. */
static struct allocation *reuse(CUmemoryPool pool, size_t size, CUstream stream)
{
    for (struct freed **link = &pool->freed; *link; link = &(*link)->next) {
        struct allocation *allocation = (*link)->allocation;
        if ((*link)->stream_id == stream->id && allocation->size == size &&
            allocation_restore(allocation)) {
            reclaim(pool, link);
            return allocation;
        }
    }
    return NULL;
}

static CUresult make_room(CUmemoryPool pool, size_t size, CUstream stream)
{
    reclaim_safe(pool, stream);
    while (!grow(pool, size)) {
        /* The last resort is to make this stream wait for other streams' frees. */
        if (!pool->freed || !pool->internal_dependencies)
            return CUDA_ERROR_OUT_OF_MEMORY;
        TRY(queue_work(stream, NULL, pool->freed->marker, NULL));
        reclaim(pool, &pool->freed);
    }
    return CUDA_SUCCESS;
}

CUresult pool_allocate(CUmemoryPool pool, size_t size, CUstream stream,
                       CUdeviceptr *pointer)
{
    struct allocation *allocation = reuse(pool, size, stream);
    if (!allocation) {
        /* The memory is charged through a context on the pool's own device. */
        CUcontext context = stream->owner.context;
        if (context->device != pool->device)
            return CUDA_ERROR_NOT_SUPPORTED;
        TRY(make_room(pool, size, stream));
        TRY(allocation_in_pool(pool, context, size, &allocation));
    }
    pool->used += size;
    if (pool->used > pool->used_high)
        pool->used_high = pool->used;
    *pointer = allocation->start;
    return CUDA_SUCCESS;
}

void pool_take_back(CUmemoryPool pool, size_t size)
{
    pool->used -= size;
}

/* Memory from cuMemAlloc can be freed on a stream too. It gets a pool to itself, which
 * ends at the first synchronisation after the free. */
static CUresult adopt(struct allocation *allocation)
{
    TRY(pool_new(allocation->context->device, &allocation->pool));
    handle_forget(allocation->pool);
    allocation->pool->destroyed = true;
    allocation->pool->reserved = allocation->pool->used = allocation->size;
    return CUDA_SUCCESS;
}

CUresult pool_free(struct allocation *allocation, CUstream stream)
{
    if (!allocation->pool)
        TRY(adopt(allocation));
    struct freed *block = malloc(sizeof *block);
    if (!block || queue_work(stream, NULL, NULL, &block->marker)) {
        free(block);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUmemoryPool pool = allocation->pool;
    block->allocation = allocation;
    block->stream_id = stream->id;
    block->next = pool->freed;
    pool->freed = block;
    pool->freeing += allocation->size;
    allocation->users++;
    allocation_delete(allocation);
    return CUDA_SUCCESS;
}
