/* The simulated host, as both libraries see it. machine.py writes the files. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_DEVICES 128
#define EXPORT __attribute__((visibility("default")))

enum { HEALTHY, FENCED, LOST, LOST_AFTER_OPENING, LOST_AFTER_NAMING, ECC, REMAP_PENDING, RESET_REQUIRED };
enum { MAX_PID = 1 << 22 };
#define HIDDEN(device) ((device)->fault && (device)->fault <= LOST_AFTER_NAMING) /* from CUDA */

typedef struct {
    int index;     /* in PCI order; a MIG instance has its parent's */
    int instance;  /* -1 for a whole card */
    int instances; /* how many the card is split into */
    int exclusive;
    int fault;
    int speed; /* CUDA counts the fastest first */
    unsigned long cpus;
    char uuid[48];
    char name[64];
} Device;

static Device devices[MAX_DEVICES];
static int device_count, card_count, nvml_error, process_list_works, mps_server, unified_memory;
static char folder[3072];
static const unsigned long long DEVICE_BYTES = 16ULL << 30, CONTEXT_BYTES = 520ULL << 20;
static const int CUDA_VERSION = 13000;

static int open_in_folder(const char *name, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, flags | O_CLOEXEC, 0600);
}

/* Cards come first in the file, so a card's index is also its place in `devices`. */
static int read_machine(void) {
    const char *given = getenv("SIMULATED_GPU_MACHINE");
    device_count = card_count = 0;
    if (!given) return 0;
    snprintf(folder, sizeof folder, "%s", given);
    int descriptor = open_in_folder("machine", O_RDONLY);
    if (descriptor < 0) return 0;
    FILE *file = fdopen(descriptor, "r");
    int readable = fscanf(file, "%d %d %d %d", &nvml_error, &process_list_works, &mps_server,
                          &unified_memory) == 4;
    while (readable && device_count < MAX_DEVICES) {
        Device *device = &devices[device_count];
        if (fscanf(file, "%d %d %d %d %d %d %lx %47s %63[^\n]", &device->index, &device->instance,
                   &device->instances, &device->exclusive, &device->fault, &device->speed,
                   &device->cpus, device->uuid, device->name) != 9)
            break;
        card_count += device->instance < 0;
        device_count++;
    }
    fclose(file);
    return readable;
}

/* A context is a lock in a file named for the device, at the byte that is the holder's pid.
   Byte 0 is exclusive mode's. The kernel drops both when the holder dies. */
static int open_locks(const Device *device) {
    return open_in_folder(device->uuid, O_RDWR | O_CREAT);
}

/* The file's contents: at slot `pid`, the bytes that the process has allocated. At slot 0, when
   the device last worked, in milliseconds. */
static unsigned long long read_slot(int locks, long slot) {
    unsigned long long value;
    return pread(locks, &value, sizeof value, slot * sizeof value) == sizeof value ? value : 0;
}

static unsigned long long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000ULL + now.tv_nsec / 1000000;
}

typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } Process;

/* Returns their bytes. The kernel names any one lock in a range, so look on both sides of each. */
static unsigned long long find_holders(int locks, long first, long end, Process *list, unsigned room,
                                       unsigned *found) {
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = first, .l_len = end - first};
    if (first >= end || fcntl(locks, F_OFD_GETLK, &range) || range.l_type == F_UNLCK) return 0;
    long pid = range.l_start + range.l_len - 1;
    unsigned long long bytes = CONTEXT_BYTES + read_slot(locks, pid);
    if (*found < room) list[*found] = (Process){pid, bytes, ~0u, ~0u};
    ++*found;
    bytes += find_holders(locks, first, pid, list, room, found);
    return bytes + find_holders(locks, pid + 1, end, list, room, found);
}

static unsigned long long used_bytes(const Device *device) {
    unsigned found = 0;
    int locks = open_locks(device);
    unsigned long long bytes = find_holders(locks, 1, MAX_PID + 1L, NULL, 0, &found);
    close(locks);
    return bytes < DEVICE_BYTES ? bytes : DEVICE_BYTES;
}
