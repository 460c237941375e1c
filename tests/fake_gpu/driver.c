/* A stand-in for libcuda and libnvrtc, so that machines without a GPU run the VRAM code, for two GPUs too.
 * Like the real thing, its memory faults when the CPU touches it, and its copies happen only when waited for.
 * FAKE_GPUS sets the number of GPUs; FAKE_GPU_NO_PEERS denies peer access. It says nothing about speed.
 * FAKE_GPU_EXCLUSIVE names a folder of locks that admit one process to each GPU; FAKE_GPU_OLD_DRIVER loads no kernel. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 46, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, ALREADY_REGISTERED = 712 };
#define MEMORY_BYTES (4ull << 30)
#define NEEDS_CONTEXT if (!context) return INVALID_CONTEXT

typedef struct { char *address, *real; size_t size; int descriptor; } mapping;
typedef struct { int pid, descriptor; size_t size; char padding[48]; } ipc_handle;
typedef struct { char *to; const char *from; size_t size; } copy;
typedef struct { copy *copies; size_t count, done; } queue; /* a stream, or a graph */
typedef struct { queue *stream; size_t position; } event;
typedef struct { struct { size_t at[4]; int type; void *host, *device, *rest[2]; size_t shape[2]; } from, to; size_t width; } copy_node;

static mapping mappings[1024];
static void *pinned[1024];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local void *context;

static mapping *find(const char *address)
{
    for (mapping *each = mappings; each < mappings + 1024 && each->size; each++)
        if (each->address && address >= each->address && address < each->address + each->size)
            return each;
    return NULL;
}

static char *real(const void *address)
{
    mapping *found = find(address);
    return found ? found->real + ((char *)address - found->address) : (char *)address;
}

static int map(void **address, int descriptor, size_t size)
{
    pthread_mutex_lock(&lock);
    mapping *slot = mappings;
    while (slot->address)
        slot++;
    slot->real = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    slot->size = size, slot->descriptor = descriptor;
    *address = slot->address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_unlock(&lock);
    return OK;
}

static int unmap(void *address)
{
    mapping *found = find(address);
    if (!found)
        return INVALID_VALUE;
    found->address = NULL;
    munmap(address, found->size), munmap(found->real, found->size), close(found->descriptor);
    return OK;
}

static int push(queue *to, copy next)
{
    if (to->count % 1024 == 0)
        to->copies = realloc(to->copies, (to->count + 1024) * sizeof(copy));
    to->copies[to->count++] = next;
    return OK;
}

static int drain(queue *stream, size_t position)
{
    for (; stream->done < position; stream->done++) {
        copy *next = &stream->copies[stream->done];
        memcpy(real(next->to), real(next->from), next->size);
    }
    return OK;
}

int cuInit(unsigned flags) { return OK; }
int cuGetErrorName(int status, const char **name) { *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_FAKE"; return OK; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGetCount(int *count) { *count = getenv("FAKE_GPUS") ? atoi(getenv("FAKE_GPUS")) : 1; return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device + 1, 16); return OK; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Fake GPU"); return OK; }
int cuDeviceGetPCIBusId(char *name, int size, int device) { snprintf(name, size, "ffff:%02x:00.0", device); return OK; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = MEMORY_BYTES; return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 38 ? 1 << 20 : attribute == 75 ? 9 : 0; return OK; }
int cuDeviceCanAccessPeer(int *can, int device, int peer) { *can = !getenv("FAKE_GPU_NO_PEERS"); return OK; }
int cuDevicePrimaryCtxRetain(intptr_t *made, int device)
{
    if (getenv("FAKE_GPU_EXCLUSIVE")) {
        char path[4096];
        snprintf(path, sizeof path, "%s/gpu%d", getenv("FAKE_GPU_EXCLUSIVE"), device);
        int descriptor = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
        if (flock(descriptor, LOCK_EX | LOCK_NB))
            return close(descriptor), DEVICE_UNAVAILABLE;
    }
    *made = device + 1;
    return OK;
}
int cuCtxSetCurrent(void *current) { context = current; return OK; }
int cuCtxEnablePeerAccess(void *peer, unsigned flags) { NEEDS_CONTEXT; return OK; }
int cuCtxSynchronize(void) { NEEDS_CONTEXT; return OK; }

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) { NEEDS_CONTEXT; *free_bytes = *total = MEMORY_BYTES; return OK; }
int cuMemAlloc_v2(void **address, size_t size)
{
    NEEDS_CONTEXT;
    if (size > MEMORY_BYTES)
        return OUT_OF_MEMORY;
    int descriptor = memfd_create("fake-vram", MFD_CLOEXEC);
    return ftruncate(descriptor, size) ? OUT_OF_MEMORY : map(address, descriptor, size);
}
int cuMemFree_v2(void *address) { return unmap(address); }
int cuMemGetAddressRange_v2(void **base, size_t *size, void *address) { *base = find(address)->address, *size = find(address)->size; return OK; }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { NEEDS_CONTEXT; return posix_memalign(address, 4096, size); }
int cuMemFreeHost(void *address) { free(address); return OK; }
static int replace_pinned(void *old, void *new)
{
    for (int i = 0; i < 1024; i++)
        if (pinned[i] == old)
            return pinned[i] = new, OK;
    return INVALID_VALUE;
}
int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) { NEEDS_CONTEXT; return replace_pinned(address, address) == OK ? ALREADY_REGISTERED : replace_pinned(NULL, address); }
int cuMemHostUnregister(void *address) { return replace_pinned(address, NULL); }
int cuMemHostGetDevicePointer_v2(void **seen, void *address, unsigned flags) { *seen = address; return OK; }
int cuMemcpy(void *to, const void *from, size_t size) { NEEDS_CONTEXT; memcpy(real(to), real(from), size); return OK; }
int cuMemsetD8_v2(void *address, unsigned char byte, size_t size) { NEEDS_CONTEXT; memset(real(address), byte, size); return OK; }

