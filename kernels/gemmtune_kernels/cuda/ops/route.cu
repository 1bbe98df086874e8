// A stable counting sort of the tokens' choices by expert, in one launch.
//
// Blocks never talk to each other. Each counts all the choices for itself, which costs less than
// a second launch would, and then places only its own span of them. A block has at least as many
// threads as there are groups, and thread g looks after group g.
#include "choices.cuh"
#include "ptx/control.cuh"
#include "ptx/memory.cuh"
#include "running_sum.cuh"

struct RouteArgs : Choices {
  int *offsets, *indices;
  int choices_per_block;
};

// Shared memory. `_route_shared_bytes` in routing.py gives its size.
struct Tallies {
  SharedAddress base;
  int groups;

  DEVICE int& warp_total(int warp) const { return word(warp); }
  // A group's choices before this block's span; later, the row where its next choice goes.
  DEVICE int& cursor(int group) const { return word(kWarpThreads + group); }
  DEVICE int& from_span_on(int group) const { return word(kWarpThreads + groups + group); }
  // Among the choices being placed.
  DEVICE u8& in_warp(int warp, int group) const {
    return ptx::shared<u8>(base + 4 * (kWarpThreads + 2 * groups) + warp * groups + group);
  }

  DEVICE int& word(int index) const { return ptx::shared<int>(base + 4 * index); }
};

DEVICE void count_choices(const RouteArgs& args, const Tallies& tallies, int span_start) {
  constexpr int kLoadsInFlight = 8;
  for (int first = threadIdx.x; first < args.total; first += kLoadsInFlight * blockDim.x) {
    int groups[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) groups[i] = args.id(first + i * blockDim.x);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) groups[i] = args.group_of(groups[i]);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (groups[i] == kElsewhere) continue;
      const bool is_earlier = first + i * blockDim.x < span_start;
      atomicAdd(is_earlier ? &tallies.cursor(groups[i]) : &tallies.from_span_on(groups[i]), 1);
    }
  }
}

// Turns the counts into offsets and cursors. Returns the number of rows that stay here.
DEVICE int lay_out_groups(const RouteArgs& args, const Tallies& tallies) {
  const int group = threadIdx.x, warp = group / kWarpThreads, lane = group % kWarpThreads;
  const bool has_group = group < args.groups;
  const int rows = has_group ? tallies.cursor(group) + tallies.from_span_on(group) : 0;
  const int end_in_warp = warp_running_sum(rows);
  if (lane == kWarpThreads - 1) tallies.warp_total(warp) = end_in_warp;
  __syncthreads();

  const int warp_rows = lane * kWarpThreads < blockDim.x ? tallies.warp_total(lane) : 0;
  const int warp_end = warp_running_sum(warp_rows);
  const int start = __shfl_sync(~0u, warp_end - warp_rows, warp) + end_in_warp - rows;
  const int all_rows = __shfl_sync(~0u, warp_end, kWarpThreads - 1);
  if (has_group) tallies.cursor(group) += start;
  if (has_group && blockIdx.x == 0) args.offsets[group] = start;
  if (group == 0 && blockIdx.x == 0) args.offsets[args.groups] = all_rows;
  return all_rows;
}

// Places one choice a thread, in the order of the threads.
DEVICE void place_choices(const RouteArgs& args, const Tallies& tallies, int choice, int all_rows) {
  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
  const int group = args.group_of(args.id(choice));
  const u32 peers = __match_any_sync(~0u, group);
  const int earlier_peers = __popc(peers & ((1u << lane) - 1));
  const bool leads = group != kElsewhere && earlier_peers == 0;
  if (leads) tallies.in_warp(warp, group) = __popc(peers);
  __syncthreads();

  int row = kElsewhere;
  if (group != kElsewhere) {
    row = tallies.cursor(group) + earlier_peers;
    for (int earlier = 0; earlier < warp; ++earlier) row += tallies.in_warp(earlier, group);
    args.indices[row] = choice / args.top_k;
  }
  if (choice < args.total) {
    args.positions[choice] = row;
    if (choice >= all_rows) args.indices[choice] = 0;  // Rows of no group still name a real token.
  }
  __syncthreads();

  if (leads) {
    atomicAdd(&tallies.cursor(group), __popc(peers));
    tallies.in_warp(warp, group) = 0;
  }
  __syncwarp();
}

extern "C" __global__ __launch_bounds__(1024) void route(const __grid_constant__ RouteArgs args) {
  const Tallies tallies = {ptx::shared_base(), args.groups};
  const int warps = blockDim.x / kWarpThreads;
  const int words = kWarpThreads + 2 * args.groups + ceil_div(warps * args.groups, 4);
  for (int i = threadIdx.x; i < words; i += blockDim.x) tallies.word(i) = 0;
  const int span_start = blockIdx.x * args.choices_per_block;
  const int span_end = min(span_start + args.choices_per_block, args.total);
  ptx::wait_for_previous_kernel();
  __syncthreads();

  count_choices(args, tallies, span_start);
  __syncthreads();
  const int all_rows = lay_out_groups(args, tallies);
  for (int first = span_start; first < span_end; first += blockDim.x) {
    place_choices(args, tallies, first + threadIdx.x, all_rows);
  }
}

// For a few choices it is quicker to compare each with all. A choice's row is the number of keys
// below its own, and a group's offset the number below its first. One thread counts for each.
extern "C" __global__ __launch_bounds__(1024) void route_few(
    const __grid_constant__ RouteArgs args) {
  const int own = threadIdx.x, places = blockDim.x, offset_index = own - args.total;
  ptx::wait_for_previous_kernel();
  const int group = args.group_of(args.id(own));
  const int key = (group == kElsewhere ? args.groups : group) * places + own;
  ptx::shared<int>(ptx::shared_base() + 4 * own) = key;
  __syncthreads();

  // The keys after the last choice's are the highest, so a few too many do no harm.
  const int bound = own < args.total ? key : offset_index * places;
  int below = 0;
#pragma unroll 2
  for (int first = 0; first < args.total; first += 4) {
    const auto keys = ptx::shared<Vector<int, 4>>(ptx::shared_base() + 4 * first);
#pragma unroll
    for (int i = 0; i < 4; ++i) below += keys[i] < bound;
  }

  if (own < args.total) {
    args.positions[own] = group == kElsewhere ? kElsewhere : below;
    args.indices[below] = group == kElsewhere ? 0 : own / args.top_k;
  } else if (offset_index <= args.groups) {
    args.offsets[offset_index] = below;
  }
}
