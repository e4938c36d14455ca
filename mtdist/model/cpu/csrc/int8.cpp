// Products of bf16 matrices, computed in int8 with AVX-512 VNNI at four times the rate of fp32.
// A line is a row of the left factor or a column of the right one. Each line is quantised in blocks
// along the depth, with a scale for each block, so that an outlier coarsens only its own block.
#include "tiles.h"

#if IS_BFLOAT16 && defined(__AVX512VNNI__)

namespace {

constexpr Index BLOCK = 256;
constexpr float LEVELS = 126.99f;  // rounding up must not pass 127

using Ints = int32_t __attribute__((vector_size(4 * LANES)));

// Adds to each lane the four products of its unsigned bytes in `left` and its signed ones in
// `right`. With the intrinsic, GCC 12 copies every sum to another register and back.
inline Ints add_products(Ints sums, Words left, Words right) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}

inline uint32_t mask_first(Index count) { return count < 32 ? (1u << count) - 1 : ~0u; }

}  // namespace

// This is a factor, in which one of the two strides is 1. Python passes the structure by value.
struct Factor {
  const bfloat16* data;
  Index lines, depth, line_stride, depth_stride;

  // Reads `count` values of LANES lines, two to a lane. Values beyond `count` read as 0.
  void read_pairs(Index line, Index start, Index count, Words* pairs) const {
    const bfloat16* from = data + line * line_stride + start * depth_stride;
    if (depth_stride == 1) {
      Index offsets[LANES];
      for (int i = 0; i < LANES; ++i) offsets[i] = line + i < lines ? i * line_stride : 0;
      for (Index k = 0; k < count; k += 2 * LANES) {
        Floats square[LANES];
        const bfloat16 *own = from + k, *next = own + LANES * line_stride;
        for (int i = 0; i < LANES; ++i) {
          square[i] = Floats(_mm512_maskz_loadu_epi16(mask_first(count - k), own + offsets[i]));
          prefetch(next + offsets[i]);
        }
        transpose(square);
        for (int i = 0; i < LANES; ++i) *pairs++ = Words(square[i]);
      }
      return;
    }
    auto read = [=, mask = mask_first(lines - line), stride = depth_stride](Index k) {
      prefetch(from + k * stride + 2 * LANES);
      return Words(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from + k * stride)));
    };
    for (Index k = 0; k + 1 < count; k += 2) *pairs++ = read(k) | read(k + 1) << 16;
    if (count % 2) *pairs++ = read(count - 1);
    if ((count - 1) % 4 < 2) *pairs = Words{};
  }
};

namespace {

enum class Form { SIGNED, UNSIGNED, DITHERED };  // the last two are 128 higher

// This is one block of LANES lines in int8. A lane holds four neighbouring values of one line.
struct Panel {
  Words quads[BLOCK / 4];
  Floats scales;
  Ints sums;  // of each line's signed values

  template <Form form>
  void quantize(const Factor& factor, Index line, Index start, uint32_t seed = 0) {
    const Index count = std::min(BLOCK, factor.depth - start), steps = divide_up(count, 4);
    Words pairs[BLOCK / 2];
    factor.read_pairs(line, start, count, pairs);

    // As an integer, a NaN is the largest magnitude, so it reaches the product through the scale.
    __m512i peaks = {};
    for (Index i = 0; i < 2 * steps; ++i) {
      peaks = _mm512_max_epu16(peaks, __m512i(pairs[i] & 0x7fff7fff));
    }
    const Words peak = Words(_mm512_max_epu16(peaks, __m512i(Words(peaks) << 16))) & 0xffff0000;
    scales = Floats(peak) / LEVELS;
    const Floats inverse = scales > 1e-36f ? 1 / scales : Floats{};

    // Adding 384 puts a value's whole part, plus 128, in bits 15 to 22 of the float. The fraction
    // that is added with it is 0.5, or for dithering one of an evenly spread sequence.
    Words phase = number_lanes(line) * 0xc13fa9a9 + (uint32_t(start / 4) * 0x91e10da5 + seed);
    Ints total = {};
    for (Index step = 0; step < steps; ++step, phase += 0x91e10da5) {
      const Floats offset = form == Form::DITHERED ? Floats(Words(broadcast(384)) | phase >> 17)
                                                   : broadcast(384.5f);
      auto round = [&](Words bits) { return Words(Floats(bits) * inverse + offset); };
      const Words first = pairs[2 * step], second = pairs[2 * step + 1];
      Words bytes = round(second & 0xffff0000) << 9;
      bytes = (bytes & 0xff000000) | (round(second << 16) << 1 & 0x00ffffff);
      bytes = (bytes & 0xffff0000) | (round(first & 0xffff0000) >> 7 & 0x0000ffff);
      bytes = (bytes & 0xffffff00) | (round(first << 16) >> 15 & 0x000000ff);
      quads[step] = form == Form::SIGNED ? bytes ^ 0x80808080 : bytes;
      total = add_products(total, bytes, Words{} + 0x01010101);
    }
    sums = total - int32_t(128 * 4 * steps);
  }
};

// A strip is some rows of the product, which one thread computes block by block. The first block
// starts from the bias, the last is written to the result, and in between the sums wait in fp32.
class Strip {
 public:
  Strip(const Factor& a, const Factor& b, Index max_rows)
      : a(a),
        columns(b.lines),
        max_rows(max_rows),
        left(allocate<Panel>(max_rows / LANES)),
        waiting(allocate<Floats>(max_rows * (columns / LANES + TILE_VECTORS))) {}