int cuIpcGetMemHandle(ipc_handle *handle, void *address) { *handle = (ipc_handle){getpid(), find(address)->descriptor, find(address)->size, {0}}; return OK; }
int cuIpcOpenMemHandle_v2(void **address, ipc_handle handle, unsigned flags)
{
    NEEDS_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.descriptor);
    int descriptor = handle.pid == getpid() ? -1 : open(path, O_RDWR);
    return descriptor < 0 ? INVALID_VALUE : map(address, descriptor, handle.size);
}
int cuIpcCloseMemHandle(void *address) { return unmap(address); }

int cuStreamCreate(queue **stream, unsigned flags) { NEEDS_CONTEXT; *stream = calloc(1, sizeof(queue)); return OK; }
int cuStreamSynchronize(queue *stream) { return drain(stream, stream->count); }
int cuStreamDestroy_v2(queue *stream) { free(stream->copies), free(stream); return OK; }
int cuEventCreate(event **made, unsigned flags) { NEEDS_CONTEXT; *made = calloc(1, sizeof(event)); return OK; }
int cuEventRecord(event *mark, queue *stream) { *mark = (event){stream, stream->count}; return OK; }
int cuEventSynchronize(event *mark) { return mark->stream ? drain(mark->stream, mark->position) : OK; }
int cuEventDestroy_v2(event *mark) { free(mark); return OK; }
int cuMemcpyAsync(char *to, const char *from, size_t size, queue *stream) { NEEDS_CONTEXT; return push(stream, (copy){to, from, size}); }
int cuMemcpyBatchAsync_v2(char **to, char **from, size_t *sizes, size_t count, void *attributes, size_t *starts, size_t attribute_count, queue *stream)
{
    NEEDS_CONTEXT;
    for (size_t i = 0; i < count; i++)
        push(stream, (copy){to[i], from[i], sizes[i]});
    return OK;
}

int cuGraphCreate(queue **graph, unsigned flags) { return cuStreamCreate(graph, flags); }
int cuGraphAddMemcpyNode(size_t *node, queue *graph, void *after, size_t after_count, const copy_node *add, void *in) { *node = graph->count; return push(graph, (copy){add->to.device, add->from.device, add->width}); }
int cuGraphInstantiateWithFlags(queue **executable, queue *graph, uint64_t flags) { *executable = graph; return OK; }
int cuStreamBeginCapture_v2(queue *stream, int mode) { return cuStreamSynchronize(stream); }
int cuStreamEndCapture(queue *stream, queue **graph)
{
    cuGraphCreate(graph, 0);
    while (stream->done < stream->count)
        push(*graph, stream->copies[stream->done++]);
    return OK;
}
int cuGraphUpload(queue *executable, queue *stream) { return OK; }
int cuGraphExecMemcpyNodeSetParams(queue *executable, size_t node, const copy_node *set, void *in) { executable->copies[node] = (copy){set->to.device, set->from.device, set->width}; return OK; }
int cuGraphLaunch(queue *executable, queue *stream)
{
    NEEDS_CONTEXT;
    for (size_t i = 0; i < executable->count; i++)
        push(stream, executable->copies[i]);
    return OK;
}
int cuGraphExecDestroy(queue *executable) { return OK; }
int cuGraphDestroy(queue *graph) { return cuStreamDestroy_v2(graph); }

/* The only kernel is table_copy. */
int cuModuleLoadData(void **module, const void *image) { NEEDS_CONTEXT; *module = mappings; return getenv("FAKE_GPU_OLD_DRIVER") ? INVALID_IMAGE : OK; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) { *kernel = module; return strcmp(name, "table_copy") ? INVALID_VALUE : OK; }
int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned tx, unsigned ty, unsigned tz, unsigned shared, queue *stream, uint64_t **arguments, void **extra)
{
    NEEDS_CONTEXT;
    char *to = (char *)*arguments[0], *from = (char *)*arguments[1];
    uint64_t *to_table = (uint64_t *)real((void *)*arguments[2]), *from_table = (uint64_t *)real((void *)*arguments[3]);
    for (uint64_t i = 0; i < *arguments[6] / *arguments[5]; i++)
        push(stream, (copy){to + (to_table ? to_table[i] : 0), from + (from_table ? from_table[i] : 0), *arguments[4]});
    return OK;
}

int nvrtcCreateProgram() { return OK; }
int nvrtcCompileProgram() { return OK; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = 1; return OK; }
int nvrtcGetCUBIN() { return OK; }
int nvrtcDestroyProgram() { return OK; }
