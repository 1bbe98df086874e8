// A model of cuda/ptx/cluster.cuh.
#pragma once
#include "machine.h"

namespace ptx {

using machine::cluster_arrive;
using machine::cluster_rank;
using machine::cluster_wait;
using machine::in_block;

inline void send(SharedAddress target, const float* values, SharedAddress barrier) {
  const Vector<float, 4> registers = {values[0], values[1], values[2], values[3]};
  machine::send_bytes(target, &registers, sizeof registers, barrier);
}

}  // namespace ptx
