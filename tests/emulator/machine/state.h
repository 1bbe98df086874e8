// The state of the cluster that is running.
#pragma once
#include <setjmp.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

namespace machine {

constexpr u8 kPoison = 0xFF;  // A NaN in every floating-point type.

// Lets `count` threads through at a time.
struct Barrier {
  int arrived = 0, count = 0;
  u32 generation = 0;

  void release() {
    arrived = 0;
    ++generation;
  }
};

struct Mbarrier {
  int arrivals, pending_arrivals, pending_bytes = 0;
  u32 parity = 0;
  int waiters = 0;
};

// Operations that a thread commits in groups, and later waits for, oldest first.
template <class Operation>
struct CommitQueue {
  std::vector<Operation> operations;
  std::vector<size_t> group_ends;

  void commit() { group_ends.push_back(operations.size()); }

  // Removes and returns all but the newest groups, and what is not committed.
  std::vector<Operation> retire(size_t groups_left_pending) {
    if (group_ends.size() <= groups_left_pending) return {};
    const size_t end = group_ends.end()[-1 - groups_left_pending];
    group_ends.erase(group_ends.begin(), group_ends.end() - groups_left_pending);
    return take(end);
  }

  std::vector<Operation> take(size_t count) {
    std::vector<Operation> taken(operations.begin(), operations.begin() + count);
    operations.erase(operations.begin(), operations.begin() + count);
    for (size_t& end : group_ends) end -= std::min(end, count);
    return taken;
  }
};

struct SmallCopy {
  u8* target;
  int bytes;
  u8 data[16];
};

struct Block;

struct Thread {
  Block* block;
  int index;
  jmp_buf context;
  bool exited = false;

  // The thread sleeps while the word that it watches keeps the value that it saw.
  const u32* watched = nullptr;
  u32 seen = 0;

  u32 meeting_mask = 0, meetings = 0;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;

  bool arrived_in_cluster = false;
  u32 cluster_generation = 0;

  CommitQueue<SmallCopy> copies;
  CommitQueue<std::function<void()>> stores;
  CommitQueue<Wgmma> wgmmas;
  bool wgmma_fenced = false;

  int lane() const { return index % kWarpThreads; }
  bool runnable() const { return !exited && !(watched && *watched == seen); }
};

struct Warp {
  u32 live_lanes = 0, waiting_lanes = 0;
};

struct Block {
  int rank, live_threads;
  Thread* threads;
  std::vector<Warp> warps;
  u8* shared;
  std::map<SharedAddress, Mbarrier> mbarriers;
  Barrier named[16], warpgroups[8];
};

// Something in flight, which counts on an mbarrier when it lands.
struct Transfer {
  SharedAddress barrier;
  std::function<void()> land;
};

struct Cluster {
  int index, live_threads;
  std::vector<Block> blocks;
  Barrier barrier;
  std::deque<Transfer> transfers;
  std::vector<SharedAddress> remote_arrivals;
};

extern Cluster cluster;
extern Thread* self;

// `what` names the wait in the report of a deadlock.
void sleep_while(const u32& word, u32 value, const char* what, SharedAddress barrier = 0);
// Lets other warps run first, so that they can act at once on what this thread has released.
void give_way();

Block& block_of(SharedAddress address);
u8* any_shared(SharedAddress address, int bytes, int alignment);

Mbarrier& mbarrier_at(SharedAddress barrier);
void count_on(SharedAddress barrier, int arrivals, int landed_bytes);
void leave_barriers();
// Lands as little as may wake a thread. False if nothing is in flight.
bool land_something();

// TMA and wgmma both swizzle the bits of the address, wherever the tile begins.
inline SharedAddress swizzled(SharedAddress address, int span_bytes) {
  return span_bytes ? address ^ (address >> 3 & (span_bytes - 16)) : address;
}

}  // namespace machine
