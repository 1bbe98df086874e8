// A model of cuda/ptx/mbarrier.cuh.
#pragma once
#include "machine.h"

namespace ptx {

using machine::arrive_after_copies;

inline void init_barrier(SharedAddress barrier, int arrivals) {
  machine::mbarrier_init(barrier, arrivals);
}
inline void publish_barriers() {}

inline void arrive(SharedAddress barrier) { machine::mbarrier_arrive(barrier, 0); }
inline void arrive_remote(SharedAddress barrier) { machine::mbarrier_arrive_remote(barrier); }
inline void arrive_expecting(SharedAddress barrier, int bytes) {
  machine::mbarrier_arrive(barrier, bytes);
}

inline bool has_ended(SharedAddress barrier, u32 parity) {
  return machine::mbarrier_test(barrier, parity);
}
inline void wait(SharedAddress barrier, u32 parity) { machine::mbarrier_wait(barrier, parity); }

}  // namespace ptx
