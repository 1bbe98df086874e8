// Quantises a tile's 16-bit tokens into the ring, to the same bits as `ops/quantise.cu` gives.
//
// The warps that multiply do it, for a lap of the ring at a time, while the loader fills that lap
// with weights. A crew of eight lanes converts one token's share of a slab. With fewer tokens than
// crews, several crews are peers, and take a token's slabs in turn.
#pragma once
#include "hopper/choice_sorter.cuh"
#include "hopper/mainloop.cuh"
#include "quantising.cuh"

template <int kTeams>
class TokenQuantiser {
  using Scale = quantising::Scale<kTypeA>;
  using Halves = Vector<u16, quantising::kRun>;
  static constexpr int kCrewLanes = quantising::kRunsPerBlock;
  static constexpr int kTeamThreads = kTileWarps * kWarpThreads, kCrews = kTeamThreads / kCrewLanes;
  static constexpr int kLoadsInFlight = LOADS_IN_FLIGHT;
  static_assert(kTileM <= kCrews && kTeams * kCrews <= kWarpThreads && kSlabK == kFp8Block);

 public:
  // Each team has a named barrier of its own.
  DEVICE TokenQuantiser(const GemmArgs& args, const Tile& tile, u32 team, int first_barrier)
      : args_(args), team_(team), barrier_(first_barrier + team) {
    const int rows = min(kTileM, tile.end_row - tile.row);
    peers_ = kCrews >> (32 - __clz(rows - 1));
    peer_ = crew() & (peers_ - 1);
    row_ = crew() >> (__ffs(peers_) - 1);
    k_ = row_ < rows ? args.k : 0;
    const char* row = tokens_of<kTypeD>(args, tile).row(tile.row + min(row_, rows - 1));
    source_ = reinterpret_cast<const u16*>(row);
  }

  // As `multiply`, for this team's share of `steps`. Scales for whole tokens are applied too.
  DEVICE void multiply(Ring& ring, int warpgroup, KRange steps, Sums& sums) {
    if constexpr (!kBlockScaled) find_token_scale();
    clear(sums);
    const u32 lap = u32(args_.stages) / kTeams;
    int left = ceil_div(steps.size() - team_, kTeams), step = steps.begin + team_;
    // The short lap comes first. As the last, it would be quantised while no weights were coming.
    int turns = (left - 1) % lap + 1;
#pragma unroll 1
    while (true) {
      fill(ring, step, turns);
      ptx::fence_for_async_reads();
      meet();
      multiply_single_buffered(ring, warpgroup, turns, sums);
      if ((left -= turns) == 0) break;
      step += turns * kTeams, turns = lap;
      meet();
    }
    if constexpr (!kBlockScaled) apply_token_scales(sums);
  }

 private:
  static DEVICE u32 crew() { return threadIdx.x % kTeamThreads / kCrewLanes; }
  static DEVICE u32 crew_lane() { return threadIdx.x % kCrewLanes; }
  DEVICE float* crew_magnitudes() const { return Ring::spare_list<float>(1) + team_ * kCrews; }
  DEVICE float* token_scales() const { return Ring::spare_list<float>(2) + team_ * kCrews; }
  DEVICE void meet() const { ptx::named_sync(barrier_, kTeamThreads); }

  // Zeros past the end of the row.
  DEVICE Halves load(int slab_start) const {
    const int column = slab_start + crew_lane() * quantising::kRun;
    return column < k_ ? load_run<quantising::kRun>(source_ + column) : Halves{};
  }

  DEVICE Scale crew_scale(float own_magnitude) const {
    return Scale::of(quantising::largest_among_lanes<kCrewLanes>(own_magnitude), args_.u.ptr,
                     args_.quantising == Quantising::kToPowersOfTwo);
  }

  // A dynamic scale depends on all of k, and not only on this block's part.
  DEVICE void find_token_scale() {
    float magnitude = quantising::kLeastMagnitude;
    if (!args_.u.ptr) {
#pragma unroll 1
      for (int first = peer_; first * kSlabK < k_; first += kLoadsInFlight * peers_) {
        Halves runs[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) runs[i] = load((first + i * peers_) * kSlabK);
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          magnitude = quantising::largest_magnitude(widened<kTypeD>(runs[i]), magnitude);
        }
      }
      magnitude = quantising::largest_among_lanes<kCrewLanes>(magnitude);
      if (crew_lane() == 0) crew_magnitudes()[crew()] = magnitude;
      meet();
#pragma unroll 1
      for (int peer = crew_lane(); peer < peers_; peer += kCrewLanes) {
        magnitude = fmaxf(magnitude, crew_magnitudes()[row_ * peers_ + peer]);
      }
    }
    token_scale_ = crew_scale(magnitude);
    if (peer_ == 0 && crew_lane() == 0) token_scales()[row_] = token_scale_.value;
  }

  DEVICE void fill(const Ring& ring, int first_step, int turns) const {
    const u32 slabs = turns * kSlabs;
#pragma unroll 1
    for (u32 first = 0; first < slabs; first += kLoadsInFlight * peers_) {
      Halves runs[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const u32 slab = first + i * peers_ + peer_, step = first_step + slab / kSlabs * kTeams;
        runs[i] = load(slab < slabs ? step * kTileK + slab % kSlabs * kSlabK : k_);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight && first + i * peers_ < slabs; ++i) {
        const auto run = widened<kTypeD>(runs[i]);
        const auto scale =
            kBlockScaled ? crew_scale(quantising::largest_magnitude(run)) : token_scale_;
        const u32 slab = first + i * peers_ + peer_;
        if (k_ && slab < slabs) store(ring.ahead(slab / kSlabs), slab % kSlabs, run, scale);
      }
    }
  }

  DEVICE void store(const Ring& stage, int slab, const quantising::Run& run, Scale scale) const {
    const u32 own = swizzled<kSlabRowBytes>(row_ * kSlabRowBytes + crew_lane() * quantising::kRun);
    ptx::shared<quantising::Codes>(stage.tokens() + slab * kTokenSlabBytes + own) = scale.codes(run);
    if (kBlockScaled && crew_lane() == 0) {
      ptx::shared<float>(stage.scales() + slab * kScaleSlabBytes + row_ * 4) = scale.value;
    }
  }

  DEVICE void apply_token_scales(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kStrips * kMmaN / 2; ++i) {
      const int own = i % (kMmaN / 2), token = own / 4 * 8 + lane_index() % 4 * 2 + own % 2;
      sums[i / (kMmaN / 2)][own] *= token_scales()[token];
    }
  }

  const GemmArgs& args_;
  const u16* source_;
  u32 team_;
  int barrier_, row_, peer_, peers_;
  int k_;  // Zero in a crew without a token.
  Scale token_scale_;
};
