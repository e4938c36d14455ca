// SIMD vectors, by GCC's extension. All arithmetic is in fp32.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using HalfWords = uint16_t __attribute__((vector_size(2 * LANES)));
using Index = int64_t;

// These are named after torch's dtypes. The library is built once for each.
using float32 = float;
struct bfloat16 {
  uint16_t bits;
};
using Scalar = std::conditional_t<IS_BFLOAT16, bfloat16, float32>;

// Fewer elements than this are not worth waking other threads for.
constexpr Index GRAIN = 1 << 15;

inline Index divide_up(Index count, Index size) { return (count + size - 1) / size; }

// Unlike a vector, this array is not zeroed first.
template <class Element>
std::unique_ptr<Element[]> allocate(Index size) {
  return std::unique_ptr<Element[]>(new Element[size]);
}

// Calls body(start, lanes) for each vector of a row. Only the last may have fewer than LANES.
template <class Body>
__attribute__((always_inline)) inline void for_each_vector(Index length, Body body) {
  Index start = 0;
  for (; start + LANES <= length; start += LANES) body(start, LANES);
  if (start < length) body(start, length - start);
}

// Asks the cache for an element that will be used soon. The address need not be valid.
inline void prefetch(const void* element) { __builtin_prefetch(element, 0, 2); }

// The CPU's own prefetcher starts afresh on each page, which leaves a pass over arrays waiting.
template <class... Arrays>
inline void prefetch_ahead(Index i, Arrays... arrays) {
  (prefetch(arrays + i + 2048 / sizeof(Scalar)), ...);
}

// The lanes that are not loaded are 0.
inline Floats load(const float32* from, int lanes) {
  Floats values = {};
  std::memcpy(&values, from, lanes * sizeof *from);
  return values;
}

inline Floats load(const bfloat16* from, int lanes) {
  HalfWords bits = {};
  std::memcpy(&bits, from, lanes * sizeof *from);
#if defined(__AVX512F__)  // GCC 12 would widen the two halves one by one
  return Floats(Words(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#else
  return Floats(__builtin_convertvector(bits, Words) << 16);
#endif
}

inline void store(float32* to, Floats values, int lanes) {
  std::memcpy(to, &values, lanes * sizeof *to);
}

inline void store(bfloat16* to, Floats values, int lanes) {
  Words bits = Words(values);
  Words rounded = bits + 0x7fff + (bits >> 16 & 1);  // to the nearest, and a tie to the even
  HalfWords halves = __builtin_convertvector(rounded >> 16, HalfWords);
  std::memcpy(to, &halves, lanes * sizeof *to);
}

inline Floats broadcast(float value) { return value - Floats{}; }

inline Words number_lanes(uint32_t first) {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words offsets;
  std::memcpy(&offsets, numbers, sizeof offsets);
  return first + offsets;
}

// Keeps the first `lanes` values, and puts `filler` in the others.
inline Floats keep_lanes(Floats values, int lanes, float filler = 0) {
  return number_lanes(0) < uint32_t(lanes) ? values : broadcast(filler);
}

inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Combines the two halves of a vector until one value is left.
template <int lanes = LANES, class Vector, class Combine>
inline float reduce(Vector values, Combine combine) {
  if constexpr (lanes == 2) {
    return combine(values[0], values[1]);
  } else {
    typedef float Half __attribute__((vector_size(2 * lanes)));
    Half halves[2];
    std::memcpy(halves, &values, sizeof values);
    return reduce<lanes / 2>(combine(halves[0], halves[1]), combine);
  }
}

// Transposes a square of vectors, by interleaving its upper and lower half log2(LANES) times.
inline void transpose(Floats (&square)[LANES]) {
  const Words lanes = number_lanes(0), low = lanes / 2 + lanes % 2 * LANES, high = low + LANES / 2;
  for (int round = 1; round < LANES; round *= 2) {
    Floats mixed[LANES];
    for (int i = 0; i < LANES / 2; ++i) {
      mixed[2 * i] = __builtin_shuffle(square[i], square[i + LANES / 2], low);
      mixed[2 * i + 1] = __builtin_shuffle(square[i], square[i + LANES / 2], high);
    }
    for (int i = 0; i < LANES; ++i) square[i] = mixed[i];
  }
}

inline float sum_lanes(Floats values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}

inline float max_lanes(Floats values) {
  return reduce(values, [](auto a, auto b) { return a > b ? a : b; });
}

// Returns e^x for x <= 0, as 2^n e^r with a Taylor series for the small remainder r.
inline Floats exponential(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves n, with the exponent's bias, in the low bits
  Floats biased = x * float(M_LOG2E) + ROUNDER, n = biased - ROUNDER;
  constexpr float LN2_HEAD = 0x1.62ep-1f, LN2_TAIL = M_LN2 - LN2_HEAD;  // n * LN2_HEAD is exact
  Floats r = x - n * LN2_HEAD - n * LN2_TAIL;
  Floats series = broadcast(1.f / 720);
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = series * r + coefficient;
  }
  return x < -87 ? Floats{} : series * Floats(Words(biased) << 23);
}

// A dropout mask is a hash of the seed and each element's number, so backward need not store it.
class DropoutMask {
 public:
  DropoutMask(double probability, uint64_t seed)
      : threshold(probability * UINT32_MAX), scale(1 / (1 - probability)), seed(seed) {}

  // Returns the factors, 0 or 1 / (1 - probability), of the elements from number `first` on.
  Floats operator()(Index first) const {
    if (!threshold) return broadcast(1);
    Words hash = number_lanes(first + seed);
    hash = (hash ^ hash >> 16) * 0x85ebca6b;  // MurmurHash3's finaliser, keyed halfway
    hash = (hash ^ hash >> 13 ^ uint32_t(seed >> 32)) * 0xc2b2ae35;
    hash = (hash ^ hash >> 16) * 0x85ebca6b;
    return hash < threshold ? Floats{} : broadcast(scale);
  }

 private:
  uint32_t threshold;
  float scale;
  uint64_t seed;
};
