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

using Chunk = Vector<u32, 4>;
using Quad = Vector<float, 4>;

// A warp's step is one cache line of each row, and a round is one step of each warp.
constexpr int kLoadBytes = 4 * sizeof(Chunk), kLoadsPerStep = 2;
constexpr int kStepBytes = kLoadsPerStep * kLoadBytes, kStepK = kStepBytes / 2;
constexpr int kRoundBytes = kWarps * kStepBytes;

DEVICE u32 warp_index() { return threadIdx.x / kWarpThreads; }

// Lane 4g + q reads row g of each octet, at chunk q of each load.
// Rows past the end repeat the last one.
template <int kOctets, bool kWeights>
class Rows {
 public:
  using Step = Chunk[kLoadsPerStep][kOctets];

  template <Element kElement>
  DEVICE Rows(const MatrixData<kElement>& matrix, int first_row, int end_row) {
    const u32 offset = warp_index() * kStepBytes + threadIdx.x % 4 * sizeof(Chunk);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int row = min(int(first_row + 8 * i + threadIdx.x % kWarpThreads / 4), end_row - 1);
      next_[i] = matrix.row(kWeights ? stored_row(row, end_row) : row) + offset;
    }
  }

  DEVICE void load(Step& step, int rounds_ahead) const {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
#pragma unroll
      for (int j = 0; j < kLoadsPerStep; ++j) {
        const char* source = next_[i] + rounds_ahead * kRoundBytes + j * kLoadBytes;
        step[j][i] =
            kWeights ? ptx::load_streaming(source) : *reinterpret_cast<const Chunk*>(source);
      }
    }
  }

  DEVICE void advance(int rounds) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) next_[i] += rounds * kRoundBytes;
  }

 private:
  const char* next_[kOctets];
};
using Weights = Rows<kWeightOctets, true>;
using Tokens = Rows<kTokenOctets, false>;

DEVICE void multiply(Quad (&sums)[kWeightOctets], const Tokens::Step& x, const Weights::Step& w) {
#pragma unroll
  for (int i = 0; i < 2 * kLoadsPerStep; ++i) {
    const int j = i / 2, word = i % 2 * 2;
    const Chunk upper = x[j][0], lower = kTokenOctets > 1 ? x[j][kTokenOctets - 1] : Chunk{};
    const u32 a[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
#pragma unroll
    for (int octet = 0; octet < kWeightOctets; ++octet) {
      ptx::mma<kTypeA>(sums[octet].values, a, w[j][octet][word], w[j][octet][word + 1]);
    }
  }
}

static_assert(kWarps * kWeightOctets * kWarpThreads * sizeof(Quad) == SHARED_BYTES,
              "must match streaming.py");

DEVICE Quad& partial_sums(int warp, int octet) {
  const int index = (warp * kWeightOctets + octet) * kWarpThreads + threadIdx.x % kWarpThreads;
  return ptx::shared<Quad>(ptx::shared_base() + index * sizeof(Quad));
}

// Each of the first warps adds up and stores a few columns: a gate's need their up columns too.
DEVICE void add_and_store(const GemmArgs& args, const Tile& tile) {
  constexpr int kOctets = kGated ? 2 : 1;
  const Epilogue epilogue(args, tile, min(tile.group_rows, tile.row + kTileM));
  for (int first = warp_index() * kOctets; first < kWeightOctets; first += kWarps * kOctets) {
    float total[4 * kOctets] = {};
#pragma unroll
    for (int i = 0; i < kWarps * kOctets; ++i) {
      const Quad part = partial_sums(i / kOctets, first + i % kOctets);
#pragma unroll
      for (int j = 0; j < 4; ++j) total[i % kOctets * 4 + j] += part[j];
    }
    Fragment<false, 8 * kOctets>(epilogue, total, tile.row, tile.column + 8 * first).store();
  }
}

extern "C" __global__ void __launch_bounds__(kWarps * kWarpThreads, MIN_RESIDENT_BLOCKS)
    streaming(const __grid_constant__ GemmArgs args) {
  if (kGrouped || !args.runs_ahead()) ptx::wait_for_previous_kernel();
  Tile tile;
  if (!TileScheduler<kTileM, kTileN>(args).locate(blockIdx.x, tile)) return;

  int rounds = ceil_div(args.k / kStepK - warp_index(), kWarps);
  Weights weights(args.weights(tile.group), tile.column, args.n);
  Weights::Step w[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    if (i < rounds) weights.load(w[i], i);
  }

  ptx::wait_for_previous_kernel();
  Tokens tokens(args.tokens(tile), tile.row, tile.group_rows);
  Tokens::Step x[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    if (i < rounds) tokens.load(x[i], i);
  }

  Quad sums[kWeightOctets] = {};
#pragma unroll 1
  for (; rounds > 0; rounds -= kDepth, weights.advance(kDepth), tokens.advance(kDepth)) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i < rounds) multiply(sums, x[i], w[i]);
      if (kDepth + i < rounds) {
        weights.load(w[i], kDepth + i);
        tokens.load(x[i], kDepth + i);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kWeightOctets; ++i) partial_sums(warp_index(), i) = sums[i];
  __syncthreads();
  add_and_store(args, tile);
}
