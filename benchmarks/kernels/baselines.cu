// The two kernels that the baselines need and PyTorch lacks.

// Reads `count` vectors and does nothing with them. The write keeps the loads alive.
extern "C" __global__ void plain_read(const uint4* data, long long count, unsigned* sink) {
  const long long step = static_cast<long long>(gridDim.x) * blockDim.x;
  unsigned digest = 0;
#pragma unroll 8
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
    const uint4 vector = __ldcs(data + i);
    digest ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (digest == 0xdeadbeefu) *sink = digest;
}

__device__ float gated(unsigned gate_bits, unsigned up_bits) {
  const float gate = __uint_as_float(gate_bits);
  return __fdividef(gate, 1.0f + __expf(-gate)) * __uint_as_float(up_bits);
}

// Each argument, like the result, holds two bf16.
__device__ unsigned gated_pair(unsigned gate, unsigned up) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
      : "=r"(pair)
      : "f"(gated(gate & 0xffff0000u, up & 0xffff0000u)), "f"(gated(gate << 16, up << 16)));
  return pair;
}

// silu(gate) * up, where vectors of eight bf16 alternate between gate and up.
extern "C" __global__ void gated_silu(const uint4* both, long long count, uint4* out) {
  const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint4 gate = both[2 * i], up = both[2 * i + 1];
  out[i] = {gated_pair(gate.x, up.x), gated_pair(gate.y, up.y), gated_pair(gate.z, up.z),
            gated_pair(gate.w, up.w)};
}
