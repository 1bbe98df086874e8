// Few tokens on Hopper, where the time goes into reading the weights.
//
// The weights are wgmma's first operand, so a tile can be 8 tokens wide. To keep every SM reading,
// k is split over the blocks of a cluster, and over teams of warpgroups that take turns at the
// ring. One block makes one tile, and several blocks may share an SM.
#include "hopper/inbox.cuh"
#include "hopper/loader.cuh"
#include "hopper/mainloop.cuh"

constexpr int kTeams = TEAMS;
constexpr int kMathWarps = kTeams * kTileWarps;
constexpr int kMathThreads = kMathWarps * kWarpThreads;
constexpr int kThreads = kMathThreads + kLoaderThreads;

// A large inbox reuses the ring, at the price of waiting until every block has finished with it.
constexpr bool kInboxReusesRing = INBOX_REUSES_RING;
static_assert(kTransposed && kMulticastBlocks == 1 && (kTeams == 1 || !kInboxReusesRing));

enum NamedBarrier { kBarriersReady = 1, kLocalPartsSent };

extern "C" __global__ void __launch_bounds__(kThreads, MIN_RESIDENT_BLOCKS)
    hopper_small(const __grid_constant__ TensorMap token_map,
                 const __grid_constant__ TensorMap weight_map,
                 const __grid_constant__ GemmArgs args) {
  const int warp = warp_index();
  const Loader loader(token_map, weight_map, args);
  if (threadIdx.x == kMathThreads) loader.prefetch_maps();
  ptx::let_next_kernel_start();

  if (kGrouped) ptx::wait_for_previous_kernel();  // It may have written the offsets.
  const bool clustered = args.split_k > 1;
  const int rank = clustered ? ptx::cluster_rank() : 0;
  Tile tile;
  TileScheduler<kTileM, kTileN> scheduler(args);
  if (!scheduler.locate(clustered ? ptx::cluster_index() : blockIdx.x, tile)) return;

  const KRange steps = split_range(ceil_div(args.k, kTileK), args.split_k, rank);
  const Inbox<kTeams> inbox(args.split_k, rank);
  const bool whole_sums = inbox.parts() == 1;
  const int reserved_bytes = kInboxReusesRing || whole_sums ? 0 : round_up(inbox.bytes(), 1024);

  if (warp >= kMathWarps) {
    Ring ring(args.stages, reserved_bytes);
    if (warp == kMathWarps) {
      if (lane_index() == 0) inbox.init_barrier();
      ring.init_barriers();
    }
    ptx::named_sync(kBarriersReady, kThreads);
    if (clustered) ptx::cluster_arrive();
    if (!kGrouped && args.starts_early) loader.prefetch_weights(tile, steps);
    ptx::wait_for_previous_kernel();
    loader.load(ring, tile, steps);
    loader.finish();
    if (clustered) ptx::cluster_wait();
    return;
  }

  const int team = warp / kTileWarps, warpgroup = warp % kTileWarps / 4;
  Ring ring(args.stages, reserved_bytes, team, kTeams);
  ptx::named_sync(kBarriersReady, kThreads);
  if (clustered && !kInboxReusesRing) ptx::cluster_arrive();
  ptx::wait_for_previous_kernel();
  const Epilogue epilogue(args, tile.group, tile.group_rows);

  Sums sums;
  multiply(ring, warpgroup, ceil_div(steps.size() - team, kTeams), sums, [] {});

  const int column = warpgroup * kStrips * kStripRows + warp % 4 * 16;
  if (whole_sums) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int strip_column = tile.column + column + strip * kStripRows;
      Fragment<true, kMmaN>(epilogue, sums[strip], tile.row, strip_column).store();
    }
    return;
  }
  if (clustered && kInboxReusesRing) ptx::cluster_arrive();
  if (clustered) ptx::cluster_wait();
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    inbox.send(sums[strip], column + strip * kStripRows, team);
  }
  ptx::named_sync(kLocalPartsSent, kMathThreads);
  inbox.add_and_store(epilogue, tile, warp, kMathWarps);
}
