// Many tokens on Hopper, where the time goes into the tensor cores.
//
// One block stays on each SM and works through a queue of tiles. One warpgroup loads, running
// ahead into the next tile, and gives its registers to those that multiply. These either share
// each tile (cooperative), or form two teams that take tiles in turn, so that one team's epilogue
// hides behind the other's wgmmas (ping-pong).
#include "hopper/loader.cuh"
#include "hopper/mainloop.cuh"
#include "hopper/staged_store.cuh"
#include "hopper/tile_queue.cuh"

constexpr int kTeams = TEAMS;
constexpr int kMathWarps = kTeams * kTileWarps;
constexpr int kMathThreads = kMathWarps * kWarpThreads;
constexpr int kThreads = kMathThreads + kWarpgroupThreads;

// A block starts with 65536 / kThreads registers a thread, rounded down, and may only trade those.
constexpr int kLoaderRegisters = kCopiesRows || kFp8 ? 56 : 40;
constexpr int kBlockRegisters = 65536 / kThreads / 8 * 8 * kThreads;
constexpr int kMathRegisters =
    (kBlockRegisters - kLoaderRegisters * kWarpgroupThreads) / kMathThreads / 8 * 8;

constexpr int kStagingBytes = STAGING_BYTES;  // Zero where D does not suit TMA.
constexpr int kFirstTurnBarrier = 1;

DEVICE void load_tiles(const Loader& loader, const GemmArgs& args) {
  Ring ring(args.stages, kStagingBytes);
  WorkItem item;
  if (!kGrouped && args.starts_early && TileQueue(args).pop(item)) {
    loader.prefetch_weights(item.tile, item.steps);
  }
  ptx::wait_for_previous_kernel();
  for (TileQueue queue(args); queue.pop(item);) loader.load(ring, item.tile, item.steps);
  loader.finish();
  if (kMulticastBlocks > 1) ring.drain();
}

DEVICE void multiply_tiles(const TensorMap& out_map, const GemmArgs& args, int warp) {
  const int team = warp / kTileWarps, tile_warp = warp % kTileWarps, warpgroup = tile_warp / 4;
  Ring ring(args.stages, kStagingBytes);
#if STAGING_BYTES
  constexpr int kBytesPerWarp = kStagingBytes / kMathWarps;
  StagedStore<BOX_ROWS, BOX_COLUMNS, kBytesPerWarp> staged(
      out_map, args, Ring::reserved_area() + warp * kBytesPerWarp);
#endif
  const auto pass_turn = [&] {
    if (kTeams > 1) ptx::named_arrive(kFirstTurnBarrier + 1 - team, kMathThreads);
  };
  if (team == 1) pass_turn();
  ptx::wait_for_previous_kernel();

  TileQueue queue(args);
  WorkItem item;
  for (int turn = 0; queue.pop(item); ++turn) {
    if (turn % kTeams != team) {
      ring.skip(item.steps.size());
      continue;
    }
    if (kTeams > 1) ptx::named_sync(kFirstTurnBarrier + team, kMathThreads);
    Sums sums;
    multiply(ring, warpgroup, item.steps.size(), sums, pass_turn);
    if (!kGrouped && item.parts > 1 && !gather_parts(args, item, tile_warp, sums)) continue;

    const Tile& tile = item.tile;
    const Epilogue epilogue(args, tile.group, tile.group_rows);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int offset = (warpgroup * kStrips + strip) * kStripRows + warp % 4 * 16;
      const Fragment<kTransposed, kMmaN> fragment(epilogue, sums[strip],
                                                  tile.row + (kTransposed ? 0 : offset),
                                                  tile.column + (kTransposed ? offset : 0));
#if STAGING_BYTES
      staged.store(fragment, tile);
#else
      fragment.store();
#endif
    }
  }
#if STAGING_BYTES
  staged.finish();
#endif
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hopper_persistent(const __grid_constant__ TensorMap token_map,
                      const __grid_constant__ TensorMap weight_map,
                      const __grid_constant__ TensorMap out_map,
                      const __grid_constant__ GemmArgs args) {
  const int warp = warp_index();
  const Loader loader(token_map, weight_map, args);
  if (threadIdx.x == kMathThreads) loader.prefetch_maps();
  if (threadIdx.x == 0 && kStagingBytes) ptx::prefetch_map(out_map);
  if (warp == kMathWarps) Ring(args.stages, kStagingBytes).init_barriers();
  __syncthreads();
  if (kMulticastBlocks > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
  ptx::let_next_kernel_start();

  if (warp >= kMathWarps) {
    ptx::shrink_registers<kLoaderRegisters>();
    if (warp < kMathWarps + kLoaderThreads / kWarpThreads) load_tiles(loader, args);
  } else {
    ptx::grow_registers<kMathRegisters>();
    multiply_tiles(out_map, args, warp);
  }
}
