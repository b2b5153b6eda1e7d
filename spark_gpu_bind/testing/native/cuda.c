/* A stand-in for libcuda.so.1. It simulates placement, memory and faults, and computes nothing. */
#include "machine.h"
#include <ctype.h>
#include <pthread.h>
#include <strings.h>
#include <sys/file.h>

enum {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
    ECC_UNCORRECTABLE = 214, LAUNCH_FAILED = 719, UNKNOWN = 999
};
enum { ATTRIBUTE_COMPUTE_MODE = 20, EXCLUSIVE_PROCESS = 3 };

typedef struct { Device *device; int references, locks, poisoned; } Context;

static Context contexts[MAX_DEVICES]; /* by ordinal */
static int visible, started, forked_after_start;
static __thread Context *current;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

#define REQUIRE_STARTED if (!started) return NOT_INITIALIZED
#define REQUIRE_DEVICE(ordinal) \
    REQUIRE_STARTED; if ((ordinal) < 0 || (ordinal) >= visible) return INVALID_DEVICE
#define REQUIRE_CONTEXT REQUIRE_STARTED; if (!current || !current->references) return INVALID_CONTEXT

static void record(const char *event, const Device *device) {
    int ledger = open_in_folder("ledger", O_WRONLY | O_APPEND | O_CREAT);
    if (ledger < 0) return;
    dprintf(ledger, "%s %d %s\n", event, getpid(), device ? device->uuid : "-");
    close(ledger);
}

static void after_fork(void) {
    for (int ordinal = 0; started && ordinal < visible; ordinal++)
        if (contexts[ordinal].references) close(contexts[ordinal].locks);
    forked_after_start |= started;
    started = 0;
    pthread_mutex_init(&mutex, NULL);
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }

static Device *by_position(long position) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    int by_speed = !order || strcmp(order, "PCI_BUS_ID");
    for (int card = 0; card < card_count; card++) {
        int ahead = 0;
        for (int other = 0; other < card_count; other++) {
            int lead = by_speed ? devices[other].speed - devices[card].speed : 0;
            ahead += !HIDDEN(&devices[other]) && (lead > 0 || (lead == 0 && other < card));
        }
        if (ahead == position && !HIDDEN(&devices[card])) return &devices[card];
    }
    return NULL;
}

static Device *by_id(const char *id) {
    Device *found = NULL;
    size_t length = strcspn(id, " ");
    for (Device *device = devices; length > 4 && device < devices + device_count; device++) {
        char path[96];
        snprintf(path, sizeof path, "MIG-%s/%d/0", devices[device->index].uuid, device->instance);
        if (HIDDEN(device)) continue;
        if (strncasecmp(device->uuid, id, length) && strcasecmp(path, id)) continue;
        if (found) return NULL;
        found = device;
    }
    return found;
}

static int show(Device *device) {
    for (int ordinal = 0; ordinal < visible; ordinal++)
        if (contexts[ordinal].device == device) return INVALID_DEVICE;
    contexts[visible++] = (Context){device, 0, -1, 0};
    return SUCCESS;
}

static int apply_mask(const char *mask) {
    char *copy = strdup(mask), *rest = copy, *entry;
    int result = SUCCESS, counted = isdigit((unsigned char)mask[strspn(mask, " ")]);
    while (!result && (entry = strsep(&rest, ","))) {
        entry += strspn(entry, " ");
        if (counted && !isdigit((unsigned char)*entry)) break;
        Device *device = counted ? by_position(strtol(entry, NULL, 10)) : by_id(entry);
        if (!device) break;
        result = show(device);
    }
    free(copy);
    return result;
}

/* A process that can see a MIG instance sees that one alone. */
static void narrow_to_one_instance(void) {
    for (int ordinal = 0; ordinal < visible; ordinal++) {
        Device *shown = contexts[ordinal].device;
        for (Device *device = devices + card_count; device < devices + device_count; device++)
            if (device == shown || (shown->instances && device->index == shown->index)) {
                contexts[0].device = device;
                visible = 1;
                return;
            }
    }
}

static int start(void) {
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    visible = 0;
    if (!read_machine()) return NO_DEVICE;
    for (int position = 0; !mask && by_position(position); position++) show(by_position(position));
    if (mask && apply_mask(mask)) return INVALID_DEVICE;
    if (!visible) return NO_DEVICE;
    narrow_to_one_instance();
    started = 1;
    record("start", NULL);
    return SUCCESS;
}

static int lock_byte(int descriptor, long byte) {
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(descriptor, F_OFD_SETLK, &range) == 0;
}

static int write_slot(int locks, long slot, unsigned long long value) {
    return pwrite(locks, &value, sizeof value, slot * sizeof value) < 0 ? UNKNOWN : SUCCESS;
}

static int open_context(Context *context) {
    if (DEVICE_BYTES - used_bytes(context->device) < CONTEXT_BYTES) return OUT_OF_MEMORY;
    context->locks = open_locks(context->device);
    if (context->device->exclusive && !mps_server && !lock_byte(context->locks, 0)) {
        close(context->locks);
        record("refused", context->device);
        return DEVICE_UNAVAILABLE;
    }
    write_slot(context->locks, getpid(), 0);
    lock_byte(context->locks, getpid());
    record("context", context->device);
    return SUCCESS;
}

