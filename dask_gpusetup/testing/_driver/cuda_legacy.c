/* The driver API: older versions of functions, which the CUDA 12 bindings ask for. */
#include "cuda_internal.h"

#undef cuDeviceGetUuid
#undef cuEventElapsedTime
#undef cuMemAdvise
#undef cuMemPrefetchAsync
#undef cuStreamGetCaptureInfo

/* Unlike its successor, this names the card that a MIG instance is on. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice ordinal)
{
    TRY(cuDeviceGetUuid_v2(uuid, ordinal));
    parse_uuid(&host.machine->devices[gpu_at(ordinal)->device], uuid);
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned int flags, CUdevice ordinal)
{
    return cuCtxCreate_v4(context, NULL, flags, ordinal);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    return cuEventElapsedTime_v2(milliseconds, start, end);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status,
                                   cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, size_t *count)
{
    return cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, NULL,
                                     count);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status,
                                cuuint64_t *id)
{
    return cuStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}

static CUmemLocation location_of(CUdevice ordinal)
{
    if (ordinal == CU_DEVICE_CPU)
        return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST};
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
}

CUresult cuMemAdvise(CUdeviceptr start, size_t size, CUmem_advise advice,
                     CUdevice ordinal)
{
    return cuMemAdvise_v2(start, size, advice, location_of(ordinal));
}

CUresult cuMemPrefetchAsync(CUdeviceptr start, size_t size, CUdevice ordinal,
                            CUstream stream)
{
    return cuMemPrefetchAsync_v2(start, size, location_of(ordinal), 0, stream);
}

#undef cuGetProcAddress

CUresult cuGetProcAddress(const char *name, void **function, int version,
                          cuuint64_t flags)
{
    TRY(cuGetProcAddress_v2(name, function, version, flags, NULL));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
