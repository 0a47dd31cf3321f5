/* What CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER mean to the driver. */
#include "cuda_internal.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum entry_kind { BY_INDEX, BY_GPU_UUID, BY_MIG_UUID };
enum { NO_MATCH = -1 };

/* The working cards, in the order that indices refer to. */
struct cards {
    int count;
    const struct gpu *gpus[MAX_GPUS];
};

static struct cards enumerate_cards(void)
{
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_speed = !order || strcmp(order, "PCI_BUS_ID") != 0;
    struct cards cards = {0};
    for (int i = 0; i < host.machine->gpu_count; i++) {
        const struct gpu *gpu = &host.machine->gpus[i];
        if (gpu->lost)
            continue;
        int place = cards.count++;
        for (; by_speed && place && cards.gpus[place - 1]->speed < gpu->speed; place--)
            cards.gpus[place] = cards.gpus[place - 1];
        cards.gpus[place] = gpu;
    }
    return cards;
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static enum entry_kind kind_of(const char *entry)
{
    if (starts_with(entry, "GPU-"))
        return BY_GPU_UUID;
    return starts_with(entry, "MIG-") ? BY_MIG_UUID : BY_INDEX;
}

static int match_index(const char *entry, const struct cards *cards)
{
    char *end;
    long index = strtol(entry, &end, 10);
    if (end == entry || index < 0 || index >= cards->count)
        return NO_MATCH;
    return cards->gpus[index]->device;
}

static int match_uuid(const char *prefix)
{
    int match = NO_MATCH;
    for (int index = 0; index < host.machine->device_count; index++) {
        const struct device *device = &host.machine->devices[index];
        if (host.machine->gpus[device->gpu].lost || !starts_with(device->uuid, prefix))
            continue;
        if (match != NO_MATCH)
            return NO_MATCH;
        match = index;
    }
    return match;
}

/* MIG-GPU-<uuid>/<GPU instance>/<compute instance> */
static int match_instance_path(const char *entry)
{
    char uuid[48];
    unsigned gpu_instance, compute_instance;
    if (sscanf(entry, "MIG-%47[^/]/%u/%u", uuid, &gpu_instance, &compute_instance) != 3)
        return NO_MATCH;
    int card = match_uuid(uuid);
    if (card == NO_MATCH || compute_instance != 0)
        return NO_MATCH;
    const struct gpu *gpu = &host.machine->gpus[host.machine->devices[card].gpu];
    for (int i = 0; i < gpu->instance_count; i++)
        if (gpu_instance_id(&host.machine->devices[gpu->instances[i]]) == gpu_instance)
            return gpu->instances[i];
    return NO_MATCH;
}

static int match_entry(const char *entry, const struct cards *cards)
{
    if (kind_of(entry) == BY_INDEX)
        return match_index(entry, cards);
    return starts_with(entry, "MIG-GPU-") ? match_instance_path(entry) : match_uuid(entry);
}

static char *trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (char *end = strchr(text, '\0'); end > text && isspace((unsigned char)end[-1]);)
        *--end = '\0';
    return text;
}

/* Reads entries up to the first bad one. Returns their count, or -1 for a repeat. */
static int read_list(char *list, const struct cards *cards, int chosen[MAX_DEVICES])
{
    int count = 0;
    enum entry_kind first_kind = BY_INDEX;
    while (list) {
        const char *entry = trim(strsep(&list, ","));
        if (count == 0)
            first_kind = kind_of(entry);
        int device = kind_of(entry) == first_kind ? match_entry(entry, cards) : NO_MATCH;
        if (device == NO_MATCH)
            break;
        for (int earlier = 0; earlier < count; earlier++)
            if (chosen[earlier] == device)
                return -1;
        chosen[count++] = device;
    }
    return count;
}

/* The instance that is meant, or the first one of a card in MIG mode. */
static int as_instance(int index)
{
    const struct device *device = &host.machine->devices[index];
    const struct gpu *gpu = &host.machine->gpus[device->gpu];
    if (device->instance >= 0)
        return index;
    return gpu->instance_count ? gpu->instances[0] : NO_MATCH;
}

CUresult choose_visible_devices(void)
{
    struct cards cards = enumerate_cards();
    int chosen[MAX_DEVICES];
    int count = 0;
    const char *value = getenv("CUDA_VISIBLE_DEVICES");
    if (value) {
        char *list = strdup(value);
        if (!list)
            return CUDA_ERROR_OUT_OF_MEMORY;
        count = read_list(list, &cards, chosen);
        free(list);
    } else {
        for (; count < cards.count; count++)
            chosen[count] = cards.gpus[count]->device;
    }
    if (count <= 0)
        return count ? CUDA_ERROR_INVALID_DEVICE : CUDA_ERROR_NO_DEVICE;

    /* A process that can reach a MIG instance gets the first, and nothing else. */
    for (int i = 0; i < count; i++) {
        if (as_instance(chosen[i]) != NO_MATCH) {
            chosen[0] = as_instance(chosen[i]);
            count = 1;
        }
    }
    memcpy(visible, chosen, count * sizeof *chosen);
    visible_count = count;
    return CUDA_SUCCESS;
}
