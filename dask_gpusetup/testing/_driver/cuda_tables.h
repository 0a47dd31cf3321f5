/* Tables of the driver's functions and errors, for files that cannot include cuda.h. */
#pragma once

#include <stdbool.h>

/* cuda_per_thread.c */

extern _Thread_local bool in_per_thread_call;
/* The variant of a function for per-thread default streams, or else the function. */
void *per_thread_variant(void *function);

/* _generate.py derives the rest from NVIDIA's headers. Each ends in a NULL name. */

/* The versions of one name are in rising order. */
struct entry_point {
    const char *name;
    int since;
    int (*function)(void);
};

struct error_name {
    const char *name;
    int code;
};

extern const struct entry_point entry_points[];
extern const struct error_name error_names[];
