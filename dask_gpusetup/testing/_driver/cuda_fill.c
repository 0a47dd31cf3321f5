/* The driver API: fills. */
#include "cuda_region.h"

#include <string.h>

struct fill {
    struct operation operation;
    struct region to;
    size_t width, height;
    uint32_t item;
    size_t item_size;
};

static void fill_rows(const struct operation *operation)
{
    const struct fill *job = (const struct fill *)operation;
    size_t width = job->width;
    for (size_t row = 0; row < job->height; row++) {
        char *bytes = job->to.bytes + row * job->to.pitch;
        memcpy(bytes, &job->item, job->item_size);
        for (size_t done = job->item_size; done < width; done *= 2)
            memcpy(bytes + done, bytes, done < width - done ? done : width - done);
    }
}

static CUresult fill(CUdeviceptr start, size_t pitch, const void *item, size_t item_size,
                     size_t items, size_t height, struct call call)
{
    ENTER();
    CUstream stream;
    TRY(open_in_context(call.stream, &stream));
    if (!items || !height)
        return CUDA_SUCCESS;
    struct region to = region(CU_MEMORYTYPE_DEVICE, start, pitch);
    size_t width;
    REQUIRE(start % item_size == 0);
    REQUIRE(!__builtin_mul_overflow(items, item_size, &width));
    TRY(locate(&to, width, height));

    struct fill *job = operation_new(sizeof *job);
    if (!job)
        return CUDA_ERROR_OUT_OF_MEMORY;
    operation_hold(&job->operation, 0, to.allocation);
    job->operation.end = fill_rows;
    job->to = to;
    job->width = width;
    job->height = height;
    job->item_size = item_size;
    memcpy(&job->item, item, item_size);
    bool waits = !call.async && !may_lag(&to);
    return stream_run(stream, &job->operation, waits ? WAIT : NO_WAIT);
}

/* The four fills for items of one width: flat or 2D, on a stream or not. */
#define DEFINE_FILLS(type, flat, flat_async, rows, rows_async)                         \
    CUresult flat(CUdeviceptr start, type item, size_t items)                          \
    {                                                                                  \
        return fill(start, 0, &item, sizeof item, items, 1, BLOCKING);                 \
    }                                                                                  \
    CUresult flat_async(CUdeviceptr start, type item, size_t items, CUstream stream)   \
    {                                                                                  \
        return fill(start, 0, &item, sizeof item, items, 1, ASYNC(stream));            \
    }                                                                                  \
    CUresult rows(CUdeviceptr start, size_t pitch, type item, size_t items,            \
                  size_t height)                                                       \
    {                                                                                  \
        return fill(start, pitch, &item, sizeof item, items, height, BLOCKING);        \
    }                                                                                  \
    CUresult rows_async(CUdeviceptr start, size_t pitch, type item, size_t items,      \
                        size_t height, CUstream stream)                                \
    {                                                                                  \
        return fill(start, pitch, &item, sizeof item, items, height, ASYNC(stream));   \
    }

DEFINE_FILLS(unsigned char, cuMemsetD8, cuMemsetD8Async, cuMemsetD2D8, cuMemsetD2D8Async)
DEFINE_FILLS(unsigned short, cuMemsetD16, cuMemsetD16Async, cuMemsetD2D16,
             cuMemsetD2D16Async)
DEFINE_FILLS(unsigned int, cuMemsetD32, cuMemsetD32Async, cuMemsetD2D32,
             cuMemsetD2D32Async)
