// What a kernel may ask of the machine. It needs no standard header, so kernels compile quickly.
#pragma once
#include "types.cuh"

struct Dim3 {
  u32 x, y, z;
};
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

// scheduler.cpp

struct Launch {
  int blocks, threads, shared_bytes, cluster;
  void (*kernel)(const char* parameters);
  const char* parameters;
};

// Null, or what went wrong.
const char* run(const Launch& launch);
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

int cluster_rank();
SharedAddress shared_base();
SharedAddress in_block(SharedAddress address, int rank);
u8* own_shared(SharedAddress address, int bytes, int alignment);

// barriers.cpp

// The lanes of `mask` meet, and `instruction` runs once. It gets null for a lane that is absent.
using WarpInstruction = void (*)(void* const* lanes);
void warp_execute(u32 mask, WarpInstruction instruction, void* operands);
void warp_sync(u32 mask = ~0u);
u64 shuffle(u32 mask, u64 value, int source_lane);
// Each lane's value; zero for a lane that is absent.
Vector<u32, kWarpThreads> warp_gather(u32 mask, u32 value);

void block_sync();
void named_barrier(int barrier, int threads, bool waits);
void cluster_arrive();
void cluster_wait();

void mbarrier_init(SharedAddress barrier, int arrivals);
void mbarrier_arrive(SharedAddress barrier, int expected_bytes);
void mbarrier_arrive_remote(SharedAddress barrier);
bool mbarrier_test(SharedAddress barrier, u32 parity);
void mbarrier_wait(SharedAddress barrier, u32 parity);

// copies.cpp

void copy_async(SharedAddress target, const void* source, int bytes, int valid_bytes);
void commit_copies();
void wait_for_copies(int groups_left_pending);
void arrive_after_copies(SharedAddress barrier);

// These may aim at any block of the cluster.
void send_bytes(SharedAddress target, const void* source, int bytes, SharedAddress barrier);
void load_box(SharedAddress target, const TensorMap& map, const int* corner, int rank,
              SharedAddress barrier);

void store_box(const TensorMap& map, int column, int row, SharedAddress source);
void commit_stores();
void wait_for_stores(int groups_left_pending);

// tensor_cores.cpp

void load_matrices(u32* fragment, int count, bool transposed, SharedAddress row);
void store_matrices(const u32* fragment, int count, bool transposed, SharedAddress row);
void mma(Element element, float* sums, const u32* a, u32 b_0, u32 b_1);

struct Wgmma {
  Element element;
  int width;
  float* sums;
  bool accumulate;
  u64 b_descriptor;
  bool a_in_registers;
  u64 a_descriptor;
  u32 a_fragment[4];
};
void wgmma_fence();
void wgmma_issue(const Wgmma& instruction);
void wgmma_commit();
void wgmma_wait(int groups_left_pending);

// numbers.cpp

float decode(Element element, u32 bits);
// Rounds to nearest, ties to even. e4m3 saturates.
u32 encode(Element element, double value);

}  // namespace machine
