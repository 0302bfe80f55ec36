// A quantised weight whose codes lie in plain rows, as ONNX files have them.
//
// For outer products, words of codes are transposed before they are unpacked, so that costs little
// for each code.
#pragma once

#include "terms.h"
#include "weights.h"

namespace opgraft {

// `Sizes` lists a `CodeRows` of declarations/linear/packing.py. The kernel says what the lanes of
// the terms are: runs, words or output channels.
template <class Sizes, class Zero, class Scale>
struct CodeRows {
  static constexpr int64_t kBits = Sizes::kAt[0], kSign = Sizes::kAt[1], kRun = Sizes::kAt[2];
  static constexpr int64_t kStart = Sizes::kAt[3], kPitch = Sizes::kAt[4];
  static constexpr int64_t kRows = Sizes::kAt[5], kCols = Sizes::kAt[6];
  static constexpr int64_t kScaleBytes = Sizes::kAt[7];
  // Negative unless one whole number is the zero point of all codes.
  static constexpr int64_t kZero = Sizes::kAt[8], kRise = Sizes::kAt[9];
  static constexpr int kPerWord = 32 / kBits, kPlanes = 8 / kBits;
  static constexpr uint32_t kLargest = (1u << kBits) - 1;
  const uint8_t* data;
  const void* scale_data;
  Zero zero;
  Scale scale;
  // So that it is passed in memory, as a `Quantised` is.
  ~CodeRows() {}

  OPGRAFT_INLINE const uint8_t* at(int64_t row, int64_t k) const {
    return data + kStart + row * kPitch + uint64_t(k) / kPlanes;
  }

  // Signed codes are raised by `kSign`. Past so many `bytes` it holds any code.
  OPGRAFT_INLINE Words load(int64_t row, int64_t k, int64_t bytes) const {
    return first_bytes<Words>(at(row, k), bytes) ^ uint32_t(0xffffffffu / kLargest * kSign);
  }

  // One code of each byte.
  static OPGRAFT_INLINE Words plane(Words codes, int which) {
    return codes >> which * kBits & 0x01010101u * kLargest;
  }

  // Lane c of vector i is word i from the input channel `k` on, of the output `channel + c`. Rows
  // past the end repeat the last one.
  OPGRAFT_INLINE void words(int64_t channel, int64_t k, Floats (&square)[kLanes]) const {
    constexpr int64_t kBytes = ceil_div(kCols * kBits, 8);
    const int64_t byte = k / kPlanes;
    auto read = [&](int64_t count) OPGRAFT_LAMBDA {
      OPGRAFT_UNROLL for (int c = 0; c < kLanes; ++c)
        square[c] = (Floats)load(row(channel + c), k, count);
    };
    if (byte + int64_t(sizeof(Words)) <= kBytes) read(sizeof(Words));
    else read(kBytes - byte);
    transpose(square);
  }

  // The same for a term, with a vector for each run.
  template <class Term>
  static OPGRAFT_INLINE void terms(const Term& term, int64_t channel, int64_t k,
                                   Floats (&square)[kLanes]) {
    const int64_t runs = min(ceil_div(kCols - k, kRun), kLanes);
    _Pragma("GCC unroll 1") for (int c = 0; c < kLanes; ++c)
      square[c] = term(row(channel + c), k, runs);
    transpose(square);
  }

  static OPGRAFT_INLINE int64_t row(int64_t channel) {
    return kRows % kStrip ? min(channel, kRows - 1) : channel;
  }

  // For `BlockPanels`. It fills `strip` up to a whole word.
  OPGRAFT_APART void stage(int64_t k, int64_t size_k, int64_t channel, Floats (*strip)[2]) const {
    const CodeRows own = *this;
    for (int v = 0; v < 2; ++v, channel += kLanes) {
      Floats codes[kLanes], scales[kLanes], zeros[kLanes];
      for (uint64_t i = 0; i < uint64_t(size_k); i += kPerWord) {
        if (i % (kLanes * kRun) == 0) {
          terms(own.scale, channel, k + i, scales);
          if constexpr (kZero < 0) terms(own.zero, channel, k + i, zeros);
        }
        if (i % (kLanes * kPerWord) == 0) own.words(channel, k + i, codes);
        const Words word = (Words)codes[i / kPerWord % kLanes];
        const Floats factor = scales[i / kRun % kLanes];
        const Floats centre = kZero < 0 ? zeros[i / kRun % kLanes] + float(kRise) : splat(kZero);
        OPGRAFT_UNROLL for (int at = 0; at < kPerWord; ++at)
          strip[i + at][v] = (value_of<int32>(word >> at * kBits & kLargest) - centre) * factor;
      }
    }
    fetch_scales(k, size_k, channel);
  }

  // The rows of the next strip are one run of memory, and this is an equal share of it.
  Ahead ahead(int64_t k, int64_t, int64_t channel) const {
    constexpr int64_t kEach = kStrip * kPitch / kCols;
    return {uintptr_t(data) + kStart + (channel + kStrip) * kPitch + k * kStrip * kPitch / kCols,
            kEach};
  }

  OPGRAFT_INLINE void fetch_scales(int64_t k, int64_t size_k, int64_t channel) const {
    constexpr int64_t kAll = kStrip * kScaleBytes;
    for (int64_t byte = k * kAll / kCols; byte < (k + size_k) * kAll / kCols; byte += 64)
      prefetch<kSecondLevel>(scale_data, channel * kScaleBytes + byte);
  }
};

template <class Sizes, class Codes, class Scales, class Zero, class Scale>
OPGRAFT_INLINE auto code_rows(Codes codes, Scales scales, Zero zero, Scale scale) {
  return CodeRows<Sizes, Zero, Scale>{(const uint8_t*)codes.data, scales.data, zero, scale};
}

}  // namespace opgraft
