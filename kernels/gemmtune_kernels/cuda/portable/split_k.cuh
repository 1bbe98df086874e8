// Sums over parts of k, through the workspace. No block ever waits for another.
#pragma once
#include "portable/tiling.cuh"
#include "ptx/memory.cuh"

// A split tile needs a counter. Any further tiles are left whole: so many fill the GPU anyway.
constexpr int kMaxSplitTiles = kCounterBytes / sizeof(int);

// Every part leaves its sums in the workspace. The last to arrive adds them all, in the order of
// k and so to the same bits every time, and is the only one to return true. `rows` are in use.
DEVICE bool add_parts(Sums& sums, const GemmArgs& args, int tile_index, int part, int rows) {
  using Quad = Vector<float, 4>;
  constexpr int kQuads = sizeof(Sums) / sizeof(Quad);
  const auto share_of = [&](int part) {
    const i64 block = i64(tile_index) * args.split_k + part;
    return reinterpret_cast<Quad*>(args.partial_sums()) + block * kQuads * kThreads + threadIdx.x;
  };
  const auto place = [](int i, int j, int half) {
    return ((i * kFragmentsN + j) * 2 + half) * kThreads;
  };
  const int first_row = warp_row() + lane_index() / 4;
  const auto in_use = [&](int i) { return first_row + i * kBandRows < rows; };

  for_each_quad([&](int i, int j, int half) {
    float* quad = sums[i][j][half];
    if (in_use(i)) share_of(part)[place(i, j, half)] = {{quad[0], quad[1], quad[2], quad[3]}};
    quad[0] = quad[1] = quad[2] = quad[3] = 0.0f;
  });

  int& arrivals = ptx::shared<int>(ptx::shared_base());
  __syncthreads();
  if (threadIdx.x == 0) arrivals = ptx::count_arrival(args.counters() + tile_index) + 1;
  __syncthreads();
  if (arrivals < args.split_k) return false;
  if (threadIdx.x == 0) args.counters()[tile_index] = 0;

  // A trip to L2 is slow, so small tiles fetch several parts at once.
  constexpr int kPartsAtOnce = ceil_div(16, kQuads);
#pragma unroll 1
  for (int first = 0; first < args.split_k; first += kPartsAtOnce) {
#pragma unroll
    for (int other = first; other < first + kPartsAtOnce; ++other) {
      for_each_quad([&](int i, int j, int half) {
        Quad quad = {};
        if (other < args.split_k && in_use(i)) {
          quad = ptx::load_from_l2(share_of(other)[place(i, j, half)].values);
        }
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[i][j][half][e] += quad[e];
      });
    }
  }
  return true;
}