  // Takes the block of `a` that begins at this row and depth.
  void quantize(Index row, Index start, Index dither_seed, float* row_sums) {
    first_row = row, rows = std::min(max_rows, a.lines - row);
    is_first = start == 0, is_last = start + BLOCK >= a.depth;
    steps = divide_up(std::min(BLOCK, a.depth - start), 4);
    for_each_vector(rows, [&](Index i, int lanes) {
      Panel& panel = left[i / LANES];
      if (dither_seed) {
        panel.quantize<Form::DITHERED>(a, row + i, start, dither_seed);
      } else {
        panel.quantize<Form::UNSIGNED>(a, row + i, start);
      }
      if (float* to = row_sums ? row_sums + row + i : nullptr) {
        const Floats own = __builtin_convertvector(panel.sums, Floats) * panel.scales;
        store(to, is_first ? own : own + load(to, lanes), lanes);
      }
    });
  }

  // Multiplies that block by the panels of the right factor's block.
  void multiply(const Panel* right, const Floats* biases, bfloat16* result) const {
    for (Index column = 0; column < columns; column += TILE_VECTORS * LANES) {
      const Index panel = column / LANES, count = divide_up(columns - column, LANES);
      const auto multiply = count == 1   ? &Strip::multiply_tile<1>
                            : count == 2 ? &Strip::multiply_tile<2>
                                         : &Strip::multiply_tile<3>;
      for (Index row = 0; row < rows; row += TILE_ROWS) {
        (this->*multiply)(row, column, right + panel, biases + panel, result);
      }
    }
  }

 private:
  template <int panels>
  void multiply_tile(Index row, Index column, const Panel* right, const Floats* biases,
                     bfloat16* result) const {
    const Panel* own = &left[row / LANES];
    const Index lane = row % LANES, stride = columns, count = rows - row;
    result += (first_row + row) * stride + column;
    if (is_last) prefetch_tile(result, stride);
    Ints sums[TILE_ROWS][panels];
    sum_tile(
        sums, steps,
        [=](int j) { return right[j].sums * -128; },  // which cancels the left side's offset
        [=](Ints sum, int i, int j, Index step) {
          return add_products(sum, Words{} + own->quads[step][lane + i], right[j].quads[step]);
        });

    Floats* kept = &waiting[column / LANES * max_rows + row * TILE_VECTORS];
    const bool starts = is_first, ends = is_last;
    const uint32_t last_mask = mask_first(columns - column - (panels - 1) * LANES);
    for (int i = 0; i < TILE_ROWS && i < count; ++i, result += stride, kept += TILE_VECTORS) {
      const float scale = own->scales[lane + i];
#pragma GCC unroll 3
      for (int j = 0; j < panels; ++j) {
        const Floats products = __builtin_convertvector(sums[i][j], Floats);
        const Floats total = products * (right[j].scales * scale) + (starts ? biases : kept)[j];
        if (ends) {
          const __m256i rounded = _mm512_cvtepi32_epi16(__m512i((Words(total) + 0x8000) >> 16));
          _mm256_mask_storeu_epi16(result + j * LANES, j + 1 < panels ? ~0u : last_mask, rounded);
        } else {
          kept[j] = total;
        }
      }
    }
  }

  const Factor a;
  const Index columns, max_rows;
  const std::unique_ptr<Panel[]> left;
  const std::unique_ptr<Floats[]> waiting;
  Index first_row, rows, steps;
  bool is_first, is_last;
};

}  // namespace

// Computes `result` = a @ b + bias, and the sums of a's rows. The bias and the sums may be null.
// With a seed, `a` is rounded up or down without bias, which keeps a gradient's small values.
// The result does not depend on `strip_rows`, which is a multiple of LANES.
extern "C" void multiply_int8(Factor a, Factor b, const bfloat16* bias, bfloat16* result,
                              float* row_sums, Index dither_seed, Index strip_rows) {
  const Index blocks = divide_up(a.depth, BLOCK), panels = divide_up(b.lines, LANES);
  const auto right = allocate<Panel>(blocks * panels);
  std::vector<Floats> biases(panels);
  for_each_vector(bias ? b.lines : 0,
                  [&](Index i, int lanes) { biases[i / LANES] = load(bias + i, lanes); });

#pragma omp parallel if (a.lines > strip_rows)
  {
#pragma omp for
    for (Index i = 0; i < blocks * panels; ++i) {
      right[i].quantize<Form::SIGNED>(b, i % panels * LANES, i / panels * BLOCK);
    }
    Strip strip(a, b, strip_rows);
#pragma omp for
    for (Index row = 0; row < a.lines; row += strip_rows) {
      for (Index block = 0; block < blocks; ++block) {
        strip.quantize(row, block * BLOCK, dither_seed, row_sums);
        strip.multiply(&right[block * panels], biases.data(), result);
      }
    }
  }
}

#endif
