// A bare loop of a put, a quiet and a wait for the stream, between two processes on GPU 0.
// Prints the GB/s of each size in bytes on the command line. The sizes must ascend.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <nvshmem_host.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

static double put_gb_s(char *heap, size_t size_bytes, cudaStream_t stream, double least_s)
{
    auto started = std::chrono::steady_clock::now();
    for (size_t count = 1;; count++) {
        nvshmemx_putmem_on_stream(heap, heap, size_bytes, 1, stream);
        nvshmemx_quiet_on_stream(stream);
        if (cudaStreamSynchronize(stream))
            exit(1);
        double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
        if (seconds >= least_s)
            return count * size_bytes / seconds / 1e9;
    }
}

int main(int count, char **sizes)
{
    setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "=lo", 1), setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 1);
    setenv("NVSHMEM_DISABLE_NCCL", "1", 1), setenv("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY", "1", 1);
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    int ends[2], pe = pipe(ends) ? -1 : fork() == 0;
    alarm(60);  // NVSHMEM would wait for ever for a peer that failed.
    if (pe ? read(ends[0], &id, sizeof id) < 0 : nvshmemx_get_uniqueid(&id) || write(ends[1], &id, sizeof id) < 0)
        return 1;
    cudaStream_t stream;
    if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) ||
        nvshmemx_set_attr_uniqueid_args(pe, 2, &id, &attributes) ||
        nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes))
        return 1;
    std::vector<char> data(atol(sizes[count - 1]));  // Random, as xferbench's is, in place of a new heap's zeros.
    for (char &byte : data)
        byte = (char)random();
    char *heap = (char *)nvshmem_malloc(data.size());
    if (cudaMemcpy(heap, data.data(), data.size(), cudaMemcpyDefault))
        return 1;
    for (int i = 1; i < count && pe == 0; i++) {
        put_gb_s(heap, atol(sizes[i]), stream, 0.05);
        printf("%g\n", put_gb_s(heap, atol(sizes[i]), stream, 0.2));
    }
    // The target sleeps until now, as a barrier's kernel would take turns on the GPU with the puts.
    if ((pe ? read(ends[0], &id, 1) : write(ends[1], &id, 1)) < 0)
        return 1;
    nvshmemx_hostlib_finalize();
    wait(nullptr);
}
