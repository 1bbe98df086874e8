// From a tile's sums to D, a band of rows at a time. Each band passes through shared memory, so
// that a warp stores whole lines of D in either order.
#pragma once
#include "epilogue.cuh"
#include "portable/tiling.cuh"
#include "ptx/memory.cuh"
#include "scheduler.cuh"
#include "thread_map.cuh"

class TileWriter {
  // A gated fragment's two halves, gate and up, make one half of outputs.
  static constexpr int kOutHalves = kGated ? 1 : 2;
  static constexpr int kOutColumns = kTileN / 2 * kOutHalves;
  static_assert(kGateInterleave == kFragment / 2);

  using Map = EpilogueThreadMap<kRowMajorD ? kOutColumns : kBandRows,
                                kRowMajorD ? kBandRows : kOutColumns, kWarps>;
  static constexpr int kPitch = Map::kDimC + (kRowMajorD ? 8 : 4);  // Padded for the banks.

 public:
  static constexpr int kSharedBytes = Map::kDimS * kPitch * sizeof(float);

  DEVICE TileWriter(const GemmArgs& args, const Tile& tile)
      : epilogue_(args, tile, tile.group_rows), tile_(tile) {}

  DEVICE void write(const Sums& sums) const {
#pragma unroll
    for (int band = 0; band < kFragmentsM; ++band) {
      const int first_row = tile_.row + band * kBandRows;
      if (first_row >= tile_.group_rows) break;
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kFragmentsN; ++j) {
        stage(sums[band][j], first_row, j * kBandColumns + warp_column());
      }
      __syncthreads();
      store(first_row);
    }
  }

 private:
  static DEVICE SharedAddress staged(int c, int s) {
    return ptx::shared_base() + (s * kPitch + c) * sizeof(float);
  }

  DEVICE void stage(const float (&fragment)[2][4], int first_row, int fragment_column) const {
    const int pair_column = lane_index() % 4 * 2;
    Epilogue::Channel channels[2][2];
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      channels[e / 2][e % 2] =
          epilogue_.channel(tile_.column + fragment_column + e / 2 * 8 + pair_column + e % 2);
    }
#pragma unroll
    for (int pair = 0; pair < 2 * kOutHalves; ++pair) {
      const int half = pair / 2, row = warp_row() + lane_index() / 4 + pair % 2 * 8;
      const int column = fragment_column / 2 * kOutHalves + half * 8 + pair_column;
      Vector<float, 2> outputs;
#pragma unroll
      for (int x = 0; x < 2; ++x) {
        const int e = pair % 2 * 2 + x;
        if constexpr (kGated) {
          outputs[x] = epilogue_.apply(fragment[0][e], channels[0][x], fragment[1][e],
                                       channels[1][x], first_row + row);
        } else {
          outputs[x] = epilogue_.apply(fragment[half][e], channels[half][x], first_row + row);
        }
      }
      if constexpr (kRowMajorD) {
        ptx::shared<Vector<float, 2>>(staged(column, row)) = outputs;
      } else {
        ptx::shared<float>(staged(row, column)) = outputs[0];
        ptx::shared<float>(staged(row, column + 1)) = outputs[1];
      }
    }
  }

  DEVICE void store(int first_row) const {
    const TileOffset start = Map::get_offset();
    const int first_column = Epilogue::out_column(tile_.column);
#pragma unroll 4
    for (int access = 0; access < Map::kIterC * Map::kIterS; ++access) {
      const int c = start.c + access % Map::kIterC * Map::kDeltaC;
      const int s = start.s + access / Map::kIterC * Map::kDeltaS;
      if (!Map::contains(c, s)) continue;
      const auto outputs = ptx::shared<Vector<float, Map::kAccessC>>(staged(c, s));
      epilogue_.store(first_row + (kRowMajorD ? s : c), first_column + (kRowMajorD ? c : s),
                      outputs.values);
    }
  }

  Epilogue epilogue_;
  Tile tile_;
};
