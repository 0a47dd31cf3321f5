/* When queued work starts and finishes.
 *
 * Times follow from when work was queued, what it comes after and how long it takes, and
 * not from when the host gets round to it. So a busy host does not stretch them. */
#include "cuda_queue.h"

#include <time.h>

enum { SECOND = 1000000000 };

static struct work *untimed, **untimed_end = &untimed; /* in the order of queueing */
static int64_t engine_free[MAX_GPUS][DIRECTIONS];
static int64_t last_reading; /* of the clock */
static pthread_cond_t changed;

__attribute__((constructor)) static void use_monotonic_clock(void)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return last_reading = (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

bool has_come(int64_t time)
{
    return time <= last_reading || time <= now();
}

void sleep_until(int64_t time)
{
    struct timespec limit = {.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
    pthread_cond_timedwait(&changed, &driver_lock, &limit);
}

void wake_all(void)
{
    pthread_cond_broadcast(&changed);
}

void clock_add(struct work *work)
{
    work->start = now();
    *untimed_end = work;
    untimed_end = &work->next_untimed;
}

/* When all that the work comes after has finished, or NEVER if that is not yet known. */
static int64_t ready_time(const struct work *work)
{
    int64_t ready = work->start;
    for (int i = 0; i < work->after.count; i++) {
        const struct work *earlier = work->after.items[i];
        if (earlier->state == UNTIMED)
            return NEVER;
        if (earlier->finish > ready)
            ready = earlier->finish;
    }
    return ready;
}

static bool needs_engine(const struct work *work)
{
    return work->operation->copied && work->operation->duration;
}

/* Times the work that `link` points to, and takes it off the list. */
static void set_times(struct work **link, int64_t start)
{
    struct work *work = *link;
    const struct operation *operation = work->operation;
    if (needs_engine(work)) {
        CUdevice ordinal = work->owner.context->device;
        int64_t *free_at = &engine_free[ordinal][operation->direction];
        start = *free_at > start ? *free_at : start;
        *free_at = start + operation->duration;
    }
    work->state = TIMED;
    work->start = start;
    /* A host function takes as long as it takes. */
    work->finish = operation->call ? NEVER : start + operation->duration;
    if (!(*link = work->next_untimed))
        untimed_end = link;
}

void clock_update(void)
{
    /* An engine takes copies in the order in which they become ready. One that is not
     * ready yet gets no place, since a copy that is queued later may overtake it. */
    for (;;) {
        struct work **first_copy = NULL;
        int64_t first_ready = NEVER;
        for (struct work **link = &untimed; *link;) {
            int64_t ready = ready_time(*link);
            if (ready != NEVER && !needs_engine(*link)) {
                set_times(link, ready);
                continue;
            }
            if (ready < first_ready) {
                first_copy = link;
                first_ready = ready;
            }
            link = &(*link)->next_untimed;
        }
        if (!first_copy || !has_come(first_ready))
            return;
        set_times(first_copy, first_ready);
    }
}
