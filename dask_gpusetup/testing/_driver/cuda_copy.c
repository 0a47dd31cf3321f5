/* The driver API: copies and fills, and the count of copies.
 *
 * Each is done before its call returns, the asynchronous ones included. */
#include "cuda_internal.h"

#include <string.h>
#include <unistd.h>

/* One end of a copy: rows that lie `pitch` bytes apart. */
struct region {
    CUdeviceptr start;
    size_t pitch;
    CUmemorytype type; /* where the caller says that it is */
    struct allocation *allocation;
    char *bytes;
};

static struct region region(CUmemorytype type, CUdeviceptr start, size_t pitch)
{
    return (struct region){.start = start, .pitch = pitch, .type = type};
}

#define ON_HOST(pointer) region(CU_MEMORYTYPE_HOST, (uintptr_t)(pointer), 0)
#define ON_GPU(pointer) region(CU_MEMORYTYPE_DEVICE, pointer, 0)
#define ANYWHERE(pointer) region(CU_MEMORYTYPE_UNIFIED, pointer, 0)

static CUresult locate(struct region *region, size_t width, size_t height)
{
    size_t span;
    REQUIRE(height == 1 || region->pitch >= width);
    REQUIRE(!__builtin_mul_overflow(region->pitch, height - 1, &span) &&
            !__builtin_add_overflow(span, width, &span));
    struct allocation *allocation = allocation_find(region->start, 1);
    if (!allocation) {
        REQUIRE(region->type != CU_MEMORYTYPE_DEVICE);
        REQUIRE(region->start && region->start < DEVICE_OFFSET);
        region->bytes = (char *)(uintptr_t)region->start;
        return CUDA_SUCCESS;
    }
    size_t offset = region->start - allocation->start;
    REQUIRE(span <= allocation->size - offset);
    REQUIRE(region->type != CU_MEMORYTYPE_HOST || allocation->kind != DEVICE);
    if (is_on_device(allocation))
        TRY(check_context(allocation->context));
    region->allocation = allocation;
    region->bytes = allocation->bytes + offset;
    return CUDA_SUCCESS;
}

/* Bytes move outside the lock, so another thread's free must not take them away. */
static void keep(const struct region *region)
{
    if (region->allocation)
        region->allocation->users++;
}

static void let_go(const struct region *region)
{
    if (region->allocation)
        allocation_put(region->allocation);
}

static void count_copy(const struct region *to, const struct region *from, size_t bytes)
{
    static struct tally *tally;
    bool to_gpu = is_on_device(to->allocation), from_gpu = is_on_device(from->allocation);
    if (!to_gpu && !from_gpu)
        return;
    if (!tally) {
        /* Once the rows run out they are shared, so that the totals stay right. */
        tally = &host.machine->tallies[host.machine->tally_count++ % MAX_TALLIES];
        tally->pid = getpid();
    }
    enum direction direction = !to_gpu ? TO_HOST : from_gpu ? ON_DEVICE : TO_DEVICE;
    tally->copies[direction]++;
    tally->bytes[direction] += bytes;
}

static CUresult check_queue(CUstream stream)
{
    CUcontext context;
    TRY(current_context(&context));
    return stream_context(stream, &context);
}

