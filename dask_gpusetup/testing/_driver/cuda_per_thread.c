/* The driver API: the variants of functions for which stream 0 is the thread's own.
 *
 * Each passes its arguments on to the plain function, whatever their number: all are
 * integers or pointers, and at most eight. So this file does without cuda.h. */
#include "cuda_tables.h"

#include <stddef.h>
#include <stdint.h>

#define FILLS(X, bits)                                                                 \
    X(cuMemsetD##bits##_v2, ptds) X(cuMemsetD2D##bits##_v2, ptds)                      \
    X(cuMemsetD##bits##Async, ptsz) X(cuMemsetD2D##bits##Async, ptsz)

#define VARIANTS(X)                                                                    \
    FILLS(X, 8) FILLS(X, 16) FILLS(X, 32)                                              \
    X(cuMemcpy, ptds) X(cuMemcpyAsync, ptsz)                                           \
    X(cuMemcpyHtoD_v2, ptds) X(cuMemcpyHtoDAsync_v2, ptsz)                             \
    X(cuMemcpyDtoH_v2, ptds) X(cuMemcpyDtoHAsync_v2, ptsz)                             \
    X(cuMemcpyDtoD_v2, ptds) X(cuMemcpyDtoDAsync_v2, ptsz)                             \
    X(cuMemcpyPeer, ptds) X(cuMemcpyPeerAsync, ptsz)                                   \
    X(cuMemcpy2D_v2, ptds) X(cuMemcpy2DUnaligned_v2, ptds) X(cuMemcpy2DAsync_v2, ptsz) \
    X(cuMemAllocAsync, ptsz) X(cuMemAllocFromPoolAsync, ptsz) X(cuMemFreeAsync, ptsz)  \
    X(cuMemPrefetchAsync, ptsz) X(cuMemPrefetchAsync_v2, ptsz)                         \
    X(cuStreamQuery, ptsz) X(cuStreamSynchronize, ptsz) X(cuStreamWaitEvent, ptsz)     \
    X(cuStreamGetCtx, ptsz) X(cuStreamGetCtx_v2, ptsz) X(cuStreamGetDevice, ptsz)      \
    X(cuStreamGetFlags, ptsz) X(cuStreamGetPriority, ptsz) X(cuStreamGetId, ptsz)      \
    X(cuEventRecord, ptsz) X(cuEventRecordWithFlags, ptsz)                             \
    X(cuStreamAddCallback, ptsz) X(cuLaunchHostFunc, ptsz)                             \
    X(cuLaunchHostFunc_v2, ptsz)                                                       \
    X(cuStreamBeginCapture_v2, ptsz) X(cuStreamEndCapture, ptsz)                       \
    X(cuStreamIsCapturing, ptsz) X(cuStreamGetCaptureInfo, ptsz)                       \
    X(cuStreamGetCaptureInfo_v2, ptsz) X(cuStreamGetCaptureInfo_v3, ptsz)              \
    X(cuGraphUpload, ptsz) X(cuGraphLaunch, ptsz)

#define PARAMETERS                                                                     \
    uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f,      \
        uintptr_t g, uintptr_t h

#define DEFINE(plain, suffix)                                                          \
    int plain(PARAMETERS);                                                             \
    int plain##_##suffix(PARAMETERS)                                                   \
    {                                                                                  \
        in_per_thread_call = true;                                                     \
        int result = plain(a, b, c, d, e, f, g, h);                                    \
        in_per_thread_call = false;                                                    \
        return result;                                                                 \
    }

#define PAIR(plain, suffix) {plain, plain##_##suffix},

_Thread_local bool in_per_thread_call;

VARIANTS(DEFINE)

void *per_thread_variant(void *function)
{
    static void *const pairs[][2] = {VARIANTS(PAIR)};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++)
        if (pairs[i][0] == function)
            return pairs[i][1];
    return function;
}
