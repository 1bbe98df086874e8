// Runs each thread as a fiber, owns shared memory, and reports faults and deadlocks.
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <ctime>

#include "state.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

Cluster cluster;
Thread* self;

namespace {

constexpr int kMaxCluster = 8, kMaxThreads = kMaxCluster * 1024;
constexpr int kStackBytes = 65 * 1024;  // No power of two, which would alias in the caches.
constexpr int kTimeLimitSeconds = 300;

// As on Hopper, an address holds its block's rank, and the first kilobyte is reserved.
constexpr int kRankShift = 24, kSharedStart = 1024;
constexpr u32 kOffsetMask = (1 << kRankShift) - 1;

alignas(16) char stacks[kMaxThreads][kStackBytes];
alignas(1024) u8 shared_memory[kMaxCluster][256 * 1024];

Launch launch;
time_t deadline;
std::vector<Thread> threads;
jmp_buf scheduler_context, abandon_context;
bool gave_way, deadlocked;
std::string failure, latest_wait;

std::string vformat(const char* pattern, va_list arguments) {
  char text[512];
  vsnprintf(text, sizeof text, pattern, arguments);
  return text;
}

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  const std::string text = vformat(pattern, arguments);
  va_end(arguments);
  return text;
}

// The kernel's frames, as offsets that the launcher turns into source lines.
std::string call_stack() {
  void* frames[32];
  Dl_info kernel, frame;
  dladdr(reinterpret_cast<void*>(launch.kernel), &kernel);
  std::string offsets;
  for (int i = 0, count = backtrace(frames, 32); i < count; ++i) {
    if (!dladdr(frames[i], &frame) || frame.dli_fbase != kernel.dli_fbase) continue;
    // A return address may already belong to the next line.
    offsets += format(" %llx", u64(frames[i]) - 1 - u64(frame.dli_fbase));
  }
  return "{" + offsets + "}";
}

int block_index(const Thread& thread) {
  return cluster.index * launch.cluster + thread.block->rank;
}

// Unlike swapcontext, these make no system call.
__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}
void suspend() { jump(self->context, scheduler_context); }

void resume(Thread& thread) {
  self = &thread;
  threadIdx.x = thread.index;
  blockIdx.x = block_index(thread);
  jump(scheduler_context, thread.context);
  self = nullptr;
}

// A fiber plays the same thread in each cluster in turn.
void fiber_main() {
  for (;;) {
    suspend();
    launch.kernel(launch.parameters);
    if (!self->stores.operations.empty()) fail("exit while a TMA store is in flight");
    if (!self->wgmmas.operations.empty()) fail("exit while a wgmma is in flight");
    self->exited = true;
    leave_barriers();
  }
}

__attribute__((noinline)) void start_fiber(Thread& thread, char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  self = &thread;
  if (!_setjmp(scheduler_context)) setcontext(&context);
  self = nullptr;
}

void start_cluster(int index) {
  cluster = {.index = index, .live_threads = int(threads.size())};
  cluster.blocks.resize(launch.cluster);
  for (int rank = 0; rank < launch.cluster; ++rank) {
    Block& block = cluster.blocks[rank];
    block = {rank, launch.threads, &threads[rank * launch.threads]};
    block.warps.resize(ceil_div(launch.threads, kWarpThreads));
    block.shared = shared_memory[rank];
    std::memset(block.shared + kSharedStart, kPoison, launch.shared_bytes);
    for (int i = 0; i < launch.threads; ++i) {
      Thread& thread = block.threads[i];
      thread.block = &block;
      thread.index = i;
      thread.exited = thread.arrived_in_cluster = thread.wgmma_fenced = false;
      thread.copies = {};
      block.warps[i / kWarpThreads].live_lanes |= 1u << thread.lane();
    }
  }
}

// Runs a warp until it can get no further, or gives way. False if it could not run at all.
bool run_warp(Thread* lanes, int count) {
  gave_way = false;
  for (bool ran = false;; ran = true) {
    bool woke = false;
    for (Thread* thread = lanes; thread < lanes + count; ++thread) {
      if (!thread->runnable()) continue;
      resume(*thread);
      woke = true;
    }
    if (!woke || gave_way) return ran || woke;
  }
}

[[noreturn]] void report_deadlock() {
  deadlocked = true;
  std::vector<std::string> waits;
  for (Thread& thread : threads) {
    latest_wait = "exited";
    if (!thread.exited) resume(thread);
    waits.push_back(format("block %d: ", block_index(thread)) + latest_wait);
  }
  failure = "deadlock";
  for (size_t first = 0, last = 0; first < waits.size(); first = ++last) {
    while (last + 1 < waits.size() && waits[last + 1] == waits[first]) ++last;
    failure += format("\n  threads %d-%d of ", threads[first].index, threads[last].index);
    failure += waits[first];
  }
  _longjmp(abandon_context, 1);
}

