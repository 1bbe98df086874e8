// Every way in which threads wait for each other: in a warp, a block, a cluster, or on mbarriers.
#include "state.h"

namespace machine {
namespace {

// An mbarrier's state lives elsewhere. Its bytes hold this, which shows when they are overwritten.
constexpr u64 kMbarrierMark = 0xFFFF'FFFF'FFFF'FFBA;
constexpr int kMaxMbarrierCount = (1 << 20) - 1;

Warp& own_warp() { return self->block->warps[self->index / kWarpThreads]; }
Thread* own_lanes() { return self - self->lane(); }

// Runs a lane's instruction if all that it names have come to the same one, or have exited.
void try_meeting(const Thread& host) {
  Warp& warp = own_warp();
  const u32 present = host.meeting_mask & warp.live_lanes;
  if (present & ~warp.waiting_lanes) return;
  void* operands[kWarpThreads] = {};
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    if (!(present >> lane & 1)) continue;
    const Thread& guest = own_lanes()[lane];
    if (guest.meeting_mask != host.meeting_mask || guest.instruction != host.instruction) return;
    operands[lane] = guest.operands;
  }
  if (host.instruction) host.instruction(operands);
  warp.waiting_lanes &= ~present;
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    if (present >> lane & 1) ++own_lanes()[lane].meetings;
  }
}

bool land_remote_arrivals() {
  const auto barriers = std::move(cluster.remote_arrivals);
  for (SharedAddress barrier : barriers) count_on(barrier, 1, 0);
  return !barriers.empty();
}

void try_block_barrier() {
  Barrier& barrier = self->block->named[0];
  if (barrier.arrived && barrier.arrived == self->block->live_threads) barrier.release();
}

void try_cluster_barrier() {
  if (!cluster.barrier.arrived || cluster.barrier.arrived < cluster.live_threads) return;
  land_remote_arrivals();
  cluster.barrier.release();
}

}  // namespace

void warp_execute(u32 mask, WarpInstruction instruction, void* operands) {
  if (!(mask >> self->lane() & 1)) fail("the mask %#x leaves out the lane that uses it", mask);
  self->meeting_mask = mask;
  self->instruction = instruction;
  self->operands = operands;
  own_warp().waiting_lanes |= 1u << self->lane();
  const u32 meetings = self->meetings;
  try_meeting(*self);
  sleep_while(self->meetings, meetings, "waiting for other lanes");
}

void warp_sync(u32 mask) { warp_execute(mask, nullptr, nullptr); }

u64 shuffle(u32 mask, u64 value, int source_lane) {
  struct Operands {
    u64 value;
    int source_lane;
    u64 result;
  } own = {value, source_lane};
  const auto exchange = [](void* const* lanes) {
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      if (auto* reader = static_cast<Operands*>(lanes[lane])) {
        const auto* source = static_cast<Operands*>(lanes[reader->source_lane]);
        reader->result = source ? source->value : ~0ull;
      }
    }
  };
  warp_execute(mask, exchange, &own);
  return own.result;
}

Vector<u32, kWarpThreads> warp_gather(u32 mask, u32 value) {
  using Values = Vector<u32, kWarpThreads>;
  Values own = {value};
  const auto exchange = [](void* const* lanes) {
    Values all = {};
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      if (lanes[lane]) all[lane] = (*static_cast<Values*>(lanes[lane]))[0];
    }
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      if (lanes[lane]) *static_cast<Values*>(lanes[lane]) = all;
    }
  };
  warp_execute(mask, exchange, &own);
  return own;
}

void block_sync() {
  Barrier& barrier = self->block->named[0];
  const u32 generation = barrier.generation;
  ++barrier.arrived;
  try_block_barrier();
  sleep_while(barrier.generation, generation, "waiting in __syncthreads");
}

// The hardware counts whole warps.
void named_barrier(int index, int threads, bool waits) {
  if (index < 1 || index > 15) fail("named barriers run from 1 to 15, not %d", index);
  if (threads % kWarpThreads) fail("a named barrier counts whole warps, not %d threads", threads);
  warp_sync();
  Barrier& barrier = self->block->named[index];
  if (barrier.arrived && barrier.count != threads) {
    fail("named barrier %d is counting to both %d and %d", index, barrier.count, threads);
  }
  barrier.count = threads;
  const u32 generation = shuffle(~0u, barrier.generation, 0);
  if (self->lane() == 0 && (barrier.arrived += kWarpThreads) == threads) barrier.release();
  if (waits) sleep_while(barrier.generation, generation, "waiting on a named barrier");
}

