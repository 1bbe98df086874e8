// Which elements of a tile each thread of a block moves. `thread_map.py` is its twin on the host.
//
// C is the tile's contiguous dimension and S its strided one. Warps divide S first, then C.
#pragma once
#include "types.cuh"

// Whether a warp's accesses are neighbours (blocked) or alternate with the other warps' (raked).
enum class Arrangement { kBlocked, kRaked, kBlockedCRakedS };

struct TileOffset {
  int c, s;
};

DEVICE constexpr int widest_warp_threads_c(int dim_c, int access_c) {
  return dim_c / access_c < kWarpThreads ? dim_c / access_c : kWarpThreads;
}

template <int DimC, int DimS, int AccessC, int WarpCount, Arrangement kArrangement,
          int WarpThreadC = widest_warp_threads_c(DimC, AccessC)>
struct ThreadMapV2 {
  static_assert(DimC % AccessC == 0, "an access must not straddle the tile's edge");
  static_assert(kWarpThreads % WarpThreadC == 0, "a warp must be a whole rectangle of threads");

  static constexpr int kDimC = DimC, kDimS = DimS, kAccessC = AccessC, kWarpCount = WarpCount;
  static constexpr int kWarpThreadC = WarpThreadC, kWarpThreadS = kWarpThreads / WarpThreadC;

  // What one access of a whole warp covers, and how many of those the tile needs.
  static constexpr int kWarpAccessC = kWarpThreadC * kAccessC, kWarpAccessS = kWarpThreadS;
  static constexpr int kWarpIterC = ceil_div(kDimC, kWarpAccessC);
  static constexpr int kWarpIterS = ceil_div(kDimS, kWarpAccessS);

  static constexpr int kWarpS = kWarpCount < kWarpIterS ? kWarpCount : kWarpIterS;
  static constexpr int kWarpC = kWarpCount / kWarpS;
  static_assert(kWarpC * kWarpS == kWarpCount, "the warps must form a whole rectangle");

  static constexpr int kIterC = ceil_div(kWarpIterC, kWarpC), kIterS = ceil_div(kWarpIterS, kWarpS);
  static constexpr int kFootprintC = kWarpAccessC * kIterC, kFootprintS = kWarpAccessS * kIterS;

  static constexpr bool kRakedC = kArrangement == Arrangement::kRaked;
  static constexpr bool kRakedS = kArrangement != Arrangement::kBlocked;
  static constexpr int kDeltaC = kWarpAccessC * (kRakedC ? kWarpC : 1);
  static constexpr int kDeltaS = kWarpAccessS * (kRakedS ? kWarpS : 1);

  // Whether every access lies inside the tile.
  static constexpr bool kAlignedC = kFootprintC * kWarpC == kDimC;
  static constexpr bool kAlignedS = kFootprintS * kWarpS == kDimS;

  // A thread's first access. Access (i, j) lies i·kDeltaC and j·kDeltaS further on.
  static DEVICE TileOffset get_offset(u32 warp, u32 lane) {
    return {int(warp % kWarpC * (kRakedC ? kWarpAccessC : kFootprintC) +
                lane % kWarpThreadC * kAccessC),
            int(warp / kWarpC * (kRakedS ? kWarpAccessS : kFootprintS) + lane / kWarpThreadC)};
  }
  static DEVICE TileOffset get_offset() {
    return get_offset(threadIdx.x / kWarpThreads, threadIdx.x % kWarpThreads);
  }

  // Costs nothing in an aligned map.
  static DEVICE bool contains(int c, int s) {
    return (kAlignedC || c < kDimC) && (kAlignedS || s < kDimS);
  }
};

// The first version: blocked, and ragged along C only where a thread makes one access there.
template <int DimC, int DimS, int AccessC, int WarpCount,
          int WarpThreadC = widest_warp_threads_c(DimC, AccessC)>
struct ThreadMap : ThreadMapV2<DimC, DimS, AccessC, WarpCount, Arrangement::kBlocked, WarpThreadC> {
  static_assert(DimC % ThreadMap::kWarpAccessC == 0 || ThreadMap::kIterC == 1,
                "several accesses along C must fill it exactly");
};

// Four fp32 sums an access, raked so that the block as a whole writes neighbouring lines.
template <int DimC, int DimS, int WarpCount>
using EpilogueThreadMap = ThreadMapV2<DimC, DimS, 4, WarpCount, Arrangement::kRaked>;
