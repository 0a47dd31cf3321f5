/* The table of this process's allocations, and the host memory behind them. */
#include "cuda_internal.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    ALIGNMENT = 256,
    PAGE = 4096,
    /* From here on an allocation is a mapping of its own, which costs nothing until it
     * is touched, so a pool may be larger than the host's memory. Smaller ones come from
     * the heap, which keeps their number clear of vm.max_map_count. */
    LARGE = 4 << 20,
};

static void *by_address;          /* a balanced tree, for look-up */
static struct allocation *newest; /* a list, for ending a context */
static uint64_t pinned_bytes;

/* Ranges that overlap are equal. */
static int compare(const void *one, const void *other)
{
    const struct allocation *a = one, *b = other;
    if (a->start < b->start)
        return b->start - a->start < a->size ? 0 : -1;
    return a->start - b->start < b->size ? 0 : 1;
}

struct allocation *allocation_find(CUdeviceptr start, size_t size)
{
    struct allocation range = {.start = start, .size = size};
    struct allocation **node = tfind(&range, &by_address, compare);
    return node ? *node : NULL;
}

struct allocation *allocation_at(CUdeviceptr start)
{
    struct allocation *allocation = allocation_find(start, 1);
    return allocation && allocation->start == start ? allocation : NULL;
}

struct allocation *allocation_around(CUdeviceptr start, size_t size)
{
    struct allocation *found = allocation_find(start, 1);
    return found && size <= found->start + found->size - start ? found : NULL;
}

static char *get_backing(enum memory_kind kind, size_t size)
{
    void *bytes;
    if (size < LARGE) {
        if (posix_memalign(&bytes, kind == PINNED ? PAGE : ALIGNMENT, size))
            return NULL;
    } else {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | (kind == PINNED ? 0 : MAP_NORESERVE);
        bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (bytes == MAP_FAILED)
            return NULL;
        /* A GPU takes no page faults, so keep them out of copy times where possible. */
        madvise(bytes, size, MADV_HUGEPAGE);
    }
    if (kind == PINNED) /* resident from the start, as the real thing is */
        memset(bytes, 0, size);
    return bytes;
}

void allocation_put(struct allocation *allocation)
{
    if (--allocation->users)
        return;
    if (allocation->kind != REGISTERED && allocation->bytes) {
        if (allocation->size < LARGE)
            free(allocation->bytes);
        else
            munmap(allocation->bytes, allocation->size);
    }
    free(allocation);
}

/* Managed memory may exceed the GPU, so it is charged to nothing. */
static bool charge(const struct allocation *allocation)
{
    if (allocation->kind == DEVICE)
        return reserve_memory(allocation->context->device, allocation->size, NULL);
    if (allocation->kind == MANAGED)
        return true;
    if (allocation->size > host.machine->pinned_limit - pinned_bytes)
        return false;
    pinned_bytes += allocation->size;
    return true;
}

static void refund(const struct allocation *allocation)
{
    if (allocation->pool)
        pool_take_back(allocation->pool, allocation->size);
    else if (allocation->kind == DEVICE)
        lease_release(&host, lease_of(allocation->context->device), allocation->size);
    else if (allocation->kind != MANAGED)
        pinned_bytes -= allocation->size;
}

static bool enter_in_table(struct allocation *allocation)
{
    struct allocation **node = tsearch(allocation, &by_address, compare);
    /* An overlap is memory that its owner freed while it was still registered. */
    while (node && *node != allocation) {
        allocation_delete(*node);
        node = tsearch(allocation, &by_address, compare);
    }
    if (!node)
        return false;
    allocation->id = next_id();
    allocation->previous = NULL;
    allocation->next = newest;
    if (newest)
        newest->previous = allocation;
    newest = allocation;
    return true;
}

/* Gives backing to an allocation that has been charged for, and enters it. */
static CUresult create(struct allocation wanted, struct allocation **made)
{
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (!wanted.bytes)
        wanted.bytes = get_backing(wanted.kind, wanted.size);
    wanted.start = (uintptr_t)wanted.bytes + (wanted.kind == DEVICE ? DEVICE_OFFSET : 0);
    wanted.users = 1;
    *allocation = wanted;
    if (!allocation->bytes || !enter_in_table(allocation)) {
        allocation_put(allocation);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *made = allocation;
    return CUDA_SUCCESS;
}

CUresult allocation_new(enum memory_kind kind, size_t size, void *registered,
                        struct allocation **made)
{
    struct allocation wanted = {.kind = kind, .size = size, .bytes = registered};
    TRY(current_context(&wanted.context));
    REQUIRE(size);
    TRY(capture_check_unsafe_call());
    if (!charge(&wanted))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = create(wanted, made);
    if (result)
        refund(&wanted);
    return result;
}

CUresult allocation_in_pool(CUmemoryPool pool, CUcontext context, size_t size,
                            struct allocation **made)
{
    struct allocation wanted = {
        .kind = DEVICE, .size = size, .context = context, .pool = pool};
    return create(wanted, made);
}

bool allocation_restore(struct allocation *allocation)
{
    if (!enter_in_table(allocation))
        return false;
    allocation->users++;
    allocation->sync_memops = false;
    return true;
}

void allocation_delete(struct allocation *allocation)
{
    tdelete(allocation, &by_address, compare);
    if (allocation->next)
        allocation->next->previous = allocation->previous;
    if (allocation->previous)
        allocation->previous->next = allocation->next;
    else
        newest = allocation->next;
    refund(allocation);
    allocation_put(allocation);
}

void allocation_delete_all(CUcontext context)
{
    for (struct allocation *each = newest, *next; each; each = next) {
        next = each->next;
        if (each->context == context)
            allocation_delete(each);
    }
}
