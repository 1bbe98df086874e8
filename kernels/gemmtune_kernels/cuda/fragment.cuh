// The epilogue on one warp's accumulators, as the tensor cores leave them: 16 rows of the first
// operand by `kWidth` of the second. Outputs come in 8×8 blocks, of which a thread holds two.
#pragma once
#include "epilogue.cuh"

template <bool kWeightsFirst, int kWidth>
class Fragment {
 public:
  static constexpr int kBlocks = kWidth / 8 * (kGated ? 1 : 2);

  // `row` and `column` are the token and the weight row of the fragment's corner.
  DEVICE Fragment(const Epilogue& epilogue, const float (&sums)[kWidth / 2], int row, int column)
      : epilogue_(epilogue), sums_(sums), row_(row), column_(column) {}

  DEVICE int row() const { return row_; }
  DEVICE int out_column() const { return Epilogue::out_column(column_); }

  // A block's corner, from the fragment's.
  static DEVICE int block_row(int block) {
    return kWeightsFirst ? second_offset(block) : first_offset(block);
  }
  static DEVICE int block_out_column(int block) {
    return Epilogue::out_column(block_column(block));
  }

  DEVICE void outputs(int block, float (&values)[2]) const {
    constexpr int kUpDistance = kWeightsFirst ? 2 : 4;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int i = first_sum(block) + j;
      const int row = row_ + block_row(block) + lane_row(j);
      const int column = column_ + block_column(block) + lane_column(j);
      const auto channel = epilogue_.channel(column);
      if constexpr (kGated) {
        const auto up = epilogue_.channel(column + kGateInterleave);
        values[j] = epilogue_.apply(sums_[i], channel, sums_[i + kUpDistance], up, row);
      } else {
        values[j] = epilogue_.apply(sums_[i], channel, row);
      }
    }
  }

  // Straight from registers to D, which is row-major.
  DEVICE void store() const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float values[2];
      outputs(block, values);
      const int row = row_ + block_row(block) + lane_row(0);
      const int column = out_column() + block_out_column(block) + lane_column(0);
      if constexpr (kWeightsFirst) {
        epilogue_.store<1>(row, column, {values[0]});
        epilogue_.store<1>(row + 1, column, {values[1]});
      } else {
        epilogue_.store(row, column, values);
      }
    }
  }

 private:
  // A gated block skips the accumulators of its up half.
  static DEVICE int first_sum(int block) {
    if (!kGated) return 2 * block;
    return kWeightsFirst ? 4 * block : block / 2 * 8 + block % 2 * 2;
  }
  static DEVICE int first_offset(int block) { return first_sum(block) / 2 % 2 * 8; }
  static DEVICE int second_offset(int block) { return first_sum(block) / 4 * 8; }
  static DEVICE int block_column(int block) {
    return kWeightsFirst ? first_offset(block) : second_offset(block);
  }

  static DEVICE int lane_first() { return threadIdx.x % kWarpThreads / 4; }
  static DEVICE int lane_second(int j) { return threadIdx.x % 4 * 2 + j; }
  static DEVICE int lane_row(int j) { return kWeightsFirst ? lane_second(j) : lane_first(); }
  static DEVICE int lane_column(int j) { return kWeightsFirst ? lane_first() : lane_second(j); }

  const Epilogue& epilogue_;
  const float (&sums_)[kWidth / 2];
  int row_, column_;
};
