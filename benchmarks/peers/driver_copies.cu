// The GPU's limit: CUDA's own copies, post to stream finished. VRAM to VRAM goes to another process's allocation.
// Usage: driver_copies SECONDS [BLOCK_BYTES SLOTS SOURCE DESTINATION]...
// Prints GB/s of cudaMemcpyAsync and of a graph, and the microseconds that a graph of one empty kernel takes.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include <unistd.h>

#define CHECK(call) \
    if (cudaError_t status = (call)) { fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(status)); exit(1); }

static double now_s()
{
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <typename Post> static double rate_gb_s(Post post, cudaStream_t stream, size_t size, size_t slots, double seconds)
{
    size_t slot = 0;
    double rate = 0;
    for (double limit_s : {seconds / 5, seconds}) {  // the first round warms up
        size_t copies = 0;
        double started_s = now_s(), elapsed_s;
        do {
            for (int i = 0; i < 8; i++, copies++, slot = (slot + 1) % slots) {
                CHECK(post(slot));
                CHECK(cudaStreamSynchronize(stream));
            }
        } while ((elapsed_s = now_s() - started_s) < limit_s);
        rate = copies * size / elapsed_s / 1e9;
    }
    return rate;
}

template <typename Enqueue> static cudaGraphExec_t graph_of(Enqueue enqueue, cudaStream_t stream)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(enqueue());
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphUpload(executable, stream));
    return executable;
}

__global__ void do_nothing() {}

// Holds an allocation on the second GPU, if there is one, until the parent exits.
static cudaIpcMemHandle_t start_target(size_t size)
{
    int up[2], down[2], gpus;
    cudaIpcMemHandle_t handle;
    if (pipe(up) || pipe(down))
        exit(1);
    if (fork() == 0) {
        void *memory;
        close(down[1]), close(STDOUT_FILENO);
        CHECK(cudaGetDeviceCount(&gpus));
        CHECK(cudaSetDevice(gpus > 1));
        CHECK(cudaMalloc(&memory, size));
        CHECK(cudaIpcGetMemHandle(&handle, memory));
        _exit(write(up[1], &handle, sizeof handle) < 0 || read(down[0], &gpus, 1) < 0);
    }
    close(up[1]);
    if (read(up[0], &handle, sizeof handle) != sizeof handle)
        exit(1);
    return handle;
}

int main(int count, char **arguments)
{
    size_t most = 2 << 20, most_pinned = 2 << 20;
    for (int i = 2; i + 3 < count; i += 4) {
        size_t size = atol(arguments[i]) * atol(arguments[i + 1]);
        most = std::max(most, size);
        most_pinned = strcmp(arguments[i + 2], arguments[i + 3]) ? std::max(most_pinned, size) : most_pinned;
    }
    cudaIpcMemHandle_t handle = start_target(most);
    char *own, *other, *pinned;
    cudaStream_t stream;
    CHECK(cudaIpcOpenMemHandle((void **)&other, handle, cudaIpcMemLazyEnablePeerAccess));
    CHECK(cudaMalloc(&own, most));
    CHECK(cudaMallocHost(&pinned, most_pinned));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (size_t at = 0; at < most_pinned; at++)
        pinned[at] = char(at * 0x9E3779B97F4A7C15u >> 56);
    for (size_t at = 0; at < most; at += most_pinned)
        CHECK(cudaMemcpy(own + at, pinned, std::min(most_pinned, most - at), cudaMemcpyDefault));
    cudaGraphExec_t empty = graph_of([&] { do_nothing<<<1, 32, 0, stream>>>(); return cudaGetLastError(); }, stream);

    for (int i = 2; i + 3 < count; i += 4) {
        size_t size = atol(arguments[i]), slots = atol(arguments[i + 1]);
        char *from = strcmp(arguments[i + 2], "vram") ? pinned : own, *to = strcmp(arguments[i + 3], "vram") ? pinned : other;
        auto copy = [&](size_t slot) { return cudaMemcpyAsync(to + slot * size, from + slot * size, size, cudaMemcpyDefault, stream); };
        std::vector<cudaGraphExec_t> graphs(slots);
        for (size_t slot = 0; slot < slots; slot++)
            graphs[slot] = graph_of([&] { return copy(slot); }, stream);
        auto launch = [&](size_t slot) { return cudaGraphLaunch(graphs[slot], stream); };
        double seconds = atof(arguments[1]), copy_gb_s = rate_gb_s(copy, stream, size, slots, seconds);
        double graph_gb_s = rate_gb_s(launch, stream, size, slots, seconds);
        double empties_per_ns = rate_gb_s([&](size_t) { return cudaGraphLaunch(empty, stream); }, stream, 1, 1, seconds);
        printf("%f %f %f\n", copy_gb_s, graph_gb_s, 1e-3 / empties_per_ns);
    }
    CHECK(cudaIpcCloseMemHandle(other));
}
