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
// k and so to the same bits every time, and is the only one to return true.
DEVICE bool add_parts(Sums& sums, const GemmArgs& args, const Assignment& own) {
  using Quad = Vector<float, 4>;
  constexpr int kQuads = sizeof(Sums) / sizeof(Quad);
  const auto held = [&](int q) { return sums[q / 2 / kFragmentsN][q / 2 % kFragmentsN][q % 2]; };
  const auto stored = [&](int part, int q) {
    const i64 block = own.slot * args.split_k + part;
    Quad* share = reinterpret_cast<Quad*>(args.partial_sums()) + block * kQuads * kThreads;
    return share + threadIdx.x + q * kThreads;
  };

#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    float* quad = held(q);
    *stored(own.part, q) = {{quad[0], quad[1], quad[2], quad[3]}};
    quad[0] = quad[1] = quad[2] = quad[3] = 0.0f;
  }

  int& arrivals = ptx::shared<int>(ptx::shared_base());
  __syncthreads();
  if (threadIdx.x == 0) arrivals = ptx::count_arrival(args.counters() + own.slot) + 1;
  __syncthreads();
  if (arrivals < args.split_k) return false;
  if (threadIdx.x == 0) args.counters()[own.slot] = 0;

  // A trip to L2 is slow, so each fetches all that the spare registers hold: several parts of a
  // small tile, or a piece of one part of a large one.
  constexpr int kTripLoads = 16;
  constexpr int kTripParts = ceil_div(kTripLoads, kQuads), kTripQuads = kTripLoads / kTripParts;
#pragma unroll
  for (int first_quad = 0; first_quad < kQuads; first_quad += kTripQuads) {
#pragma unroll 1
    for (int first_part = 0; first_part < args.split_k; first_part += kTripParts) {
#pragma unroll
      for (int load = 0; load < kTripLoads; ++load) {
        const int part = first_part + load / kTripQuads, q = first_quad + load % kTripQuads;
        Quad quad = {};
        if (part < args.split_k) quad = ptx::load_from_l2(stored(part, q)->values);
#pragma unroll
        for (int e = 0; e < 4; ++e) held(q)[e] += quad[e];
      }
    }
  }
  return true;
}
