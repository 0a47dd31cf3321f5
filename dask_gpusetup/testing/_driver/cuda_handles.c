/* The set of live handles: contexts, streams and so on. Each begins with its kind. */
#include "cuda_internal.h"

#include <search.h>
#include <stdlib.h>

static void *handles;

static int compare(const void *one, const void *other)
{
    return ((uintptr_t)one > (uintptr_t)other) - ((uintptr_t)one < (uintptr_t)other);
}

void *handle_new(enum handle_kind kind, size_t size)
{
    enum handle_kind *handle = calloc(1, size);
    if (!handle || !tsearch(handle, &handles, compare)) {
        free(handle);
        return NULL;
    }
    *handle = kind;
    return handle;
}

bool handle_is(const void *handle, enum handle_kind kind)
{
    return tfind(handle, &handles, compare) && *(const enum handle_kind *)handle == kind;
}

void handle_forget(void *handle)
{
    tdelete(handle, &handles, compare);
}

void handle_delete(void *handle)
{
    handle_forget(handle);
    free(handle);
}
