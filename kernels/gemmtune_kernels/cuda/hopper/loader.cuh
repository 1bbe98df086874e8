// Fills the ring with one tile's operands, from whichever sources the problem needs.
#pragma once
#include "hopper/ring.cuh"
#include "hopper/scale_source.cuh"
#include "hopper/sources.cuh"
#include "ptx/control.cuh"

using DenseWeightSource = Either<kCopiesWeights, CopiedWeights, WeightBoxes>;
using WeightSource = Either<kInBlobs, WeightBlobs, DenseWeightSource>;
using TokenSource = Either<kCopiesTokens, CopiedTokens, TokenBoxes>;
using ScaleSource = Either<kBlockScaled, BlockScales, Source>;

DEVICE void prefetch_maps(const OperandMaps& maps, int m) {
  if (!kInBlobs && !kCopiesWeights) ptx::prefetch_map(maps.weights);
  if (kCopiesTokens) return;
  if (!kGrouped) ptx::prefetch_map(maps.last_tokens);
  if (kGrouped || m > kTileM / kClusterN) ptx::prefetch_map(maps.tokens);
}

// Returns once the routing may be read.
DEVICE void await_routing(const GemmArgs& args) {
  if (!kGrouped) return;
  if (args.runs_ahead()) {
    ptx::see_earlier_kernels();
  } else {
    ptx::wait_for_previous_kernel();
  }
}

// All `kLoaderThreads` make one of these for each tile.
class Loader {
 public:
  DEVICE Loader(const OperandMaps& maps, const GemmArgs& args, const Tile& tile)
      : weights_(maps, args, tile),
        tokens_(maps, args, tile),
        scales_(maps, args, tile),
        bytes_(weights_.requested_bytes() + tokens_.requested_bytes() + scales_.requested_bytes()),
        drives_tma_(kCopyThreads == 0 || warp_index() % 4 == kLoaderThreads / kWarpThreads - 1),
        copies_(loader_thread() < copying_threads(args)) {}

  // Each of these reports to a stage's barrier, and so does the thread that drives TMA.
  static DEVICE u32 copying_threads(const GemmArgs& args) {
    return kBlockScaled ? BlockScales::copying_threads(args) : kCopyThreads;
  }

  // Asks for weights until the previous kernel has ended, or the ring is full. Any more would
  // hold up the first tokens, which queue behind them. Returns the first step left unopened.
  // There is at least one step. The vote keeps a warp's lanes together.
  DEVICE int start(Ring ring, KRange steps, const GemmArgs& args) const {
    int step = steps.begin;
    if (args.runs_ahead()) {
#pragma unroll 1
      do {
        if (drives_tma_ && ptx::elect_one()) open_stage(ring, step);
        ++step, ring.advance();
      } while (step < steps.end && ring.on_first_lap() &&
               !__ballot_sync(~0u, ptx::has_ended(Ring::start_barrier(), 0)));
    }
    ptx::wait_for_previous_kernel();
    return step;
  }

  // The warps that multiply wait here instead, and tell the loader to stop running ahead.
  static DEVICE void await_start(u32 warp) {
    ptx::wait_for_previous_kernel();
    if (warp == 0 && ptx::elect_one()) ptx::arrive(Ring::start_barrier());
  }

  DEVICE void load(Ring& ring, KRange steps, int first_unopened) const {
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, ring.advance()) {
      ring.wait_until_empty();
      // Hide the election behind a call, and the compiler wraps each request in a loop over lanes.
      if (drives_tma_ && ptx::elect_one()) {
        if (step >= first_unopened) open_stage(ring, step);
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
  // Announces all of a stage's bytes, and asks for the weights among them.
  DEVICE void open_stage(const Ring& ring, int step) const {
    ptx::arrive_expecting(ring.full_barrier(), bytes_);
    weights_.request(ring.weights(), step, ring.full_barrier());
  }

  WeightSource weights_;
  TokenSource tokens_;
  ScaleSource scales_;
  int bytes_;
  bool drives_tma_, copies_;
};
