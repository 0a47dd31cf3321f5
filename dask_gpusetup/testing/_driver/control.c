/* Builds a machine and looks into it, for Python. Only C knows the file's layout. */
#include "machine.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct attachment *control_create(const char *path, bool has_nvml, bool broken,
                                  uint64_t pinned_limit, const char *unsupported,
                                  const char *hanging)
{
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return NULL;
    int failed = ftruncate(fd, sizeof(struct machine));
    close(fd);
    struct attachment *at = malloc(sizeof *at);
    if (failed || !at || !machine_attach(at, path)) {
        free(at);
        return NULL;
    }

    struct machine *machine = at->machine;
    machine->has_nvml = has_nvml;
    machine->broken = broken;
    machine->pinned_limit = pinned_limit;
    snprintf(machine->unsupported, MAX_NAME_LIST, ",%s,", unsupported);
    snprintf(machine->hanging, MAX_NAME_LIST, ",%s,", hanging);

    pthread_mutexattr_t shared;
    pthread_mutexattr_init(&shared);
    pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&shared, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&machine->lock, &shared);
    pthread_mutexattr_destroy(&shared);
    return at;
}

void control_close(struct attachment *at)
{
    machine_detach(at);
    free(at);
}

static int add_device(struct machine *machine, const char *name, const char *uuid,
                      uint64_t memory, int instance)
{
    struct device *device = &machine->devices[machine->device_count];
    snprintf(device->name, sizeof device->name, "%s", name);
    snprintf(device->uuid, sizeof device->uuid, "%s", uuid);
    device->memory = memory;
    device->gpu = machine->gpu_count - 1;
    device->instance = instance;
    return machine->device_count++;
}

void control_add_gpu(struct attachment *at, const char *name, const char *uuid,
                     uint64_t memory, double speed, int compute_mode,
                     bool unified_memory, bool nvlink, bool instances_only, bool display,
                     uint64_t copy_rate, uint64_t pin_rate, uint64_t context_memory,
                     const int *cpus, int cpu_count)
{
    struct gpu *gpu = &at->machine->gpus[at->machine->gpu_count++];
    gpu->device = add_device(at->machine, name, uuid, memory, -1);
    gpu->speed = speed;
    gpu->compute_mode = compute_mode;
    gpu->unified_memory = unified_memory;
    gpu->nvlink = nvlink;
    gpu->instances_only = instances_only;
    gpu->display = display;
    gpu->copy_rate = copy_rate;
    gpu->pin_rate = pin_rate;
    gpu->context_memory = context_memory;
    for (int i = 0; i < cpu_count; i++)
        gpu->cpus[cpus[i] / 8] |= 1 << cpus[i] % 8;
}

/* Says how the GPU that was added last is connected. */
void control_connect_gpu(struct attachment *at, int island, const int *pcie, int depth)
{
    struct gpu *gpu = &at->machine->gpus[at->machine->gpu_count - 1];
    gpu->island = island;
    for (int step = 0; step < PCIE_DEPTH; step++)
        gpu->pcie[step] = step < depth ? pcie[step] : -1;
}

/* Adds a MIG instance to the GPU that was added last. */
void control_add_instance(struct attachment *at, const char *name, const char *uuid,
                          uint64_t memory)
{
    struct gpu *gpu = &at->machine->gpus[at->machine->gpu_count - 1];
    int position = gpu->instance_count++;
    gpu->instances[position] = add_device(at->machine, name, uuid, memory, position);
}

uint64_t control_used_memory(struct attachment *at, int gpu)
{
    return machine_used(at, at->machine->gpus[gpu].device);
}

void control_lose_gpu(struct attachment *at, int gpu, bool unexplained)
{
    at->machine->gpus[gpu].loss_unexplained = unexplained;
    at->machine->gpus[gpu].lost = true;
}

/* The instance is -1 for an error of the whole card. */
void control_raise_xid(struct attachment *at, int index, int instance, unsigned xid,
                       bool needs_reset)
{
    struct gpu *gpu = &at->machine->gpus[index];
    if (needs_reset)
        gpu->needs_reset = true;
    machine_announce(at, instance < 0 ? gpu->device : gpu->instances[instance], xid);
}

void control_damage_memory(struct attachment *at, int index, bool remap_fails,
                           bool contained)
{
    struct gpu *gpu = &at->machine->gpus[index];
    gpu->ecc_errors++;
    gpu->recent_ecc_errors++;
    if (!contained)
        gpu->needs_reset = true;
    if (remap_fails)
        gpu->remap_failed = true;
}

void control_reset_gpu(struct attachment *at, int index)
{
    struct gpu *gpu = &at->machine->gpus[index];
    gpu->recent_ecc_errors = 0;
    gpu->needs_reset = false;
}

static int tallies_in_use(struct machine *machine)
{
    int count = machine->tally_count;
    return count < MAX_TALLIES ? count : MAX_TALLIES;
}

/* Adds the copies of one process, or of all if pid is 0, to the two arrays. */
void control_copies(struct attachment *at, int pid, uint64_t copies[DIRECTIONS],
                    uint64_t bytes[DIRECTIONS])
{
    for (int row = 0; row < tallies_in_use(at->machine); row++) {
        struct tally *tally = &at->machine->tallies[row];
        if (pid && tally->pid != pid)
            continue;
        for (int direction = 0; direction < DIRECTIONS; direction++) {
            copies[direction] += tally->copies[direction];
            bytes[direction] += tally->bytes[direction];
        }
    }
}

void control_reset_copies(struct attachment *at)
{
    for (int row = 0; row < tallies_in_use(at->machine); row++) {
        for (int direction = 0; direction < DIRECTIONS; direction++) {
            at->machine->tallies[row].copies[direction] = 0;
            at->machine->tallies[row].bytes[direction] = 0;
        }
    }
}
