// Sums over parts of k, through the workspace. No block ever waits for another.
#pragma once
#include "portable/tiling.cuh"
#include "ptx/memory.cuh"

constexpr u32 kWaveBlocks = WAVE_BLOCKS;  // As many as the GPU runs at once.
constexpr u32 kMaxParts = MAX_PARTS;      // As many as the workspace holds.
static_assert(kMaxParts / 2 * sizeof(int) <= kCounterBytes, "each split tile needs a counter");

// A block's share of the work. `slot` numbers the split tiles.
struct Assignment {
  int tile_index;
  int part = 0, parts = 1, slot = 0;
};

// Whole waves of tiles keep the GPU full as they are, so only the last, ragged wave is split.
// The grid would let every tile be split: its spare blocks get indices past the last tile.
DEVICE Assignment assign_block(u32 split_k) {
  if (split_k == 1) return {int(blockIdx.x)};
  const u32 tiles = gridDim.x / split_k;
  const u32 whole_tiles = tiles - min(tiles % kWaveBlocks, kMaxParts / split_k);
  if (blockIdx.x < whole_tiles) return {int(blockIdx.x)};
  const u32 slot = (blockIdx.x - whole_tiles) / split_k;
  const u32 part = (blockIdx.x - whole_tiles) % split_k;
  return {int(whole_tiles + slot), int(part), int(split_k), int(slot)};
}

// Every part leaves its sums in the workspace. The last to arrive adds them all, in the order of
// k and so to the same bits every time, and is the only one to return true. `rows` are in use.
DEVICE bool add_parts(Sums& sums, const GemmArgs& args, const Assignment& own, int rows) {
  using Quad = Vector<float, 4>;
  constexpr int kQuads = sizeof(Sums) / sizeof(Quad);
  const auto share_of = [&](int part) {
    const i64 block = own.slot * args.split_k + part;
    return reinterpret_cast<Quad*>(args.partial_sums()) + block * kQuads * kThreads + threadIdx.x;
  };
  const auto place = [](int i, int j, int half) {
    return ((i * kFragmentsN + j) * 2 + half) * kThreads;
  };
  const int first_row = warp_row() + lane_index() / 4;
  const auto in_use = [&](int i) { return first_row + i * kBandRows < rows; };

  for_each_quad([&](int i, int j, int half) {
    float* quad = sums[i][j][half];
    if (in_use(i)) share_of(own.part)[place(i, j, half)] = {{quad[0], quad[1], quad[2], quad[3]}};
    quad[0] = quad[1] = quad[2] = quad[3] = 0.0f;
  });

  int& arrivals = ptx::shared<int>(ptx::shared_base());
  __syncthreads();
  if (threadIdx.x == 0) arrivals = ptx::count_arrival(args.counters() + own.slot) + 1;
  __syncthreads();
  if (arrivals < args.split_k) return false;
  if (threadIdx.x == 0) args.counters()[own.slot] = 0;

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