void cluster_arrive() {
  if (self->arrived_in_cluster) fail("a second arrival on the cluster's barrier without a wait");
  self->arrived_in_cluster = true;
  self->cluster_generation = cluster.barrier.generation;
  ++cluster.barrier.arrived;
  try_cluster_barrier();
}

void cluster_wait() {
  if (!self->arrived_in_cluster) fail("a wait on the cluster's barrier without an arrival");
  sleep_while(cluster.barrier.generation, self->cluster_generation, "waiting for the cluster");
  self->arrived_in_cluster = false;
}

// No one waits for a thread that has exited.
void leave_barriers() {
  Warp& warp = own_warp();
  warp.live_lanes &= ~(1u << self->lane());
  for (int lane = 0; warp.waiting_lanes && lane < kWarpThreads; ++lane) {
    if (warp.waiting_lanes >> lane & 1) try_meeting(own_lanes()[lane]);
  }
  --self->block->live_threads;
  try_block_barrier();
  --cluster.live_threads;
  if (self->arrived_in_cluster && self->cluster_generation == cluster.barrier.generation) {
    --cluster.barrier.arrived;
  }
  try_cluster_barrier();
}

Mbarrier& mbarrier_at(SharedAddress barrier) {
  if (*reinterpret_cast<u64*>(any_shared(barrier, 8, 8)) != kMbarrierMark) {
    fail("the mbarrier at %#x is not initialised, or has been overwritten", barrier);
  }
  return block_of(barrier).mbarriers.at(barrier);
}

void count_on(SharedAddress barrier, int arrivals, int landed_bytes) {
  Mbarrier& state = mbarrier_at(barrier);
  state.pending_arrivals -= arrivals;
  state.pending_bytes -= landed_bytes;
  if (state.pending_arrivals < 0) fail("too many arrivals on the mbarrier at %#x", barrier);
  if (std::abs(state.pending_bytes) > kMaxMbarrierCount) fail("too many bytes for an mbarrier");
  if (state.pending_arrivals == 0 && state.pending_bytes == 0) {
    state.pending_arrivals = state.arrivals;
    state.parity ^= 1;
  }
}

void mbarrier_init(SharedAddress barrier, int arrivals) {
  if (arrivals < 1 || arrivals > kMaxMbarrierCount) fail("an mbarrier cannot count %d", arrivals);
  *reinterpret_cast<u64*>(own_shared(barrier, 8, 8)) = kMbarrierMark;
  self->block->mbarriers[barrier] = {arrivals, arrivals};
}

void mbarrier_arrive(SharedAddress barrier, int expected_bytes) {
  own_shared(barrier, 8, 8);
  count_on(barrier, 1, -expected_bytes);
  give_way();
}

void mbarrier_arrive_remote(SharedAddress barrier) {
  if (&block_of(barrier) == self->block) return mbarrier_arrive(barrier, 0);
  mbarrier_at(barrier);
  cluster.remote_arrivals.push_back(barrier);
}

bool mbarrier_test(SharedAddress barrier, u32 parity) {
  if (parity > 1) fail("a parity is 0 or 1, not %u", parity);
  own_shared(barrier, 8, 8);
  return mbarrier_at(barrier).parity != parity;
}

void mbarrier_wait(SharedAddress barrier, u32 parity) {
  mbarrier_test(barrier, parity);
  Mbarrier& state = mbarrier_at(barrier);
  ++state.waiters;
  sleep_while(state.parity, parity, "waiting on the mbarrier", barrier);
  --state.waiters;
}

// Transfers that someone waits for overtake the rest, so no wait covers more than it must.
bool land_something() {
  if (land_remote_arrivals()) return true;
  auto& transfers = cluster.transfers;
  if (transfers.empty()) return false;
  const auto awaited = std::ranges::find_if(transfers, [](const Transfer& transfer) {
    return mbarrier_at(transfer.barrier).waiters > 0;
  });
  const SharedAddress barrier = (awaited == transfers.end() ? transfers.begin() : awaited)->barrier;
  const Mbarrier& state = mbarrier_at(barrier);
  const u32 parity = state.parity;
  std::erase_if(transfers, [&](const Transfer& transfer) {
    if (transfer.barrier != barrier || state.parity != parity) return false;
    transfer.land();
    return true;
  });
  return true;
}

}  // namespace machine
