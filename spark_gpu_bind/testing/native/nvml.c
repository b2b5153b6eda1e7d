/* A stand-in for libnvidia-ml.so.1. Like the real one, it ignores CUDA_VISIBLE_DEVICES. */
#include "machine.h"

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
    NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15
};
enum { EXCLUSIVE_PROCESS = 3, UNCORRECTED = 1, VOLATILE = 0, RECOVERY_ACTION = 230 };
enum { BUSY_MILLISECONDS = 200 };

typedef struct { unsigned id, scope; long long time, latency; int type, result; long long value; } Field;

static int users;

EXPORT int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    if (!read_machine()) return DRIVER_NOT_LOADED;
    if (nvml_error) return nvml_error;
    users++;
    return SUCCESS;
}

EXPORT int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

EXPORT int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }

EXPORT const char *nvmlErrorString(int code) { return code ? "Simulated NVML error" : "Success"; }

static int write_text(char *target, unsigned size, const char *text) {
    return (unsigned)snprintf(target, size, "%s", text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

EXPORT int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    return write_text(version, size, "580.0 (simulated)");
}

EXPORT int nvmlSystemGetCudaDriverVersion(int *version) { *version = CUDA_VERSION; return SUCCESS; }

EXPORT int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = card_count;
    return users ? SUCCESS : UNINITIALIZED;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (!users) return UNINITIALIZED;
    if (index >= (unsigned)card_count) return INVALID_ARGUMENT;
    if (devices[index].fault == FENCED) return NO_PERMISSION;
    if (devices[index].fault == LOST) return GPU_IS_LOST;
    *device = &devices[index];
    return SUCCESS;
}

EXPORT int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    if (device->fault == LOST_AFTER_OPENING) return GPU_IS_LOST;
    return write_text(uuid, size, device->uuid);
}

EXPORT int nvmlDeviceGetName(Device *device, char *name, unsigned size) {
    return write_text(name, size, device->name);
}

EXPORT int nvmlDeviceGetComputeMode(Device *device, int *mode) {
    if (HIDDEN(device)) return GPU_IS_LOST;
    *mode = device->exclusive ? EXCLUSIVE_PROCESS : 0;
    return SUCCESS;
}

EXPORT int nvmlDeviceGetCpuAffinity(Device *device, unsigned words, unsigned long *cpus) {
    if (!device->cpus) return NOT_SUPPORTED;
    memset(cpus, 0, words * sizeof *cpus);
    cpus[0] = device->cpus;
    return SUCCESS;
}

EXPORT int nvmlDeviceGetMigMode(Device *device, unsigned *mode, unsigned *pending) {
    *mode = *pending = device->instances > 0;
    return SUCCESS;
}

EXPORT int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    *count = device->instances ? 7 : 0;
    return SUCCESS;
}

EXPORT int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned slot, Device **instance) {
    for (Device *device = devices + card_count; device < devices + device_count; device++)
        if (device->index == card->index && device->instance == (int)slot) {
            *instance = device;
            return SUCCESS;
        }
    return NOT_FOUND;
}

EXPORT int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) {
    *id = device->instance;
    return device->instance < 0 ? NOT_SUPPORTED : SUCCESS;
}

EXPORT int nvmlDeviceGetComputeInstanceId(Device *device, unsigned *id) {
    *id = 0;
    return device->instance < 0 ? NOT_SUPPORTED : SUCCESS;
}

/* As in the driver, a failure shows in the next query, and not only after a new start. */
static int is_lost(Device *device) { return !read_machine() || HIDDEN(device); }

EXPORT int nvmlDeviceGetMemoryInfo(Device *device, unsigned long long *total_free_used) {
    if (is_lost(device)) return GPU_IS_LOST;
    if (unified_memory) return NOT_SUPPORTED;
    total_free_used[0] = DEVICE_BYTES;
    total_free_used[2] = used_bytes(device);
    total_free_used[1] = DEVICE_BYTES - total_free_used[2];
    return SUCCESS;
}

EXPORT int nvmlDeviceGetUtilizationRates(Device *device, unsigned *gpu_and_memory) {
    if (is_lost(device)) return GPU_IS_LOST;
    if (device->instances || device->instance >= 0) return NOT_SUPPORTED;
    int locks = open_locks(device);
    gpu_and_memory[0] = gpu_and_memory[1] = read_slot(locks, 0) + BUSY_MILLISECONDS > milliseconds() ? 100 : 0;
    close(locks);
    return SUCCESS;
}

/* A healthy card supports none of the next three, as a consumer's does not. */
EXPORT int nvmlDeviceGetTotalEccErrors(Device *device, int kind, int since, unsigned long long *count) {
    if (is_lost(device)) return GPU_IS_LOST;
    *count = device->fault == ECC && kind == UNCORRECTED && since == VOLATILE;
    return device->fault ? SUCCESS : NOT_SUPPORTED;
}

EXPORT int nvmlDeviceGetRemappedRows(Device *device, unsigned *corrected, unsigned *uncorrected,
                                     unsigned *pending, unsigned *failed) {
    *corrected = *failed = 0;
    *uncorrected = *pending = device->fault == REMAP_PENDING;
    return device->fault ? SUCCESS : NOT_SUPPORTED;
}

EXPORT int nvmlDeviceGetFieldValues(Device *device, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->result = device->fault && field->id == RECOVERY_ACTION ? SUCCESS : NOT_SUPPORTED;
        field->value = field->result || device->fault == RESET_REQUIRED; /* junk, if unsupported */
    }
    return SUCCESS;
}

static int list_holders(Device *device, unsigned *count, Process *list) {
    unsigned room = list ? *count : 0;
    int locks = open_locks(device);
    *count = 0;
    find_holders(locks, 1, MAX_PID + 1L, list, room, count);
    close(locks);
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* Under MPS this lists the server alone, and its clients have a list of their own. */
EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *list) {
    if (!process_list_works) return NOT_SUPPORTED;
    if (!mps_server) return list_holders(device, count, list);
    unsigned room = list ? *count : 0;
    *count = 1;
    if (room) list[0] = (Process){mps_server, CONTEXT_BYTES, ~0u, ~0u};
    return room ? SUCCESS : INSUFFICIENT_SIZE;
}

EXPORT int nvmlDeviceGetMPSComputeRunningProcesses_v3(Device *device, unsigned *count, Process *list) {
    if (!process_list_works) return NOT_SUPPORTED;
    if (mps_server) return list_holders(device, count, list);
    *count = 0;
    return SUCCESS;
}
