/* The simulated machine: one file, mapped by every process that runs on it. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define MACHINE_VARIABLE "GPUSETUP_SIMULATED_MACHINE"

enum {
    MAX_GPUS = 64,
    MAX_INSTANCES = 7, /* on one GPU */
    MAX_DEVICES = MAX_GPUS * (1 + MAX_INSTANCES),
    MAX_CPUS = 8192,
    MAX_HOLDINGS = 4096,
    MAX_TALLIES = 65536,
    MAX_EVENTS = 1024, /* kept for those who have yet to read them */
    MAX_NAME_LIST = 32768,
    PCIE_DEPTH = 5,
    NO_ISLAND = -1,
};

/* The driver API and NVML number these alike. */
enum compute_mode { MODE_DEFAULT = 0, MODE_PROHIBITED = 2, MODE_EXCLUSIVE = 3 };

enum direction { TO_HOST, TO_DEVICE, ON_DEVICE, DIRECTIONS };

/* A GPU, or a MIG instance of one. */
struct device {
    char name[96];
    char uuid[48];
    uint64_t memory;
    int gpu;      /* PCI index of the card */
    int instance; /* position on that card, or -1 for the card itself */
};

/* What a card shares with its MIG instances. */
struct gpu {
    double speed;
    uint64_t copy_rate; /* bytes a second from or to pinned memory; 0: no time */
    uint64_t pin_rate;  /* bytes a second that are page-locked; 0: no time */
    uint64_t context_memory;
    enum compute_mode compute_mode;
    bool unified_memory;
    bool nvlink;          /* through a switch */
    int island;           /* GPUs with the same one are joined by NVLink */
    int pcie[PCIE_DEPTH]; /* its ancestors from the NUMA node down, then -1 */
    bool instances_only;
    bool display;
    atomic_bool lost;
    atomic_bool loss_unexplained;
    atomic_bool needs_reset;
    atomic_bool remap_failed;
    atomic_uint ecc_errors;        /* uncorrectable ones, ever */
    atomic_uint recent_ecc_errors; /* since the last reset */
    int instance_count;
    int instances[MAX_INSTANCES]; /* indices into machine.devices */
    int device;                   /* likewise, for the card itself */
    unsigned char cpus[MAX_CPUS / 8];
};

/* One process's use of one device. The process locks the byte of the file whose
 * offset is the row's index, and the kernel drops that lock however it dies. */
struct holding {
    int pid; /* 0: the row is free */
    int device;
    uint64_t bytes;
};

/* One process's copies. These outlive the process. */
struct tally {
    atomic_int pid;
    _Atomic uint64_t copies[DIRECTIONS];
    _Atomic uint64_t bytes[DIRECTIONS];
};

/* An error that the driver has announced. */
struct xid_event {
    int device;
    unsigned xid;
};

struct machine {
    bool has_nvml;
    bool broken;
    uint64_t pinned_limit;
    char unsupported[MAX_NAME_LIST]; /* NVML functions, as ",name,name," */
    char hanging[MAX_NAME_LIST];

    int gpu_count;
    int device_count;
    struct gpu gpus[MAX_GPUS];
    struct device devices[MAX_DEVICES];

    pthread_mutex_t lock; /* guards the holdings and the events */
    int holding_count;
    struct holding holdings[MAX_HOLDINGS];
    uint64_t event_count;
    struct xid_event events[MAX_EVENTS]; /* a ring */

    atomic_int tally_count;
    struct tally tallies[MAX_TALLIES];
};

/* A process's way into a machine. */
struct attachment {
    struct machine *machine;
    int fd;
    char *path;
};

/* A row of the holdings that this process owns. */
struct lease {
    int row;
    int fd;
};

enum lease_result { LEASE_GRANTED, LEASE_REFUSED, LEASE_FAILED };

bool machine_attach(struct attachment *at, const char *path);
void machine_detach(struct attachment *at);

/* Rows of living processes on a device; for a card, those on its instances too. */
int machine_holders(struct attachment *at, int device, struct holding out[MAX_HOLDINGS]);
uint64_t machine_used(struct attachment *at, int device);

void machine_announce(struct attachment *at, int device, unsigned xid);
/* Gives the event at `*position` and moves on, or returns false if there is none yet. */
bool machine_next_event(struct attachment *at, uint64_t *position, struct xid_event *out);

enum lease_result lease_take(struct attachment *at, int device, struct lease *lease);
void lease_drop(struct attachment *at, struct lease *lease);
bool lease_reserve(struct attachment *at, const struct lease *lease, uint64_t bytes);
void lease_release(struct attachment *at, const struct lease *lease, uint64_t bytes);

/* Real ids do not count from 0, so code that confuses them with indices fails here. */
static inline unsigned gpu_instance_id(const struct device *device)
{
    return 7 + (unsigned)device->instance;
}

static inline bool are_linked(const struct gpu *one, const struct gpu *other)
{
    return one->island != NO_ISLAND && one->island == other->island;
}

static inline int pci_bus(int gpu)
{
    return 0x10 + 2 * gpu;
}
