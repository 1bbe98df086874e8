// Writes 16-bit outputs through shared memory and TMA, so that a warp goes on to its next tile
// while they drain. Each warp has buffers of its own and waits for no other.
#pragma once
#include "fragment.cuh"
#include "hopper/geometry.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"
#include "scheduler.cuh"

template <int kBoxRows, int kBoxColumns, int kBytesPerWarp>
class StagedStore {
 public:
  using WarpFragment = Fragment<kTransposed, kMmaN>;

  DEVICE StagedStore(const TensorMap& map, const GemmArgs& args, SharedAddress buffers)
      : map_(map), args_(args), buffers_(buffers) {}

  DEVICE void store(const WarpFragment& fragment, const Tile& tile) {
#pragma unroll
    for (int first = 0; first < WarpFragment::kBlocks; first += kBlocksPerBox) {
      u32 pairs[kBlocksPerBox];
#pragma unroll
      for (int i = 0; i < kBlocksPerBox; ++i) {
        float values[2];
        fragment.outputs(first + i, values);
        pairs[i] = ptx::pack<kTypeD>(values[0], values[1]);
      }
      const SharedAddress buffer = take_buffer();
#pragma unroll
      for (int i = 0; i < kBlocksPerBox; i += 2) {
        const int block = i + lane_index() / 8 % 2;
        const int row = WarpFragment::block_row(block) + lane_index() % 8;
        const int offset = row * kRowBytes + WarpFragment::block_out_column(block) * 2;
        const SharedAddress target = buffer + swizzled<kRowBytes>(offset);
        ptx::store_matrices<kTransposed>(target, pairs[i], pairs[i + 1]);
      }
      ptx::fence_for_async_reads();
      __syncwarp();
      flush(buffer, tile, fragment.row() + WarpFragment::block_row(first),
            fragment.out_column() + WarpFragment::block_out_column(first));
    }
  }

  // Shared memory must outlive the stores that read it.
  static DEVICE void finish() {
    if (lane_index() == 0) ptx::wait_for_store_reads<0>();
  }

 private:
  static constexpr int kRowBytes = kBoxColumns * 2;
  static constexpr int kBoxBytes = kBoxRows * kRowBytes;
  static constexpr int kBlocksPerBox = kBoxRows * kBoxColumns / 64;
  static constexpr int kBuffers = kBytesPerWarp / kBoxBytes < 16 ? kBytesPerWarp / kBoxBytes : 16;
  static_assert(kBuffers > 0 && kBlocksPerBox % 2 == 0);
  static_assert(WarpFragment::kBlocks % kBlocksPerBox == 0);

  DEVICE SharedAddress take_buffer() {
    if (lane_index() == 0) ptx::wait_for_store_reads<kBuffers - 1>();
    __syncwarp();
    return buffers_ + boxes_stored_++ % kBuffers * kBoxBytes;
  }

  DEVICE void flush(SharedAddress buffer, const Tile& tile, int row, int column) const {
    // TMA clips at the end of D but not of a tile, where it would overwrite the next one's rows.
    if ((kGrouped || kNarrows) && row + kBoxRows > tile.end_row) {
      flush_by_hand(buffer, tile.group_start + row, tile.end_row - row, column);
    } else if (lane_index() == 0) {
      ptx::store_box(map_, column, tile.group_start + row, buffer);
    }
    if (lane_index() == 0) ptx::commit_stores();
  }

  DEVICE void flush_by_hand(SharedAddress buffer, int first_row, int rows, int column) const {
    using Chunk = Vector<u32, 4>;
    const int chunk_column = column + lane_index() * sizeof(Chunk) % kRowBytes / 2;
    if (chunk_column >= (kGated ? args_.n / 2 : args_.n)) return;
#pragma unroll 1
    for (int at = lane_index() * sizeof(Chunk); at < rows * kRowBytes; at += 32 * sizeof(Chunk)) {
      const int row = first_row + at / kRowBytes;
      char* line = args_.d.ptr + row_offset_bytes<kTypeD>(row, args_.d.stride);
      *reinterpret_cast<Chunk*>(line + chunk_column * 2) =
          ptx::shared<Chunk>(buffer + swizzled<kRowBytes>(at));
    }
  }

  const TensorMap& map_;
  const GemmArgs& args_;
  SharedAddress buffers_;
  u32 boxes_stored_ = 0;
};
