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
        return lease_reserve(&host, lease_of(allocation->context), allocation->size);
    if (allocation->kind == MANAGED)
        return true;
    if (allocation->size > host.machine->pinned_limit - pinned_bytes)
        return false;
    pinned_bytes += allocation->size;
    return true;
}

static void refund(const struct allocation *allocation)
{
    if (allocation->kind == DEVICE)
        lease_release(&host, lease_of(allocation->context), allocation->size);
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
    allocation->next = newest;
    if (newest)
        newest->previous = allocation;
    newest = allocation;
    return true;
}

CUresult allocation_new(enum memory_kind kind, size_t size, void *registered,
                        struct allocation **made)
{
    CUcontext context;
    TRY(current_context(&context));
    REQUIRE(size);
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *allocation = (struct allocation){
        .kind = kind, .size = size, .context = context, .id = next_id(), .users = 1};
    if (charge(allocation)) {
        allocation->bytes = registered ? registered : get_backing(kind, size);
        allocation->start =
            (uintptr_t)allocation->bytes + (kind == DEVICE ? DEVICE_OFFSET : 0);
        if (allocation->bytes && enter_in_table(allocation)) {
            *made = allocation;
            return CUDA_SUCCESS;
        }
        refund(allocation);
    }
    allocation_put(allocation);
    return CUDA_ERROR_OUT_OF_MEMORY;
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
