/* Work that is queued on streams. cuda_queue.c explains when it happens. */
#pragma once

#include "cuda_internal.h"

/* What a piece of work does. It begins a larger struct that holds the arguments, and a
 * graph queues the same one many times. Its functions are called without the lock. */
struct operation {
    int users;
    int64_t duration; /* nanoseconds */
    void (*begin)(const struct operation *);
    void (*end)(const struct operation *);
    void (*call)(const struct operation *, CUresult status); /* a host function */
    CUresult error;           /* what it leaves the device with when it ends */
    size_t copied;            /* bytes to add to the count of copies, if any */
    enum direction direction; /* of those bytes, and so the engine that it occupies */
    struct allocation *held[2];
};

/* A set of work, with a reference to each member. */
struct works {
    int count;
    struct work **items;
};

/* One run of an operation. */
struct work {
    int users;
    enum { UNTIMED, TIMED, BEGUN, DONE } state;
    bool running; /* a thread is in one of the operation's functions */
    struct owner owner;
    CUstream stream;
    struct operation *operation;
    struct works after;    /* what must be done first */
    int64_t start, finish; /* until it is timed, `start` is when it was queued */
    struct work *next_in_stream, *next_untimed;
};

struct CUevent_st {
    enum handle_kind kind;
    struct owner owner;
    unsigned flags;
    struct work *work;   /* NULL if it was never recorded, or last in a capture */
    uint64_t capture_id; /* of the capture that it was last recorded in, or 0 */
    struct capture_point point;
};

/* cuda_clock.c */

#define NEVER INT64_MAX

int64_t now(void);
bool has_come(int64_t time);
void clock_add(struct work *work);
/* Gives a start and a finish to all work for which they can be known by now. */
void clock_update(void);
/* Releases the lock until that time, or until `wake_all`. */
void sleep_until(int64_t time);
void wake_all(void);

/* cuda_queue.c. Whatever can wait or poll releases the lock meanwhile, after which the
 * caller's handles and allocations may be gone. */

enum patience { NO_WAIT, WAIT };

void *operation_new(size_t size);
void operation_hold(struct operation *operation, int slot, struct allocation *allocation);
void operation_put(struct operation *operation);
void work_put(struct work *work);

/* Queues an operation, or if that is NULL a marker, behind the stream's earlier work and
 * behind `also`, if given. `queued`, if given, receives a reference. */
CUresult queue_work(CUstream stream, struct operation *operation, struct work *also,
                    struct work **queued);
/* Waits until a stream that has a great deal queued can take more. */
void queue_make_room(CUstream stream);
/* Each of these returns CUDA_ERROR_NOT_READY, or else the state of the context. */
CUresult await_work(struct work *work, enum patience patience);
CUresult await_stream(CUstream stream, enum patience patience);
void stream_put(CUstream stream);

/* cuda_stream.c */

CUresult stream_find(CUstream handle, CUstream *stream);
/* As `stream_find`, for a call that is about to give the stream work. It may wait. */
CUresult stream_open(CUstream handle, CUstream *stream);
/* Queues an operation, or captures it, and takes over the caller's reference. With WAIT
 * it returns once the operation is done. */
CUresult stream_run(CUstream stream, struct operation *operation, enum patience patience);

/* cuda_copy.c */

/* An operation that writes a private copy of `bytes` to an address that CUDA knows. */
CUresult write_new(CUdeviceptr to, const void *bytes, size_t size,
                   struct operation **made);

/* cuda_capture.c */

/* Returns `error`, having invalidated the stream's capture. */
CUresult capture_refuse(CUstream stream, CUresult error);
/* Refuses a stream whose capture is invalid, and the legacy stream beside a capture. */
CUresult capture_check_stream(CUstream stream);
CUresult capture_check_event(CUevent event);
CUresult capture_add(CUstream stream, struct operation *operation);
void capture_record(CUstream stream, CUevent event);
CUresult capture_wait(CUstream stream, CUevent event);
void capture_forget_stream(CUstream stream);
bool is_being_captured(CUgraph graph);

/* cuda_graph.c */

CUgraph graph_new(void);
CUresult graph_add(CUgraph graph, struct operation *operation);
void graph_delete(CUgraph graph);
