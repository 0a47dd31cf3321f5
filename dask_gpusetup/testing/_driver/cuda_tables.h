/* Tables that _generate.py derives from NVIDIA's headers. Each ends in a NULL name. */
#pragma once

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
