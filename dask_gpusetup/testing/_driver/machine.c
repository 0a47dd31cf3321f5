/* Who holds which device, and how much of its memory, across processes. */
#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

bool machine_attach(struct attachment *at, const char *path)
{
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    struct stat file;
    void *mapping = MAP_FAILED;
    if (fstat(fd, &file) == 0 && file.st_size == (off_t)sizeof(struct machine))
        mapping = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED) {
        close(fd);
        return false;
    }
    *at = (struct attachment){.machine = mapping, .fd = fd, .path = strdup(path)};
    return true;
}

void machine_detach(struct attachment *at)
{
    munmap(at->machine, sizeof *at->machine);
    close(at->fd);
    free(at->path);
}

static void lock(struct machine *machine)
{
    /* A holder that was killed can have spoilt only its own row, which is reaped. */
    if (pthread_mutex_lock(&machine->lock) == EOWNERDEAD)
        pthread_mutex_consistent(&machine->lock);
}

static void unlock(struct machine *machine)
{
    pthread_mutex_unlock(&machine->lock);
}

static struct flock byte_of(int row)
{
    return (struct flock){
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = row, .l_len = 1};
}

static bool holds(const struct machine *machine, const struct holding *row, int device)
{
    int card = machine->gpus[machine->devices[row->device].gpu].device;
    return row->pid && (row->device == device || card == device);
}

/* Free the rows of dead processes. */
static void reap(struct attachment *at, int device)
{
    struct machine *machine = at->machine;
    for (int row = 0; row < machine->holding_count; row++) {
        struct flock probe = byte_of(row);
        if (holds(machine, &machine->holdings[row], device) &&
            fcntl(at->fd, F_OFD_GETLK, &probe) == 0 && probe.l_type == F_UNLCK)
            machine->holdings[row].pid = 0;
    }
}

static uint64_t bytes_held(const struct machine *machine, int device)
{
    uint64_t bytes = 0;
    for (int row = 0; row < machine->holding_count; row++)
        if (holds(machine, &machine->holdings[row], device))
            bytes += machine->holdings[row].bytes;
    return bytes;
}

int machine_holders(struct attachment *at, int device, struct holding out[MAX_HOLDINGS])
{
    struct machine *machine = at->machine;
    int count = 0;
    lock(machine);
    reap(at, device);
    for (int row = 0; row < machine->holding_count; row++)
        if (holds(machine, &machine->holdings[row], device))
            out[count++] = machine->holdings[row];
    unlock(machine);
    return count;
}

uint64_t machine_used(struct attachment *at, int device)
{
    lock(at->machine);
    reap(at, device);
    uint64_t bytes = bytes_held(at->machine, device);
    unlock(at->machine);
    return bytes;
}

void machine_announce(struct attachment *at, int device, unsigned xid)
{
    struct machine *machine = at->machine;
    lock(machine);
    machine->events[machine->event_count % MAX_EVENTS] = (struct xid_event){device, xid};
    machine->event_count++;
    unlock(machine);
}

bool machine_next_event(struct attachment *at, uint64_t *position, struct xid_event *out)
{
    struct machine *machine = at->machine;
    lock(machine);
    if (machine->event_count - *position > MAX_EVENTS)
        *position = machine->event_count - MAX_EVENTS;
    bool found = *position < machine->event_count;
    if (found)
        *out = machine->events[(*position)++ % MAX_EVENTS];
    unlock(machine);
    return found;
}

static bool admits(const struct machine *machine, int device)
{
    enum compute_mode mode = machine->gpus[machine->devices[device].gpu].compute_mode;
    if (mode == MODE_EXCLUSIVE)
        for (int row = 0; row < machine->holding_count; row++)
            if (holds(machine, &machine->holdings[row], device))
                return false;
    return mode != MODE_PROHIBITED;
}

static int take_row(struct machine *machine, int fd, int device)
{
    for (int row = 0; row < MAX_HOLDINGS; row++) {
        struct flock claim = byte_of(row);
        if (machine->holdings[row].pid || fcntl(fd, F_OFD_SETLK, &claim) != 0)
            continue;
        if (row >= machine->holding_count)
            machine->holding_count = row + 1;
        machine->holdings[row] = (struct holding){.pid = getpid(), .device = device};
        return row;
    }
    return -1;
}

enum lease_result lease_take(struct attachment *at, int device, struct lease *lease)
{
    /* Not at->fd: the mapping keeps that open in forked children, lock and all. */
    int fd = open(at->path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return LEASE_FAILED;
    lock(at->machine);
    reap(at, device);
    bool admitted = admits(at->machine, device);
    int row = admitted ? take_row(at->machine, fd, device) : -1;
    unlock(at->machine);
    if (row < 0) {
        close(fd);
        return admitted ? LEASE_FAILED : LEASE_REFUSED;
    }
    *lease = (struct lease){.row = row, .fd = fd};
    return LEASE_GRANTED;
}

void lease_drop(struct attachment *at, struct lease *lease)
{
    lock(at->machine);
    at->machine->holdings[lease->row].pid = 0;
    close(lease->fd);
    unlock(at->machine);
}

static bool fits(const struct machine *machine, int device, uint64_t bytes)
{
    return bytes <= machine->devices[device].memory - bytes_held(machine, device);
}

bool lease_reserve(struct attachment *at, const struct lease *lease, uint64_t bytes)
{
    struct machine *machine = at->machine;
    struct holding *own = &machine->holdings[lease->row];
    lock(machine);
    /* Reaping takes system calls, so it waits until room is short. */
    if (!fits(machine, own->device, bytes))
        reap(at, own->device);
    bool granted = fits(machine, own->device, bytes);
    if (granted)
        own->bytes += bytes;
    unlock(machine);
    return granted;
}

void lease_release(struct attachment *at, const struct lease *lease, uint64_t bytes)
{
    lock(at->machine);
    at->machine->holdings[lease->row].bytes -= bytes;
    unlock(at->machine);
}
