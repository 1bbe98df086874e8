// A 16-bit operand in either order: tokens always, and weights that are not quantised.
//
// Every operand is a `TileCopier` that also has `kBytes`, its share of a stage, and `load`, which
// reads the warp's fragments of one slice. Slices are loaded in order.
#pragma once
#include "portable/tile_copier.cuh"
#include "scheduler.cuh"

template <int kExtent, bool kKMajor>
using HalfTile = SwizzledTile<2 * (kKMajor ? kTileK : kExtent), kKMajor ? kExtent : kTileK>;

// `kExtent` is the tile's along m or n, and `kBand` the distance between a warp's fragments there.
template <int kExtent, int kBand, bool kKMajor, int kAlignmentBytes, Lookup kLookup>
class HalfOperand
    : public TileCopier<HalfTile<kExtent, kKMajor>, kKMajor, kAlignmentBytes, kLookup> {
  using Layout = HalfTile<kExtent, kKMajor>;
  using Copier = TileCopier<Layout, kKMajor, kAlignmentBytes, kLookup>;

 public:
  static constexpr int kBytes = Layout::kBytes;

  DEVICE void load(u32 (&fragments)[kExtent / kBand][4], SharedAddress tile, int slice) const {
#pragma unroll
    for (int i = 0; i < kExtent / kBand; ++i) {
      const int outer = i * kBand, k = slice * kFragment;
      const u32 offset = kKMajor ? Layout::move(lane_offset_, 2 * k, outer)
                                 : Layout::move(lane_offset_, 2 * outer, k);
      ptx::load_matrices<!kKMajor>(fragments[i], tile + offset);
    }
  }

 protected:
  // A place in the matrix or the tile. `outer` counts along m or n.
  struct Place {
    int outer, k;
  };

  // `block` is the corner of the 8×8 matrix of which this lane addresses a line.
  template <Element kElement>
  DEVICE HalfOperand(const MatrixData<kElement>& matrix, Place first, Place end, Place block)
      : Copier(matrix, kKMajor ? Window{first.outer, end.outer, 2 * first.k, 2 * end.k}
                               : Window{first.k, end.k, 2 * first.outer, 2 * end.outer}),
        lane_offset_(kKMajor ? Layout::offset(2 * block.k, block.outer + lane_index() % 8)
                             : Layout::offset(2 * block.outer, block.k + lane_index() % 8)) {}

 private:
  u32 lane_offset_;
};

struct Tokens : HalfOperand<kTileM, kBandRows, kRowMajorA, kAlignmentBytesA, kTokenLookup> {
  DEVICE Tokens(const GemmArgs& args, const Tile& tile, int first_step)
      : HalfOperand(args.tokens(tile), {tile.row, first_step * kTileK},
                    {tile.group_rows, args.k},
                    {int(warp_row() + (lane_index() & 8)), int(lane_index() / 16 * 8)}) {}
};

struct HalfWeights
    : HalfOperand<kTileN, kBandColumns, !kRowMajorB, kAlignmentBytesB, kWeightLookup> {
  DEVICE HalfWeights(const GemmArgs& args, const Tile& tile, int first_step)
      : HalfOperand(args.weights(tile.group), {tile.column, first_step * kTileK}, {args.n, args.k},
                    {int(warp_column() + lane_index() / 16 * 8), int(lane_index() & 8)}) {}
};