EXPORT int cuInit(unsigned flags) {
    if (flags) return INVALID_VALUE;
    if (forked_after_start) return NOT_INITIALIZED;
    pthread_mutex_lock(&mutex);
    int result = started ? SUCCESS : start();
    pthread_mutex_unlock(&mutex);
    return result;
}

EXPORT int cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return SUCCESS; }

EXPORT int cuDeviceGetCount(int *count) { REQUIRE_STARTED; *count = visible; return SUCCESS; }

EXPORT int cuDeviceGet(int *device, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return SUCCESS;
}

EXPORT int cuDeviceGetName(char *name, int size, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    snprintf(name, size, "%s", contexts[ordinal].device->name);
    return SUCCESS;
}

static int write_uuid(unsigned char *bytes, const Device *device) {
    const char *digits = device->uuid + 4;
    for (int byte = 0; byte < 16; byte++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &bytes[byte]);
    }
    return SUCCESS;
}

EXPORT int cuDeviceGetUuid(unsigned char *bytes, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    return write_uuid(bytes, &devices[contexts[ordinal].device->index]);
}

EXPORT int cuDeviceGetUuid_v2(unsigned char *bytes, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    return write_uuid(bytes, contexts[ordinal].device);
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    if (attribute != ATTRIBUTE_COMPUTE_MODE) return INVALID_VALUE;
    *value = contexts[ordinal].device->exclusive ? EXCLUSIVE_PROCESS : 0;
    return SUCCESS;
}

EXPORT int cuDevicePrimaryCtxRetain(Context **context, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    pthread_mutex_lock(&mutex);
    int result = contexts[ordinal].references ? SUCCESS : open_context(&contexts[ordinal]);
    if (!result) (*context = &contexts[ordinal])->references++;
    pthread_mutex_unlock(&mutex);
    return result;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    REQUIRE_DEVICE(ordinal);
    pthread_mutex_lock(&mutex);
    int result = contexts[ordinal].references ? SUCCESS : INVALID_CONTEXT;
    if (!result && !--contexts[ordinal].references) close(contexts[ordinal].locks);
    pthread_mutex_unlock(&mutex);
    return result;
}

EXPORT int cuDevicePrimaryCtxRelease(int ordinal) { return cuDevicePrimaryCtxRelease_v2(ordinal); }

EXPORT int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    REQUIRE_DEVICE(ordinal);
    *flags = 0;
    *active = contexts[ordinal].references > 0;
    return SUCCESS;
}

EXPORT int cuCtxSetCurrent(Context *context) { REQUIRE_STARTED; current = context; return SUCCESS; }

EXPORT int cuCtxGetCurrent(Context **context) { REQUIRE_STARTED; *context = current; return SUCCESS; }

EXPORT int cuCtxGetDevice(int *ordinal) {
    REQUIRE_CONTEXT;
    *ordinal = (int)(current - contexts);
    return SUCCESS;
}

/* What every call that does work would return. It notices a card that fails under a context. */
static int condition(void) {
    REQUIRE_CONTEXT;
    pthread_mutex_lock(&mutex);
    int lost = !read_machine() || HIDDEN(current->device), corrupt = current->device->fault == ECC;
    pthread_mutex_unlock(&mutex);
    return lost ? UNKNOWN : corrupt ? ECC_UNCORRECTABLE : current->poisoned ? LAUNCH_FAILED : SUCCESS;
}

#define REQUIRE_WORKING int broken = condition(); if (broken) return broken

EXPORT int cuCtxSynchronize(void) { return condition(); }

EXPORT int cuStreamQuery(void *stream) { (void)stream; return condition(); }

static int account(long long change) {
    pthread_mutex_lock(&mutex);
    flock(current->locks, LOCK_EX);
    int result = change > (long long)(DEVICE_BYTES - used_bytes(current->device)) ? OUT_OF_MEMORY
        : write_slot(current->locks, getpid(), read_slot(current->locks, getpid()) + change);
    flock(current->locks, LOCK_UN);
    pthread_mutex_unlock(&mutex);
    return result;
}

/* An allocation is a note of its size. */
EXPORT int cuMemAlloc_v2(size_t **pointer, size_t size) {
    REQUIRE_WORKING;
    if (size > DEVICE_BYTES || account(size)) return OUT_OF_MEMORY;
    *(*pointer = malloc(sizeof size)) = size;
    return SUCCESS;
}

EXPORT int cuMemFree_v2(size_t *pointer) {
    REQUIRE_CONTEXT;
    if (pointer) account(-(long long)*pointer);
    free(pointer);
    return SUCCESS;
}

EXPORT int cuMemsetD8_v2(void *pointer, unsigned char value, size_t size) {
    (void)pointer, (void)value, (void)size;
    REQUIRE_WORKING;
    usleep(2000);
    return write_slot(current->locks, 0, milliseconds());
}

/* A module, and its one function, is a note of whether its PTX traps. */
static int does_nothing, traps;

EXPORT int cuModuleLoadData(int **module, const char *ptx) {
    REQUIRE_WORKING;
    *module = strstr(ptx, "trap;") ? &traps : &does_nothing;
    return SUCCESS;
}

EXPORT int cuModuleGetFunction(int **function, int *module, const char *name) {
    (void)name;
    *function = module;
    return SUCCESS;
}

EXPORT int cuLaunchKernel(int *function, ...) {
    REQUIRE_WORKING;
    current->poisoned = function == &traps;
    return SUCCESS;
}