static CUresult copy(struct region to, struct region from, size_t width, size_t height,
                     CUstream stream)
{
    {
        ENTER();
        TRY(check_queue(stream));
        if (!width || !height)
            return CUDA_SUCCESS;
        TRY(locate(&to, width, height));
        TRY(locate(&from, width, height));
        keep(&to);
        keep(&from);
        count_copy(&to, &from, width * height);
    }
    for (size_t row = 0; row < height; row++)
        memmove(to.bytes + row * to.pitch, from.bytes + row * from.pitch, width);
    let_go(&to);
    let_go(&from);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy(ANYWHERE(to), ANYWHERE(from), size, 1, stream);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return cuMemcpyAsync(to, from, size, NULL);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    return copy(ON_GPU(to), ON_HOST(from), size, 1, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size)
{
    return cuMemcpyHtoDAsync(to, from, size, NULL);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy(ON_HOST(to), ON_GPU(from), size, 1, stream);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size)
{
    return cuMemcpyDtoHAsync(to, from, size, NULL);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy(ON_GPU(to), ON_GPU(from), size, 1, stream);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return cuMemcpyDtoDAsync(to, from, size, NULL);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, UNUSED CUcontext to_context, CUdeviceptr from,
                           UNUSED CUcontext from_context, size_t size, CUstream stream)
{
    return cuMemcpyDtoDAsync(to, from, size, stream);
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, size_t size)
{
    return cuMemcpyPeerAsync(to, to_context, from, from_context, size, NULL);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *job, CUstream stream)
{
    TRY(initialized());
    REQUIRE(job);
    if (job->srcMemoryType == CU_MEMORYTYPE_ARRAY ||
        job->dstMemoryType == CU_MEMORYTYPE_ARRAY)
        return CUDA_ERROR_NOT_SUPPORTED;
    CUdeviceptr to = job->dstMemoryType == CU_MEMORYTYPE_HOST ? (uintptr_t)job->dstHost
                                                              : job->dstDevice;
    CUdeviceptr from = job->srcMemoryType == CU_MEMORYTYPE_HOST ? (uintptr_t)job->srcHost
                                                                : job->srcDevice;
    to += job->dstY * job->dstPitch + job->dstXInBytes;
    from += job->srcY * job->srcPitch + job->srcXInBytes;
    return copy(region(job->dstMemoryType, to, job->dstPitch),
                region(job->srcMemoryType, from, job->srcPitch), job->WidthInBytes,
                job->Height, stream);
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D *job)
{
    return cuMemcpy2DAsync(job, NULL);
}

CUresult cuMemcpy2DUnaligned(const CUDA_MEMCPY2D *job)
{
    return cuMemcpy2DAsync(job, NULL);
}

static CUresult fill(CUdeviceptr start, size_t pitch, const void *item, size_t item_size,
                     size_t items, size_t height, CUstream stream)
{
    struct region to = region(CU_MEMORYTYPE_DEVICE, start, pitch);
    size_t width;
    {
        ENTER();
        TRY(check_queue(stream));
        if (!items || !height)
            return CUDA_SUCCESS;
        REQUIRE(start % item_size == 0);
        REQUIRE(!__builtin_mul_overflow(items, item_size, &width));
        TRY(locate(&to, width, height));
        keep(&to);
    }
    for (size_t row = 0; row < height; row++) {
        char *bytes = to.bytes + row * pitch;
        memcpy(bytes, item, item_size);
        for (size_t done = item_size; done < width; done *= 2)
            memcpy(bytes + done, bytes, done < width - done ? done : width - done);
    }
    let_go(&to);
    return CUDA_SUCCESS;
}

/* The four fills for items of one width: flat or 2D, on a stream or not. */
#define DEFINE_FILLS(type, flat, flat_async, rows, rows_async)                         \
    CUresult flat(CUdeviceptr start, type item, size_t items)                          \
    {                                                                                  \
        return fill(start, 0, &item, sizeof item, items, 1, NULL);                     \
    }                                                                                  \
    CUresult flat_async(CUdeviceptr start, type item, size_t items, CUstream stream)   \
    {                                                                                  \
        return fill(start, 0, &item, sizeof item, items, 1, stream);                   \
    }                                                                                  \
    CUresult rows(CUdeviceptr start, size_t pitch, type item, size_t items,            \
                  size_t height)                                                       \
    {                                                                                  \
        return fill(start, pitch, &item, sizeof item, items, height, NULL);            \
    }                                                                                  \
    CUresult rows_async(CUdeviceptr start, size_t pitch, type item, size_t items,      \
                        size_t height, CUstream stream)                                \
    {                                                                                  \
        return fill(start, pitch, &item, sizeof item, items, height, stream);          \
    }

DEFINE_FILLS(unsigned char, cuMemsetD8, cuMemsetD8Async, cuMemsetD2D8, cuMemsetD2D8Async)
DEFINE_FILLS(unsigned short, cuMemsetD16, cuMemsetD16Async, cuMemsetD2D16,
             cuMemsetD2D16Async)
DEFINE_FILLS(unsigned int, cuMemsetD32, cuMemsetD32Async, cuMemsetD2D32,
             cuMemsetD2D32Async)
