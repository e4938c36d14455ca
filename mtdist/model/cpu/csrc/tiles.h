// The inner loop of a matrix product, for CPUs with 32 vector registers.
#pragma once

#include "vectors.h"

constexpr int TILE_ROWS = 8, TILE_VECTORS = 3;  // a tile's sums fill 24 of the registers

// Fetches a tile of the result while its sums are computed. The tile to its left has fetched the
// cache line in which each row begins.
inline void prefetch_tile(const Scalar* tile, Index stride) {
  constexpr int LINE = 64 / sizeof(Scalar);
  for (int row = 0; row < TILE_ROWS; ++row) {
    const Scalar* last_of_line = tile + row * stride + LINE - 1;
    for (int i = 0; i < TILE_VECTORS * LANES; i += LINE) prefetch(last_of_line + i);
  }
}

// Starts each row's sums at start(vector), and applies add(sum, row, vector, step) at each step.
// This loop stands alone, since GCC keeps the sums in registers only if nothing else needs them.
template <class Vector, int vectors, class Start, class Add>
__attribute__((noinline)) void sum_tile(Vector (&result)[TILE_ROWS][vectors], Index steps,
                                        Start start, Add add) {
  Vector sums[TILE_ROWS * vectors];
#pragma GCC unroll 24
  for (int i = 0; i < TILE_ROWS * vectors; ++i) sums[i] = start(i % vectors);
  Index step = 0;
  do {
#pragma GCC unroll 24
    for (int i = 0; i < TILE_ROWS * vectors; ++i) {
      sums[i] = add(sums[i], i / vectors, i % vectors, step);
    }
  } while (++step < steps);
#pragma GCC unroll 24
  for (int i = 0; i < TILE_ROWS * vectors; ++i) result[i / vectors][i % vectors] = sums[i];
}
