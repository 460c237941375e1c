// Moves every block of a descriptor table in one launch.
#include "pieces.cuh"

// Each group of threads copies one piece, so the grid grows with the transfer.
extern "C" __global__ void __launch_bounds__(128) table_copy(Pieces pieces)
{
    u64 piece = (u64)blockIdx.x * (blockDim.x / THREADS_PER_PIECE) + threadIdx.x / THREADS_PER_PIECE;
    if (piece < pieces.count)
        pieces.copy<false>(piece);
}

// A thread block runs on one SM, so the grid's size limits the SMs that this takes.
extern "C" __global__ void __launch_bounds__(1024) table_copy_on_few(Pieces pieces)
{
    u64 groups = blockDim.x / THREADS_PER_PIECE, started_ns = clock_ns();
    for (u64 piece = blockIdx.x * groups + threadIdx.x / THREADS_PER_PIECE; piece < pieces.count;
         piece += gridDim.x * groups) {
        // Stores that the link cannot take yet queue up inside the GPU, and hold up other kernels' memory accesses.
        while (pieces.piece_ps && (clock_ns() - started_ns) * 1000 < piece * pieces.piece_ps) {}
        pieces.copy<false>(piece);
    }
}

// A GEMM's thread block needs a whole SM, so this one keeps it away and leaves nearly all of the SM to the kernels
// above. They can then start at once, and not only when the GEMM ends. It leaves when `launches` stands still.
extern "C" __global__ void hold_sms(const volatile u64 *launches)
{
    constexpr u64 IDLE_NS = 5000000;
    for (u64 before = 0, now; (now = *launches) != before; before = now)
        for (u64 since_ns = clock_ns(); clock_ns() - since_ns < IDLE_NS;) {}
}
