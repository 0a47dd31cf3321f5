/* Shared by the files of libcudart, which uses only the driver's public API.
 *
 * The two APIs give their errors, flags and attributes the same numbers, and share
 * their streams, events, pools and graphs. So most functions are one call. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "common.h"

/* Returns `result`, and keeps a failure as this thread's last error. */
cudaError_t report_from(const char *function, int result);
#define report(result) report_from(__func__, result)

/* Gives a thread with no context the primary context of its device. */
CUresult bind_context(void);
/* The primary context of a device, which is started if need be. */
CUresult primary_context(int device, CUcontext *context);

/* Ends an API function if a call fails. */
#define CHECK(call) TRY(report(call))
#define CHECK_VALUE(condition) CHECK((condition) ? cudaSuccess : cudaErrorInvalidValue)

/* The result of a driver call that needs the driver started, or a context too. */
#define STARTED(call) report(cuInit(0) ?: (call))
#define IN_CONTEXT(call) report(bind_context() ?: (call))

/* For a structure that is handed to the driver as it is. */
#define SAME_LAYOUT(ours, drivers) _Static_assert(sizeof(ours) == sizeof(drivers), #ours)
