// A handful of tokens, as close to a plain read of the weights as a GEMM can be.
//
// There is no pipeline to set up and no other block to meet. A block takes a few weight rows
// through all of k, its warps interleaved along it, and loads them straight into mma fragments.
// A thread's 16 bytes are not the k that the instruction expects of it, but a dot product does
// not mind, as long as the tokens are permuted alike.
#include "fragment.cuh"
#include "ptx/control.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "scheduler.cuh"

constexpr int kTileM = TILE_M, kTileN = TILE_N, kWarps = WARPS;
constexpr int kDepth = DEPTH;  // Steps that each warp keeps in flight.

constexpr int kTokenOctets = kTileM / 8, kWeightOctets = kTileN / 8;
constexpr int kPatches = kTokenOctets * kWeightOctets / 2;  // Of 16 weight rows by 8 tokens.
constexpr int kChunkK = 8, kLoadK = 4 * kChunkK, kLoadsPerStep = 2;
constexpr int kStepK = kLoadsPerStep * kLoadK;

using Chunk = Vector<u32, 4>;
using Quad = Vector<float, 4>;

// Lane 4g + q reads row g of each octet of rows, at chunk q of each load.
template <int kOctets, bool kReadOnce>
struct Rows {
  using Step = Chunk[kLoadsPerStep][kOctets];
  const char* starts[kOctets];
  bool present[kOctets];

  template <Element kElement>
  DEVICE Rows(const MatrixData<kElement>& matrix, int first_row, int end_row) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int row = first_row + 8 * i + threadIdx.x % kWarpThreads / 4;
      present[i] = row < end_row;
      starts[i] = matrix.row(min(row, end_row - 1));
    }
  }

  DEVICE void load(Step& step, int k, int k_end) const {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
#pragma unroll
      for (int j = 0; j < kLoadsPerStep; ++j) {
        const char* source = starts[i] + 2 * (k + j * kLoadK);
        step[j][i] = {};
        if (!present[i] || k + j * kLoadK >= k_end) continue;
        step[j][i] = kReadOnce ? ptx::load_streaming(source) : *reinterpret_cast<const Chunk*>(source);
      }
    }
  }
};
using Weights = Rows<kWeightOctets, true>;
using Tokens = Rows<kTokenOctets, false>;

DEVICE void multiply(Quad (&sums)[kPatches], const Weights::Step& w, const Tokens::Step& x) {
#pragma unroll
  for (int i = 0; i < 2 * kLoadsPerStep; ++i) {
    const int j = i / 2, word = i % 2 * 2;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const Chunk& upper = w[j][patch / kTokenOctets * 2];
      const Chunk& lower = w[j][patch / kTokenOctets * 2 + 1];
      const Chunk& tokens = x[j][patch % kTokenOctets];
      const u32 a[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
      ptx::mma<kTypeA>(sums[patch].values, a, tokens[word], tokens[word + 1]);
    }
  }
}

DEVICE Quad& partial_sums(int warp, int patch) {
  const int index = (warp * kPatches + patch) * kWarpThreads + threadIdx.x % kWarpThreads;
  return ptx::shared<Quad>(ptx::shared_base() + index * sizeof(Quad));
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpThreads, MIN_RESIDENT_BLOCKS)
    streaming(const __grid_constant__ GemmArgs args) {
  ptx::let_next_kernel_start();
  const bool weights_are_settled = args.starts_early && !kGrouped;
  if (!weights_are_settled) ptx::wait_for_previous_kernel();
  Tile tile;
  if (!TileScheduler<kTileM, kTileN>(args).locate(blockIdx.x, tile)) return;

  constexpr int kRoundK = kWarps * kStepK;
  const int warp = threadIdx.x / kWarpThreads;
  const int first_k = warp * kStepK + threadIdx.x % 4 * kChunkK;
  const Weights weights(args.weights(tile.group), tile.column, args.n);
  Weights::Step w[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) weights.load(w[i], first_k + i * kRoundK, args.k);

  if (weights_are_settled) ptx::wait_for_previous_kernel();
  const Tokens tokens(args.tokens(tile.group), tile.row, tile.group_rows);
  Tokens::Step x[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) tokens.load(x[i], first_k + i * kRoundK, args.k);

  Quad sums[kPatches] = {};
#pragma unroll 1
  for (int round_k = 0; round_k < args.k; round_k += kDepth * kRoundK) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      multiply(sums, w[i], x[i]);
      const int next_k = round_k + first_k + (kDepth + i) * kRoundK;
      weights.load(w[i], next_k, args.k);
      tokens.load(x[i], next_k, args.k);
    }
  }

#pragma unroll
  for (int patch = 0; patch < kPatches; ++patch) partial_sums(warp, patch) = sums[patch];
  __syncthreads();
  const Epilogue epilogue(args, tile.group, tile.group_rows);
  for (int patch = warp; patch < kPatches; patch += kWarps) {
    float total[4] = {};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const Quad part = partial_sums(other, patch);
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += part[i];
    }
    const int row = tile.row + patch % kTokenOctets * 8;
    const int column = tile.column + patch / kTokenOctets * 16;
    Fragment<true, 8>(epilogue, total, row, column).store();
  }
}
