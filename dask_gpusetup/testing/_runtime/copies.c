/* The runtime API: copies and fills. The driver tells a copy's direction by its pointers. */
#include "runtime.h"

#define AT(pointer) ((CUdeviceptr)(pointer))
#define CHECK_KIND(kind)                                                               \
    CHECK((unsigned)(kind) <= cudaMemcpyDefault ? 0 : cudaErrorInvalidMemcpyDirection)
/* With no bytes to move, the pointers may be anything. */
#define UNLESS_EMPTY(size, call) IN_CONTEXT((size) ? (call) : CUDA_SUCCESS)

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind)
{
    CHECK_KIND(kind);
    return UNLESS_EMPTY(size, cuMemcpy(AT(to), AT(from), size));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size,
                            enum cudaMemcpyKind kind, cudaStream_t stream)
{
    CHECK_KIND(kind);
    return UNLESS_EMPTY(size, cuMemcpyAsync(AT(to), AT(from), size, stream));
}

cudaError_t cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device,
                           size_t size)
{
    CUcontext target, source;
    CHECK(primary_context(to_device, &target) ?: primary_context(from_device, &source));
    return UNLESS_EMPTY(size, cuMemcpyPeer(AT(to), target, AT(from), source, size));
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream)
{
    CUcontext target, source;
    CHECK(primary_context(to_device, &target) ?: primary_context(from_device, &source));
    return UNLESS_EMPTY(size,
                        cuMemcpyPeerAsync(AT(to), target, AT(from), source, size, stream));
}

static cudaError_t describe(CUDA_MEMCPY2D *copy, void *to, size_t to_pitch, const void *from,
                            size_t from_pitch, size_t width, size_t height)
{
    *copy = (CUDA_MEMCPY2D){
        .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
        .dstDevice = AT(to),
        .dstPitch = to_pitch,
        .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
        .srcDevice = AT(from),
        .srcPitch = from_pitch,
        .WidthInBytes = width,
        .Height = height,
    };
    return width > to_pitch || width > from_pitch ? cudaErrorInvalidPitchValue : cudaSuccess;
}

cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                         size_t width, size_t height, enum cudaMemcpyKind kind)
{
    CUDA_MEMCPY2D copy;
    CHECK_KIND(kind);
    CHECK(describe(&copy, to, to_pitch, from, from_pitch, width, height));
    return UNLESS_EMPTY(width && height, cuMemcpy2DUnaligned(&copy));
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream)
{
    CUDA_MEMCPY2D copy;
    CHECK_KIND(kind);
    CHECK(describe(&copy, to, to_pitch, from, from_pitch, width, height));
    return UNLESS_EMPTY(width && height, cuMemcpy2DAsync(&copy, stream));
}

cudaError_t cudaMemset(void *to, int value, size_t size)
{
    return UNLESS_EMPTY(size, cuMemsetD8(AT(to), value, size));
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream)
{
    return UNLESS_EMPTY(size, cuMemsetD8Async(AT(to), value, size, stream));
}
