// A linear layer for decoding in fp32. Unlike a BLAS, it reads its input in place, and applies the
// bias, the activation and the residual while a tile of the result is at hand.
#include "kernels.h"
#include "tiles.h"

#if HAS_DECODING_KERNELS
#include <omp.h>

namespace {

constexpr Index TILE_COLUMNS = TILE_VECTORS * LANES;
constexpr Index MAX_DEPTH = 768;           // so that a tile's inputs stay in the first-level cache
constexpr Index CACHED_WEIGHTS = 3 << 15;  // which stay in the second-level cache
constexpr Index FEW_ROWS = 2 * TILE_ROWS;  // which do not repay packing the weights

// This is GELU with formula 7.1.26 of Abramowitz and Stegun for erf, which is within 1.5e-7.
inline Floats gelu(Floats x) {
  const Floats z = maximum(x, -x) * float(M_SQRT1_2), t = 1 / (1 + 0.3275911f * z);
  Floats series = t * 1.061405429f;
  for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = (series + coefficient) * t;
  }
  const Floats tail = 0.5f * series * exponential(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

// This is `result` = x @ weight.T, or its part for the inputs from `start` on.
struct Product {
  const float *x, *weight, *bias;
  float* result;
  Index rows, inputs, outputs;
  Ending ending;
  Index start = 0, depth = inputs;

  // Rows beyond the last repeat it, and their sums are dropped.
  const float* get_input(Index row) const { return x + std::min(row, rows - 1) * inputs + start; }

  const float* get_weights(Index output) const {
    return weight + std::min(output, outputs - 1) * inputs + start;
  }

  void write(Floats sums, Index row, Index column, int lanes) const {
    float* to = result + row * outputs + column;
    if (bias && !start) sums += load(bias + column, lanes);
    if (start || ending == Ending::ADD) sums += load(to, lanes);
    if (start + depth == inputs && ending == Ending::RELU) sums = sums < 0 ? Floats{} : sums;
    if (start + depth == inputs && ending == Ending::GELU) sums = gelu(sums);
    store(to, sums, lanes);
  }

  // Transposes the weights of TILE_COLUMNS outputs, so that each input's lie side by side.
  void pack_panel(Index column, Floats* panel) const {
    for (int v = 0; v < TILE_VECTORS; ++v) {
      const float* from[LANES];
      for (int i = 0; i < LANES; ++i) from[i] = get_weights(column + v * LANES + i);
      for_each_vector(depth, [&, ahead = LANES * inputs](Index k, int lanes) {
        Floats square[LANES];
        for (int i = 0; i < LANES; ++i) {
          prefetch(from[i] + k + ahead);
          square[i] = load(from[i] + k, lanes);
        }
        transpose(square);
        for (int i = 0; i < lanes; ++i) panel[(k + i) * TILE_VECTORS + v] = square[i];
      });
    }
  }

  void multiply_tile(Index row, Index column, const Floats* panel) const {
    const float* own[TILE_ROWS];
    for (int i = 0; i < TILE_ROWS; ++i) own[i] = get_input(row + i);
    prefetch_tile(result + row * outputs + column, outputs);
    Floats sums[TILE_ROWS][TILE_VECTORS];
    sum_tile(
        sums, depth, [](int) { return Floats{}; },
        [=](Floats sum, int i, int v, Index k) {
          return sum + own[i][k] * panel[k * TILE_VECTORS + v];
        });
    const Product copy = *this;  // which no store can change, so it stays in registers
    for_each_vector(std::min(TILE_COLUMNS, outputs - column), [&](Index j, int lanes) {
      for (int i = 0; i < TILE_ROWS && row + i < copy.rows; ++i) {
        copy.write(sums[i][j / LANES], row + i, column + j, lanes);
      }
    });
  }

  // Each task packs its own panels, so no thread waits for another. Threads share out the rows only
  // if there are too few panels for all of them.
  void multiply_packed() const {
    const Index panels = divide_up(outputs, TILE_COLUMNS), tiles = divide_up(rows, TILE_ROWS);
    const Index threads = omp_get_max_threads(), panel_size = depth * TILE_VECTORS;
    const Index rounds = divide_up(panels * TILE_COLUMNS * depth, CACHED_WEIGHTS * threads);
    const Index groups = std::min(panels, rounds * threads);
    const Index row_groups = std::max<Index>(1, threads / groups);
#pragma omp parallel
    {
      const auto packed = allocate<Floats>(divide_up(panels, groups) * panel_size);
#pragma omp for
      for (Index task = 0; task < groups * row_groups; ++task) {
        const Index group = task / row_groups, own_rows = task % row_groups;
        const Index first = group * panels / groups, count = (group + 1) * panels / groups - first;
        for (Index i = 0; i < count; ++i) {
          pack_panel((first + i) * TILE_COLUMNS, &packed[i * panel_size]);
        }
        const Index end = (own_rows + 1) * tiles / row_groups;
        for (Index tile = own_rows * tiles / row_groups; tile < end; ++tile) {
          for (Index i = 0; i < count; ++i) {
            multiply_tile(tile * TILE_ROWS, (first + i) * TILE_COLUMNS, &packed[i * panel_size]);
          }
        }
      }
    }
  }

  // Takes each row's dot products with LANES outputs' weights, and sums them by a transposition.
  void multiply_in_place() const {
#pragma omp parallel for if (outputs * inputs > GRAIN)
    for (Index column = 0; column < outputs; column += LANES) {
      const float* from[LANES];
      for (int i = 0; i < LANES; ++i) from[i] = get_weights(column + i);
      for (Index row = 0; row < rows; ++row) {
        Floats square[LANES] = {}, sums = {};
        for_each_vector(inputs, [&, own = get_input(row)](Index k, int lanes) {
          const Floats values = load(own + k, lanes);
          for (int i = 0; i < LANES; ++i) square[i] += values * load(from[i] + k, lanes);
          for (Index i = row; i < LANES; i += rows) prefetch(from[i] + k + LANES * inputs);
        });
        transpose(square);
        for (int i = 0; i < LANES; ++i) sums += square[i];
        write(sums, row, column, std::min<Index>(LANES, outputs - column));
      }
    }
  }
};

}  // namespace

extern "C" void linear(const float* x, const float* weight, const float* bias, float* result,
                       Index rows, Index inputs, Index outputs, Ending ending) {
  Product product = {x, weight, bias, result, rows, inputs, outputs, ending};
  if (rows <= FEW_ROWS) return product.multiply_in_place();
  const Index depth = divide_up(divide_up(inputs, divide_up(inputs, MAX_DEPTH)), LANES) * LANES;
  for (; product.start < inputs; product.start += depth) {
    product.depth = std::min(depth, inputs - product.start);
    product.multiply_packed();
  }
}

#endif