bool run_each_warp(Block& block) {
  if (time(nullptr) > deadline) fail("still running after %d seconds", kTimeLimitSeconds);
  bool ran = false;
  for (int first = 0; first < launch.threads; first += kWarpThreads) {
    ran |= run_warp(block.threads + first, std::min(kWarpThreads, launch.threads - first));
  }
  return ran;
}

// Each block gets as far ahead of the next as it can.
void run_cluster() {
  while (cluster.live_threads) {
    bool ran = false;
    for (Block& block : cluster.blocks) {
      while (run_each_warp(block)) ran = true;
    }
    if (!ran && !land_something()) report_deadlock();
  }
  while (land_something()) continue;  // Refused, since every block has exited.
}

void run_grid() {
  deadline = time(nullptr) + kTimeLimitSeconds;
  blockDim = {u32(launch.threads), 1, 1};
  gridDim = {u32(launch.blocks), 1, 1};
  deadlocked = false;
  threads.assign(launch.cluster * launch.threads, {});
  for (size_t i = 0; i < threads.size(); ++i) start_fiber(threads[i], stacks[i]);
  for (int index = 0; index < launch.blocks / launch.cluster; ++index) {
    start_cluster(index);
    run_cluster();
  }
}

// While it lives, a bad access or division fails the launch instead of ending the process.
class FaultTrap {
 public:
  FaultTrap() {
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
      fail("%s at %p", strsignal(signal), info->si_addr);
    };
    for (int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
      sigaction(signal, &action, &saved_[signal]);
    }
  }
  ~FaultTrap() {
    for (auto& [signal, action] : saved_) sigaction(signal, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> saved_;
};

}  // namespace

const char* run(const Launch& requested) {
  launch = requested;
  const FaultTrap trap;
  if (_setjmp(abandon_context)) return failure.c_str();
  run_grid();
  return nullptr;
}

void fail(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  failure = vformat(pattern, arguments);
  va_end(arguments);
  if (self) {
    failure += format("\n  thread %d of block %d ", self->index, block_index(*self)) + call_stack();
  }
  self = nullptr;
  _longjmp(abandon_context, 1);
}

void sleep_while(const u32& word, u32 value, const char* what, SharedAddress barrier) {
  if (word != value) return;
  self->watched = &word;
  self->seen = value;
  suspend();
  self->watched = nullptr;
  if (!deadlocked) return;
  latest_wait = what;
  if (barrier) {
    const Mbarrier& state = mbarrier_at(barrier);
    latest_wait += format(" at shared + %d (parity %u lacks %d of %d arrivals and %d bytes)",
                          barrier - shared_base(), value, state.pending_arrivals, state.arrivals,
                          state.pending_bytes);
  }
  latest_wait += " " + call_stack();
  suspend();
}

void give_way() {
  gave_way = true;
  suspend();
}

int cluster_rank() { return self->block->rank; }
SharedAddress shared_base() { return in_block(kSharedStart, cluster_rank()); }

SharedAddress in_block(SharedAddress address, int rank) {
  if (rank < 0 || rank >= launch.cluster) fail("the cluster has no block %d", rank);
  return rank << kRankShift | (address & kOffsetMask);
}

Block& block_of(SharedAddress address) {
  const int rank = address >> kRankShift;
  if (rank >= launch.cluster) fail("%#x is no shared address", address);
  if (!cluster.blocks[rank].live_threads) {
    fail("an access to shared + %d may land after block %d of cluster %d has exited",
         (address & kOffsetMask) - kSharedStart, rank, cluster.index);
  }
  return cluster.blocks[rank];
}

u8* any_shared(SharedAddress address, int bytes, int alignment) {
  const int offset = int(address & kOffsetMask) - kSharedStart;
  if (offset < 0 || offset + bytes > launch.shared_bytes) {
    fail("%d bytes at shared + %d lie outside the block's %d", bytes, offset, launch.shared_bytes);
  }
  if (offset & (alignment - 1)) fail("shared + %d is not aligned to %d bytes", offset, alignment);
  return block_of(address).shared + kSharedStart + offset;
}

u8* own_shared(SharedAddress address, int bytes, int alignment) {
  if (&block_of(address) != self->block) fail("%#x is not in this block's shared memory", address);
  return any_shared(address, bytes, alignment);
}

}  // namespace machine

extern "C" void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  machine::fail("misaligned access at %p", address);
}
extern "C" void __ubsan_handle_out_of_bounds(void*, long index) {
  machine::fail("index %d is outside its array", int(index));
}
