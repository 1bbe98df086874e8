// Fills the ring with one tile's operands, from whichever sources the problem needs.
#pragma once
#include "hopper/ring.cuh"
#include "hopper/scale_source.cuh"
#include "hopper/sources.cuh"
#include "ptx/control.cuh"

using DenseWeightSource = Either<kCopiesWeights, CopiedWeights, WeightBoxes>;
using WeightSource = Either<kInt4, WeightBlobs, DenseWeightSource>;
using TokenSource = Either<kCopiesTokens, CopiedTokens, TokenBoxes>;
using ScaleSource = Either<kFp8, Fp8Scales, Source>;

DEVICE void prefetch_maps(const TensorMap& token_map, const TensorMap& weight_map) {
  if (!kInt4 && !kCopiesWeights) ptx::prefetch_map(weight_map);
  if (!kCopiesTokens) ptx::prefetch_map(token_map);
}

// Under PDL, the first warpgroup sends a block's first weights on their way to L2 while the
// previous kernel ends. Other launches must not: these lines outlive the evict-first ones, so a
// race would find them still in L2, and favour whichever spec has the most blocks.
DEVICE void prefetch_weights(const GemmArgs& args, const Tile& tile, KRange steps) {
  if (kGrouped || !args.starts_early) return;
  constexpr u32 kLineBytes = 256, kLines = (64 << 10) / kLineBytes;
  constexpr u32 kRuns = kInt4 ? kTileN / kStripRows : kTileN;  // Each is contiguous along k.
  constexpr u32 kRunStepBytes = kStageWeightBytes / kRuns;
  const u32 run_bytes = kInt4 ? Blob::offset(1, 0, args.k) : args.k * (kBits<kTypeB> / 8);
  const u32 end = min(run_bytes, steps.end * kRunStepBytes);
  const auto weights = args.weights(0);
#pragma unroll 1
  for (u32 line = threadIdx.x; line < kLines; line += kWarpgroupThreads) {
    const u32 row = tile.column + line % kRuns * (kTileN / kRuns);
    const u32 offset = steps.begin * kRunStepBytes + line / kRuns * kLineBytes;
    if (row >= args.n || offset + sizeof(u32) > end) continue;
    const char* run =
        kInt4 ? weights.base.ptr + u64(row / kStripRows) * run_bytes : weights.row(row);
    ptx::prefetch_256_bytes(run + offset, Ring::spare_words() + threadIdx.x * sizeof(u32));
  }
}

// All `kLoaderThreads` make one of these for each tile.
class Loader {
 public:
  DEVICE Loader(const TensorMap& token_map, const TensorMap& weight_map, const GemmArgs& args,
                const Tile& tile)
      : weights_(weight_map, args, tile),
        tokens_(token_map, args, tile),
        scales_(token_map, args, tile),
        copies_(loader_thread() < copying_threads(args)) {}

  // Each of these reports to a stage's barrier, and so does the thread that drives TMA.
  static DEVICE u32 copying_threads(const GemmArgs& args) {
    return kFp8 ? Fp8Scales::copying_threads(args) : kCopyThreads;
  }

  DEVICE void load(Ring& ring, KRange steps) const {
    const int bytes =
        weights_.requested_bytes() + tokens_.requested_bytes() + scales_.requested_bytes();
    const bool drives_tma = warp_index() % 4 == kLoaderThreads / kWarpThreads - 1;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, ring.advance()) {
      ring.wait_until_empty();
      if ((kCopyThreads == 0 || drives_tma) && ptx::elect_one()) {
        ptx::arrive_expecting(ring.full_barrier(), bytes);
        weights_.request(ring.weights(), step, ring.full_barrier());
        tokens_.request(ring.tokens(), step, ring.full_barrier());
        scales_.request(ring.scales(), step, ring.full_barrier());
      }
      if (copies_) {
        weights_.copy(ring.weights(), step);
        tokens_.copy(ring.tokens(), step);
        scales_.copy(ring.scales(), step);
        ptx::arrive_after_copies(ring.full_barrier());
      }
      if (kCopyThreads > 0) __syncwarp();  // A lane that fell a lap behind would wait for ever.
    }
  }

  // A thread's copies, and the arrivals that follow them, must not outlive it.
  static DEVICE void finish() {
    if constexpr (kCopyThreads > 0) {
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    }
  }

 private:
  WeightSource weights_;
  TokenSource tokens_;
  ScaleSource scales_;
  bool copies_;
};
