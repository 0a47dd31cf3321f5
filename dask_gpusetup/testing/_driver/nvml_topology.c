/* NVML: the NVLinks and PCIe paths between GPUs. */
#include "nvml_internal.h"

enum { NVLINKS = 18, SWITCH_BUS = 0xF0, SWITCHES = 4 };

/* Lists the others of a GPU's island, and returns how many there are. */
static int island_peers(const struct gpu *gpu, int peers[MAX_GPUS])
{
    int count = 0;
    for (int index = 0; index < host.machine->gpu_count; index++) {
        const struct gpu *other = &host.machine->gpus[index];
        if (other != gpu && are_linked(gpu, other))
            peers[count++] = index;
    }
    return count;
}

/* An island that is too large for direct links has a switch too. */
bool has_switch(const struct gpu *gpu)
{
    int peers[MAX_GPUS];
    return gpu->nvlink || island_peers(gpu, peers) > NVLINKS;
}

unsigned link_count(const struct gpu *gpu)
{
    return gpu->island == NO_ISLAND ? 0 : NVLINKS;
}

/* The PCI bus at a link's far end, or -1 if the link is down. Direct links are dealt
 * evenly among the island, and those left over are down. */
static int remote_bus(const struct gpu *gpu, unsigned link)
{
    if (has_switch(gpu))
        return SWITCH_BUS + link % SWITCHES;
    int peers[MAX_GPUS];
    unsigned count = island_peers(gpu, peers);
    return count && link < NVLINKS / count * count ? pci_bus(peers[link % count]) : -1;
}

static nvmlReturn_t check_link(nvmlDevice_t handle, unsigned link, const void *out)
{
    REQUIRE(out && link < NVML_NVLINK_MAX_LINKS);
    if (!link_count(gpu_of(handle)))
        return NVML_ERROR_NOT_SUPPORTED;
    REQUIRE(link < NVLINKS);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t handle, unsigned int link,
                                      nvmlEnableState_t *active)
{
    ENTER_DEVICE(handle, CARD);
    TRY(check_link(handle, link, active));
    bool is_up = remote_bus(gpu_of(handle), link) >= 0;
    *active = is_up ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo(nvmlDevice_t handle, unsigned int link,
                                              nvmlPciInfo_t *pci)
{
    ENTER_DEVICE(handle, CARD);
    TRY(check_link(handle, link, pci));
    int bus = remote_bus(gpu_of(handle), link);
    if (bus < 0)
        return NVML_ERROR_NOT_SUPPORTED;
    describe_pci(bus, pci);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t handle, unsigned int link,
                                                 nvmlIntNvLinkDeviceType_t *type)
{
    ENTER_DEVICE(handle, CARD);
    TRY(check_link(handle, link, type));
    *type = remote_bus(gpu_of(handle), link) < 0 ? NVML_NVLINK_DEVICE_TYPE_UNKNOWN
            : has_switch(gpu_of(handle))         ? NVML_NVLINK_DEVICE_TYPE_SWITCH
                                                 : NVML_NVLINK_DEVICE_TYPE_GPU;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t one, nvmlDevice_t other,
                                    nvmlGpuP2PCapsIndex_t capability,
                                    nvmlGpuP2PStatus_t *status)
{
    ENTER_DEVICE(one, CARD);
    ENTER_DEVICE(other, CARD);
    REQUIRE(status && capability < NVML_P2P_CAPS_INDEX_UNKNOWN);
    bool linked = are_linked(gpu_of(one), gpu_of(other));
    *status = linked ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t one, nvmlDevice_t other,
                                                 nvmlGpuTopologyLevel_t *level)
{
    static const nvmlGpuTopologyLevel_t by_shared_steps[PCIE_DEPTH + 1] = {
        NVML_TOPOLOGY_SYSTEM,   NVML_TOPOLOGY_NODE,   NVML_TOPOLOGY_HOSTBRIDGE,
        NVML_TOPOLOGY_MULTIPLE, NVML_TOPOLOGY_SINGLE, NVML_TOPOLOGY_INTERNAL,
    };
    ENTER_DEVICE(one, CARD);
    ENTER_DEVICE(other, CARD);
    REQUIRE(level);
    const int *path = gpu_of(one)->pcie, *other_path = gpu_of(other)->pcie;
    int shared = 0;
    while (shared < PCIE_DEPTH && path[shared] >= 0 && path[shared] == other_path[shared])
        shared++;
    *level = by_shared_steps[one == other ? PCIE_DEPTH : shared];
    return NVML_SUCCESS;
}
