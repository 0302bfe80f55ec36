// A 1x1 convolution as a matrix product: a row for each pixel, and vectors along the output channels.
#pragma once

#include <atomic>

#include "epilogue.h"

namespace opgraft {

// [out, in] as fp32 panels of `kWidth` output channels: [panel][in][kWidth], padded with zeros.
template <int kWidth, class Weight>
void pack_panel(const Weight& weight, int64_t panel, float* packed) {
  const int64_t inputs = weight.cols();
  for (int c = 0; c < kWidth; ++c) {
    const bool exists = panel * kWidth + c < weight.rows();
    const auto row = weight.row(exists ? panel * kWidth + c : 0);
    for_each_vector(0, inputs, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
      const Floats values = exists ? row.load(0, k, count) : Floats{};
      for (int64_t i = 0; i < count; ++i) packed[(panel * inputs + k + i) * kWidth + c] = values[i];
    });
  }
}

template <int kRows, int kVectors>
void multiply_block(const float* pixels, int64_t pitch, const Floats* panel, int64_t inputs,
                    Floats (&result)[kRows][kVectors]) {
  Floats sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < inputs; ++k, panel += kVectors)
    OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
      OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v)
        sums[r][v] += pixels[r * pitch + k] * panel[v];
  OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
    OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v) result[r][v] = sums[r][v];
}

template <class Config, class X, class Layer, class Out>
Status conv_pixels(const Config& config, X x, Layer layer, Out out) {
  const ParallelFor parallel_for = config.parallel_for;
  constexpr int kRows = Config::register_tokens, kVectors = Config::register_vectors;
  constexpr int kWidth = kVectors * kLanes;
  static_assert(Config::tile_tokens % kRows == 0);
  const int64_t inputs = x.cols(), pixels = out.rows(), panels = ceil_div(out.cols(), kWidth);
  // The pitch is odd so that rows do not all land in the same cache sets.
  const int64_t pitch = ceil_div(inputs, kLanes) | 1;

  const Buffer<Floats> packed(panels * inputs * kVectors);
  if (!packed) return kOutOfMemory;
  const Status packing = for_each_range(parallel_for, panels, 1, [&](int64_t begin, int64_t end) {
    for (; begin < end; ++begin)
      pack_panel<kWidth>(layer.weight, begin, reinterpret_cast<float*>(packed.data()));
  });
  if (packing) return packing;

  auto run_tile = [&](int64_t first, Floats* staged) {
    const int64_t rows = min(Config::tile_tokens, pixels - first);
    // Rows past the end repeat the last one, and are never stored.
    for (int64_t r = 0; r < ceil_div(rows, kRows) * kRows; ++r) {
      const auto pixel = x.row(first + min(r, rows - 1));
      for_each_vector(0, inputs, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
        staged[r * pitch + k / kLanes] = pixel.load(0, k, count);
      });
    }
    for (int64_t panel = 0; panel < panels; ++panel)
      for (int64_t block = 0; block < rows; block += kRows) {
        Floats sums[kRows][kVectors];
        multiply_block(reinterpret_cast<const float*>(staged + block * pitch), pitch * kLanes,
                       packed.data() + panel * inputs * kVectors, inputs, sums);
        const int64_t begin = panel * kWidth, end = min(begin + kWidth, out.cols());
        for (int64_t r = 0; r < min(kRows, rows - block); ++r)
          for_each_vector(begin, end, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
            const int64_t row = first + block + r;
            const Floats values = layer.finish(sums[r][(col - begin) / kLanes], row, col, count);
            out.row(row).store(0, col, count, values);
          });
      }
  };

  std::atomic<bool> out_of_memory = false;
  const int64_t tiles = ceil_div(pixels, Config::tile_tokens);
  const Status status =
      for_each_range(parallel_for, tiles, config.tiles_per_task, [&](int64_t begin, int64_t end) {
        const Buffer<Floats> staged(Config::tile_tokens * pitch);
        if (!staged) out_of_memory = true;
        for (; staged && begin < end; ++begin) run_tile(begin * Config::tile_tokens, staged.data());
      });
  return out_of_memory ? kOutOfMemory : status;
}

}  // namespace opgraft
