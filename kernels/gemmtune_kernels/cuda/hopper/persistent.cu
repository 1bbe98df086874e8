// Many tokens on Hopper, where the time goes into the tensor cores.
//
// One block stays on each SM and works through a queue of tiles. One warpgroup loads, running
// ahead into the next tile, and gives its registers to those that multiply. These either share
// each tile (cooperative), or form two teams that take tiles in turn, so that one team's epilogue
// hides behind the other's wgmmas (ping-pong).
#include "hopper/loader.cuh"
#include "hopper/mainloop.cuh"
#include "hopper/row_scales.cuh"
#include "hopper/staged_store.cuh"
#include "hopper/tile_queue.cuh"

constexpr int kTeams = TEAMS;
constexpr int kMathWarps = kTeams * kTileWarps;
constexpr int kMathThreads = kMathWarps * kWarpThreads;
constexpr int kThreads = kMathThreads + kWarpgroupThreads;

constexpr int kLoaderRegisters = LOADER_REGISTERS, kMathRegisters = MATH_REGISTERS;
constexpr int kStages = STAGES;
constexpr int kStagingBytes = STAGING_BYTES;  // Zero where D does not suit TMA.
static_assert(Ring::kBarrierAreaBytes + kStagingBytes + kStages * kStageBytes <= SHARED_BYTES,
              "must match hopper_persistent.py");

constexpr int kFirstTurnBarrier = 1;

// Only launches without groups split k, and their loaders leave the last warp idle.
constexpr int kClaimingWarp = kThreads / kWarpThreads - 1;
static_assert(kGrouped || kLoaderThreads < kWarpgroupThreads);

DEVICE void load_tiles(const OperandMaps& maps, const GemmArgs& args, TileQueue queue,
                       WorkItem item) {
  Ring ring(kStages, kStagingBytes);
  int first_unopened = Loader(maps, args, item.tile).start(ring, item.steps, args);
  do {
    Loader(maps, args, item.tile).load(ring, item.steps, first_unopened);
    first_unopened = 0;
  } while (queue.pop(item));
  Loader::finish();
  if (kMulticastBlocks > 1) ring.drain();
}

DEVICE void multiply_tiles(const TensorMap& out_map, const GemmArgs& args, TileQueue queue,
                           WorkItem item, u32 warp) {
  const u32 team = warp / kTileWarps, tile_warp = warp % kTileWarps, warpgroup = tile_warp / 4;
  Ring ring(kStages, kStagingBytes);
#if STAGING_BYTES
  constexpr int kBytesPerWarp = kStagingBytes / kMathWarps;
  StagedStore<BOX_ROWS, BOX_COLUMNS, kBytesPerWarp> staged(
      out_map, args, Ring::reserved_area() + warp * kBytesPerWarp);
#endif
  const auto pass_turn = [&] {
    if (kTeams > 1) ptx::named_arrive(kFirstTurnBarrier + 1 - team, kMathThreads);
  };
  if (team == 1) pass_turn();
  const int part = queue.part();

  u32 turn = 0;
  do {
    if (turn++ % kTeams != team) {
      ring.skip(item.steps.size());
      continue;
    }
    if (kTeams > 1) ptx::named_sync(kFirstTurnBarrier + team, kMathThreads);
    const RowScales scales(args, item.tile, warpgroup);
    Sums sums;
    multiply_tile(ring, warpgroup, item.steps.size(), item.tile, sums, pass_turn);
    scales.apply(sums);
    if (!kGrouped && queue.is_part(item)) {
      // Left to itself, the compiler holds the part's addresses in registers from the start.
      if (!gather_parts(args, queue.warp_part(ptx::opaque(part), tile_warp), sums)) continue;
    }

    const Tile& tile = item.tile;
    const Epilogue epilogue(args, tile, tile.end_row);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int offset = (warpgroup * kStrips + strip) * kStripRows + warp % 4 * 16;
      const int row = ptx::opaque(tile.row + (kTransposed ? 0 : offset));
      const int column = ptx::opaque(tile.column + (kTransposed ? offset : 0));
      const Fragment<kTransposed, kMmaN> fragment(epilogue, sums[strip], row, column);
#if STAGING_BYTES
      staged.store(fragment, tile);
#else
      fragment.store();
#endif
    }
  } while (queue.pop(item));
#if STAGING_BYTES
  staged.finish();
#endif
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hopper_persistent(const __grid_constant__ TensorMap token_map,
                      const __grid_constant__ TensorMap last_token_map,
                      const __grid_constant__ TensorMap weight_map,
                      const __grid_constant__ TensorMap out_map,
                      const __grid_constant__ GemmArgs args) {
  const OperandMaps maps = {token_map, last_token_map, weight_map};
  const u32 warp = warp_index();
  if (ptx::elect_one()) {
    if (warp == kMathWarps) prefetch_maps(maps, args.m);
    if (warp == kMathWarps + 1 && kStagingBytes) ptx::prefetch_map(out_map);
    if (warp < kMathWarps) {
      Ring::init_barriers(kStages, Loader::copying_threads(args), warp, kMathWarps);
    } else if (warp == kClaimingWarp && !kGrouped) {
      ptx::init_barrier(Ring::spare_barrier(), kTileWarps);
    }
  }
  if (kMulticastBlocks > 1) ptx::cluster_arrive();

  await_routing(args);
  TileQueue queue(args);
  WorkItem first;
  const bool has_work = queue.pop(first);
  if (kMulticastBlocks > 1) ptx::cluster_wait();
  __syncthreads();
  // Even a launch without work must end after the one before it.
  if (!has_work) return ptx::wait_for_previous_kernel();

  if (warp >= kMathWarps) {
    ptx::shrink_registers<kLoaderRegisters>();
    if (warp < kMathWarps + kLoaderThreads / kWarpThreads) {
      load_tiles(maps, args, queue, first);
    } else if (warp == kClaimingWarp && !kGrouped) {
      claim_counters(args, queue);
    }
  } else {
    ptx::grow_registers<kMathRegisters>();
    Loader::await_start(warp);
    multiply_tiles(out_map, args, queue, first, warp);
  }
}
