/* The order of queued work, and carrying it out.
 *
 * Work takes effect as late as CUDA allows: when a thread waits for it or polls it, or
 * does so for work that comes after it. That thread moves the bytes. A missing wait
 * therefore gives wrong bytes every time, however long the program dawdles.
 *
 * Host functions and faults must happen unasked, so a thread waits for each of them. */
#include "cuda_queue.h"

#include <signal.h>
#include <stdlib.h>

enum { MAX_PENDING = 1024 }; /* about where a real launch starts to block, too */

static struct operation marker = {.users = 1};
static CUstream busy; /* the streams that have pending work */
static atomic_bool exiting;
static _Thread_local const struct work *own_work; /* in a thread made for one */

void abandon_work(void)
{
    exiting = true;
}

bool in_host_function(void)
{
    return own_work != NULL;
}

void *operation_new(size_t size)
{
    struct operation *operation = calloc(1, size);
    if (operation)
        operation->users = 1;
    return operation;
}

void operation_hold(struct operation *operation, int slot, struct allocation *allocation)
{
    if ((operation->held[slot] = allocation))
        allocation->users++;
}

void operation_put(struct operation *operation)
{
    if (--operation->users)
        return;
    for (int slot = 0; slot < 2; slot++)
        if (operation->held[slot])
            allocation_put(operation->held[slot]);
    free(operation);
}

void work_put(struct work *work)
{
    if (work && !--work->users)
        free(work);
}

void stream_put(CUstream stream)
{
    if (!--stream->users)
        free(stream);
}

static void works_clear(struct works *works)
{
    while (works->count)
        work_put(works->items[--works->count]);
    free(works->items);
    works->items = NULL;
}

static bool works_add(struct works *works, struct work *work)
{
    struct work **items = realloc(works->items, (works->count + 1) * sizeof *items);
    if (!items) {
        works_clear(works);
        return false;
    }
    works->items = items;
    items[works->count++] = work;
    work->users++;
    return true;
}

/* Whether new work on `stream` comes after the work that `other` has now. */
static bool follows(CUstream stream, CUstream other)
{
    CUcontext context = stream->owner.context;
    if (other->owner.context != context)
        return false;
    if (other == stream || other == &context->waits || stream == &context->records)
        return true;
    bool both_block = !((stream->flags | other->flags) & CU_STREAM_NON_BLOCKING);
    return both_block && (stream == &context->legacy || other == &context->legacy);
}

static bool find_predecessors(CUstream stream, struct works *found)
{
    for (CUstream other = busy; other; other = other->next_busy)
        if (follows(stream, other) && !works_add(found, other->last))
            return false;
    return true;
}

static void join_stream(struct work *work)
{
    CUstream stream = work->stream;
    if (stream->pending++) {
        stream->last->next_in_stream = work;
    } else {
        stream->users++;
        stream->first = work;
        stream->next_busy = busy;
        busy = stream;
    }
    stream->last = work;
}

static void leave_stream(struct work *work)
{
    CUstream stream = work->stream, *link = &busy;
    stream->first = work->next_in_stream;
    if (--stream->pending)
        return;
    while (*link != stream)
        link = &(*link)->next_busy;
    *link = stream->next_busy;
    stream_put(stream);
}

/* Does the next half of the work. If its context has failed, that is nothing. */
static void step(struct work *work, CUresult status)
{
    struct operation *operation = work->operation;
    bool ending = work->state == BEGUN;
    void (*function)(const struct operation *) =
        ending ? operation->end : operation->begin;
    if ((function && !status) || (operation->call && !ending)) {
        work->running = true;
        pthread_mutex_unlock(&driver_lock);
        operation->call ? operation->call(operation, status) : function(operation);
        pthread_mutex_lock(&driver_lock);
        work->running = false;
    }
    if (status || operation->call)
        work->finish = now();
    work->state = ending ? DONE : BEGUN;
    if (ending) {
        if (operation->error && !status)
            set_fault(work->owner.context->device, operation->error);
        works_clear(&work->after);
        operation_put(operation);
        leave_stream(work);
        work_put(work);
    }
    wake_all();
}

/* Carries out the work and all that it comes after. Returns whether it is done. */
static bool advance(struct work *work, enum patience patience)
{
    bool possible = true;
    work->users++;
    for (int i = 0; possible && i < work->after.count; i++)
        possible = advance(work->after.items[i], patience);
    while (possible && work->state != DONE && !exiting) {
        if (work->state == UNTIMED)
            clock_update();
        CUresult status = check_owner(work->owner);
        int64_t due = status ? 0 : work->state == TIMED ? work->start : work->finish;
        if (work->running || (work->operation->call && work != own_work))
            due = NEVER;
        if (has_come(due))
            step(work, status);
        else if ((possible = patience == WAIT))
            sleep_until(due);
    }
    work_put(work);
    return possible;
}

static void *see_through(void *work)
{
    HOLD(&driver_lock);
    own_work = work;
    advance(work, WAIT);
    work_put(work);
    return NULL;
}

static bool start_thread(struct work *work)
{
    /* The program's signals are for the program's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, see_through, work) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_detach(thread);
        work->users++;
    }
    return started;
}

CUresult queue_work(CUstream stream, struct operation *operation, struct work *also,
                    struct work **queued)
{
    struct work *work = malloc(sizeof *work);
    if (!work)
        return CUDA_ERROR_OUT_OF_MEMORY;
    operation = operation ? operation : &marker;
    *work = (struct work){
        .users = 1, .owner = stream->owner, .stream = stream, .operation = operation};
    if (!find_predecessors(stream, &work->after) ||
        (also && !works_add(&work->after, also)) ||
        ((operation->call || operation->error) && !start_thread(work))) {
        works_clear(&work->after);
        free(work);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    operation->users++;
    if (operation->copied)
        count_copy(operation->direction, operation->copied);
    clock_add(work);
    join_stream(work);
    if (queued)
        (*queued = work)->users++;
    return CUDA_SUCCESS;
}

void queue_make_room(CUstream stream)
{
    if (stream->pending >= MAX_PENDING)
        advance(stream->first, WAIT);
}

CUresult await_work(struct work *work, enum patience patience)
{
    struct owner owner = work->owner;
    bool done = advance(work, patience);
    TRY(check_owner(owner));
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult await_stream(CUstream stream, enum patience patience)
{
    struct owner owner = stream->owner;
    struct works pending = {0};
    if (!find_predecessors(stream, &pending))
        return CUDA_ERROR_OUT_OF_MEMORY;
    bool done = true;
    for (int i = 0; done && i < pending.count; i++)
        done = advance(pending.items[i], patience);
    works_clear(&pending);
    TRY(check_owner(owner));
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult await_context(CUcontext context)
{
    return await_stream(&context->records, WAIT);
}
