// Few tokens on Hopper, where the time goes into reading the weights.
//
// The weights are wgmma's first operand, so a tile can be 8 tokens wide. To keep every SM reading,
// k is split over the blocks of a cluster, and over teams of warpgroups that take turns at the
// ring. One block makes one tile, and several blocks may share an SM. A launch lasts a few
// microseconds, so every instruction before the first load and after the last one counts.
#include "hopper/inbox.cuh"
#include "hopper/loader.cuh"
#include "hopper/mainloop.cuh"
#include "hopper/row_scales.cuh"
#include "hopper/timeline.cuh"

constexpr int kSplitK = SPLIT_K, kTeams = TEAMS;
constexpr bool kClustered = kSplitK > 1, kSplit = kSplitK * kTeams > 1;
constexpr int kMathWarps = kTeams * kTileWarps;
constexpr int kMathThreads = kMathWarps * kWarpThreads;
constexpr int kThreads = kMathThreads + kLoaderThreads;

// A large inbox reuses the ring, at the price of waiting until every block has finished with it.
constexpr int kReservedBytes = RESERVED_BYTES;
constexpr bool kInboxReusesRing = kReservedBytes == 0;
static_assert(kTransposed && kMulticastBlocks == 1 && (kTeams == 1 || !kInboxReusesRing));

constexpr int kInboxBytes = Inbox<kSplitK, kTeams>::kBytes;
static_assert(kInboxBytes == INBOX_BYTES && kThreads == THREADS, "must match hopper_small.py");
static_assert(kInboxReusesRing || kInboxBytes <= kReservedBytes);

enum NamedBarrier { kBarriersReady = 1, kLocalPartsSent };

DEVICE bool find_tile(const GemmArgs& args, u32 warp, Tile& tile) {
  await_routing(args);
  if (!sorts(args)) return Scheduler(args).locate(blockIdx.x / kSplitK, tile);
  const ChoiceSorter sorter(args);
  const bool has_tile = sorter.locate(blockIdx.x / kSplitK, tile);
  if (warp == 1 && args.choices.positions) sorter.publish();
  return has_tile;
}

extern "C" __global__ void __launch_bounds__(kThreads, MIN_RESIDENT_BLOCKS)
    hopper_small(const __grid_constant__ TensorMap token_map,
                 const __grid_constant__ TensorMap last_token_map,
                 const __grid_constant__ TensorMap weight_map,
                 const __grid_constant__ GemmArgs args) {
  const OperandMaps maps = {token_map, last_token_map, weight_map};
  const u32 warp = warp_index(), rank = blockIdx.x % kSplitK;
  timeline::mark(timeline::kEntry);
  if (warp == kMathWarps && ptx::elect_one()) prefetch_maps(maps, args.m);

  // The barriers need no tile, so they are set up while the routing is awaited.
  const Inbox<kSplitK, kTeams> inbox(rank);
  if (warp < kMathWarps && ptx::elect_one()) {
    if (kClustered && warp == kMathWarps - 1) inbox.init_barrier();
    Ring::init_barriers(args.stages, Loader::copying_threads(args), warp, kMathWarps);
  }

  Tile tile;
  // Even a launch without work must end after the one before it.
  if (!find_tile(args, warp, tile)) return ptx::wait_for_previous_kernel();
  const KRange steps = split_range(ceil_div(args.k, kTileK), kSplitK, rank);

  if (warp >= kMathWarps) {
    Ring ring(args.stages, kReservedBytes);
    const Loader loader(maps, args, tile);
    ptx::named_sync(kBarriersReady, kThreads);
    if (kClustered && !kInboxReusesRing) ptx::cluster_arrive();
    loader.load(ring, steps, loader.start(ring, steps, args));
    Loader::finish();
    timeline::mark_last_byte(Ring(args.stages, kReservedBytes), steps.size());
    // No sooner than needed, since under compute-sanitizer an arrival waits for all the others.
    if (kClustered && kInboxReusesRing) ptx::cluster_arrive();
    if (kClustered) ptx::cluster_wait();
    return;
  }

  ptx::named_sync(kBarriersReady, kThreads);
  if (kClustered && !kInboxReusesRing) ptx::cluster_arrive();
  Loader::await_start(warp);

  const u32 team = warp / kTileWarps, warpgroup = warp % kTileWarps / 4;
  const Epilogue epilogue(args, tile, tile.end_row);
  Ring ring(args.stages, kReservedBytes, team, kTeams);
  const RowScales scales(args, tile, warpgroup);
  timeline::mark_first_byte(ring);
  Sums sums;
  multiply_tile(ring, warpgroup, ceil_div(steps.size() - team, kTeams), tile, sums, [] {});
  scales.apply(sums);
  timeline::mark(timeline::kSummed);

  if (kClustered && kInboxReusesRing) ptx::cluster_arrive();
  if (kClustered) ptx::cluster_wait();
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const u32 column = (warpgroup * kStrips + strip) * kStripRows + warp % 4 * 16;
    if constexpr (kSplit) {
      inbox.send(sums[strip], column, team);
    } else {
      Fragment<true, kMmaN>(epilogue, sums[strip], tile.row, tile.column + column).store();
    }
  }
  if constexpr (kSplit) {
    ptx::named_sync(kLocalPartsSent, kMathThreads);
    inbox.add_and_store(epilogue, tile, warp, kMathWarps);
  }
  timeline::mark(timeline::kExit);
}
