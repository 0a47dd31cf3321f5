/* What the two libraries have in common, besides the machine. */
#pragma once

#include <pthread.h>

/* Both APIs report success as 0. */
#define TRY(call)                                                                      \
    do {                                                                               \
        __auto_type result_ = (call);                                                  \
        if (result_)                                                                   \
            return result_;                                                            \
    } while (0)

static inline void unlock_at_exit(pthread_mutex_t **mutex)
{
    pthread_mutex_unlock(*mutex);
}

/* Holds a mutex until the end of the enclosing block. */
#define HOLD(mutex)                                                                    \
    pthread_mutex_t *held_ __attribute__((cleanup(unlock_at_exit), unused)) =          \
        (pthread_mutex_lock(mutex), (mutex))

#define UNUSED __attribute__((unused))

/* Every simulated GPU is a Hopper, whatever its name. */
enum { CAPABILITY_MAJOR = 9, CAPABILITY_MINOR = 0 };
