/* The driver API: copies, and the count of them.
 *
 * When a call returns follows "API synchronization behavior" in CUDA's manual. */
#include "cuda_region.h"

#include <string.h>
#include <unistd.h>

enum {
    /* The bytes that move at a copy's end. The others move at its start, so that the
     * host's own time for them passes within the time that the copy takes. */
    TAIL = 4096,
    /* The most that an asynchronous copy stages without waiting for its stream. */
    STAGING = 64 << 10,
    PAGEABLE_SLOWDOWN = 2,
};

struct copy {
    struct operation operation;
    struct region to, from;
    size_t width, height;
    char staged[];
};

#define ON_HOST(pointer) region(CU_MEMORYTYPE_HOST, (uintptr_t)(pointer), 0)
#define ON_GPU(pointer) region(CU_MEMORYTYPE_DEVICE, pointer, 0)
#define ANYWHERE(pointer) region(CU_MEMORYTYPE_UNIFIED, pointer, 0)

CUresult locate(struct region *region, size_t width, size_t height)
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

CUresult open_in_context(CUstream handle, CUstream *stream)
{
    CUcontext context;
    TRY(current_context(&context));
    return stream_open(handle, stream);
}

void count_copy(enum direction direction, size_t bytes)
{
    static struct tally *tally;
    if (!tally) {
        /* Once the rows run out they are shared, so that the totals stay right. */
        tally = &host.machine->tallies[host.machine->tally_count++ % MAX_TALLIES];
        tally->pid = getpid();
    }
    tally->copies[direction]++;
    tally->bytes[direction] += bytes;
}

static size_t tail_of(size_t width)
{
    return width < TAIL ? width : TAIL;
}

/* The offset of a region's tail, which is the end of its last row. */
static size_t tail_in(const struct region *region, size_t width, size_t height)
{
    return (height - 1) * region->pitch + width - tail_of(width);
}

static void move_head(const struct operation *operation)
{
    const struct copy *job = (const struct copy *)operation;
    for (size_t row = 0; row < job->height; row++)
        memmove(job->to.bytes + row * job->to.pitch,
                job->from.bytes + row * job->from.pitch,
                job->width - (row + 1 == job->height ? tail_of(job->width) : 0));
}

static void move_tail(const struct operation *operation)
{
    const struct copy *job = (const struct copy *)operation;
    memmove(job->to.bytes + tail_in(&job->to, job->width, job->height),
            job->from.bytes + tail_in(&job->from, job->width, job->height),
            tail_of(job->width));
}

static CUresult copy_new(struct region to, struct region from, size_t width,
                         size_t height, bool staged, struct operation **made)
{
    struct copy *job = operation_new(sizeof *job + (staged ? width : 0));
    if (!job)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (staged)
        from.bytes = memcpy(job->staged, from.bytes, width);
    job->to = to;
    job->from = from;
    job->width = width;
    job->height = height;
    *made = &job->operation;
    operation_hold(*made, 0, to.allocation);
    operation_hold(*made, 1, from.allocation);
    (*made)->begin = height > 1 || width > TAIL ? move_head : NULL;
    (*made)->end = move_tail;
    return CUDA_SUCCESS;
}

CUresult write_new(CUdeviceptr start, const void *bytes, size_t size,
                   struct operation **made)
{
    struct region to = ON_GPU(start), from = {.bytes = (char *)bytes};
    TRY(locate(&to, size, 1));
    return copy_new(to, from, size, 1, true, made);
}

/* Sets how a copy is counted, and how long it takes. */
static void measure(struct operation *operation, size_t bytes, CUstream stream)
{
    const struct allocation *to = operation->held[0], *from = operation->held[1];
    if (!is_on_device(to) && !is_on_device(from))
        return;
    operation->copied = bytes;
    operation->direction = !is_on_device(to)    ? TO_HOST
                           : is_on_device(from) ? ON_DEVICE
                                                : TO_DEVICE;
    uint64_t rate = gpu_at(stream->owner.context->device)->copy_rate;
    if (rate && operation->direction != ON_DEVICE)
        operation->duration = 1e9 * bytes / rate * (to && from ? 1 : PAGEABLE_SLOWDOWN);
}

static CUresult copy(struct region to, struct region from, size_t width, size_t height,
                     struct call call)
{
    ENTER();
    CUstream stream;
    TRY(open_in_context(call.stream, &stream));
    if (!width || !height)
        return CUDA_SUCCESS;
    TRY(locate(&to, width, height));
    TRY(locate(&from, width, height));

    bool captured = call.async && stream->capture;
    /* From pageable memory, a copy returns once its last bytes are staged. */
    bool stages = !captured && !from.allocation && may_lag(&to);
    bool stages_all = stages && call.async && height == 1 && width <= STAGING;
    struct operation *operation;
    TRY(copy_new(to, from, width, height, stages_all, &operation));
    measure(operation, width * height, stream);
    if (captured || stages_all)
        return stream_run(stream, operation, NO_WAIT);
    if (!stages) {
        bool lags = call.async ? to.allocation && from.allocation && operation->copied
                               : may_lag(&to) && may_lag(&from);
        return stream_run(stream, operation, lags ? NO_WAIT : WAIT);
    }

    operation->end = NULL;
    TRY(stream_run(stream, operation, WAIT));
    TRY(stream_open(call.stream, &stream));
    TRY(write_new(to.start + tail_in(&to, width, height),
                  from.bytes + tail_in(&from, width, height), tail_of(width),
                  &operation));
    return stream_run(stream, operation, NO_WAIT);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy(ANYWHERE(to), ANYWHERE(from), size, 1, ASYNC(stream));
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return copy(ANYWHERE(to), ANYWHERE(from), size, 1, BLOCKING);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    return copy(ON_GPU(to), ON_HOST(from), size, 1, ASYNC(stream));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size)
{
    return copy(ON_GPU(to), ON_HOST(from), size, 1, BLOCKING);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy(ON_HOST(to), ON_GPU(from), size, 1, ASYNC(stream));
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size)
{
    return copy(ON_HOST(to), ON_GPU(from), size, 1, BLOCKING);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy(ON_GPU(to), ON_GPU(from), size, 1, ASYNC(stream));
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return copy(ON_GPU(to), ON_GPU(from), size, 1, BLOCKING);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, UNUSED CUcontext to_context, CUdeviceptr from,
                           UNUSED CUcontext from_context, size_t size, CUstream stream)
{
    return cuMemcpyDtoDAsync(to, from, size, stream);
}

/* Unlike the other plain copies, this is ordered with the work of both contexts. */
CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, size_t size)
{
    TRY(cuCtxSynchronize_v2(from_context));
    TRY(cuCtxSynchronize_v2(to_context));
    TRY(cuMemcpyDtoD(to, from, size));
    return cuStreamSynchronize(NULL);
}

static CUresult copy_rows(const CUDA_MEMCPY2D *job, struct call call)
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
                job->Height, call);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *job, CUstream stream)
{
    return copy_rows(job, ASYNC(stream));
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D *job)
{
    return copy_rows(job, BLOCKING);
}

CUresult cuMemcpy2DUnaligned(const CUDA_MEMCPY2D *job)
{
    return copy_rows(job, BLOCKING);
}
