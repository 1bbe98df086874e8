// The portable GEMM, for sm_80 and later: cp.async, ldmatrix and mma.sync.
// A block computes one part of k for one tile of D.
#include "portable/assignment.cuh"
#include "portable/mainloop.cuh"
#include "portable/output.cuh"
#include "ptx/control.cuh"

#if PACKING
#include "portable/blob_weights.cuh"
using Weights = BlobWeights;
#elif WEIGHT_BITS == 16
using Weights = HalfWeights;
#elif BLOCK_SCALED
#include "portable/byte_weights.cuh"
using Weights = BlockScaledWeights;
#else
#include "portable/byte_weights.cuh"
using Weights = ByteWeights;
#endif

static_assert(Mainloop<Weights>::kStageBytes == STAGE_BYTES, "must match portable.py");
static_assert(TileWriter::kSharedBytes <= kStages * STAGE_BYTES);

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    portable(const __grid_constant__ GemmArgs args) {
  ptx::wait_for_previous_kernel();

  const Assignment own = assign_block(args.split_k);
  Tile tile;
  if (!TileScheduler<kTileM, kTileN>(args).locate(own.tile_index, tile)) return;

  // The counter is read ahead of the first copies and claimed behind them, so they never wait.
  const ArrivalCounter counter(args, own.slot);
  const bool claims = kSplitsK && own.parts > 1 && threadIdx.x == 0;
  const u64 seen = claims ? counter.peek() : 0;

  Sums sums = {};
  const KRange steps = split_range(ceil_div(args.k, kTileK), own.parts, own.part);
  Mainloop<Weights>(args, tile, steps).accumulate(sums, [&] {
    if (claims) counter.claim(seen);
  });

  if (own.parts > 1 && !gather_parts(args, own, sums)) return;
  TileWriter(args, tile).write(sums);
}
