// Dropout and normalisation, each in one pass over memory.
#include "kernels.h"

// Computes dropout(x) + residual. The residual may be null.
extern "C" void dropout(const Scalar* x, const Scalar* residual, Scalar* out, Index size,
                        double probability, Index seed) {
  const DropoutMask mask(probability, seed);
#pragma omp parallel for if (size > GRAIN)
  for (Index block = 0; block < size; block += GRAIN) {
    for_each_vector(std::min(GRAIN, size - block), [=](Index offset, int lanes) {
      Index i = block + offset;
      prefetch_ahead(i, x, out, residual ? residual : x);
      Floats kept = load(x + i, lanes) * mask(i);
      store(out + i, residual ? kept + load(residual + i, lanes) : kept, lanes);
    });
  }
}

// A row's normalised values are (x - mean) * scale. For RMS norm, the mean counts as 0.
struct Moments {
  float mean = 0, scale;

  Moments(const Scalar* row, Index width, bool centers, float eps) {
    Floats sum = {}, squares = {};
    if (centers) {
      for_each_vector(width, [&](Index i, int lanes) { sum += load(row + i, lanes); });
      mean = sum_lanes(sum) / width;
    }
    for_each_vector(width, [&](Index i, int lanes) {
      Floats centered = keep_lanes(load(row + i, lanes) - mean, lanes);
      squares += centered * centered;
    });
    scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
  }

  Floats normalize(Floats x) const { return (x - mean) * scale; }
};

// Computes layer norm, or RMS norm if the bias is null.
extern "C" void normalize(const Scalar* x, const Scalar* weight, const Scalar* bias, Scalar* out,
                          Index rows, Index width, double eps) {
#pragma omp parallel for if (rows * width > GRAIN)
  for (Index start = 0; start < rows * width; start += width) {
    const Moments moments(x + start, width, bias, eps);
    for_each_vector(width, [=](Index i, int lanes) {
      prefetch_ahead(start + i, x, out);
      Floats scaled = moments.normalize(load(x + start + i, lanes)) * load(weight + i, lanes);
      store(out + start + i, bias ? scaled + load(bias + i, lanes) : scaled, lanes);
    });
  }
}

// `sums` is [blocks, 2, width] of zeros, and gets the weight's and the bias's gradient for each
// block of rows. So the order of the additions does not depend on the number of threads.
extern "C" void normalize_backward(const Scalar* x, const Scalar* weight, const Scalar* grad,
                                   Scalar* x_grad, float* sums, Index blocks, Index rows,
                                   Index width, Index centers, double eps) {
#pragma omp parallel for if (rows * width > GRAIN)
  for (Index block = 0; block < blocks; ++block) {
    float *weight_grad = sums + 2 * block * width, *bias_grad = weight_grad + width;
    for (Index row = block * rows / blocks; row < (block + 1) * rows / blocks; ++row) {
      const Scalar *input = x + row * width, *incoming = grad + row * width;
      const Moments moments(input, width, centers, eps);
      Floats total = {}, along = {};
      for_each_vector(width, [&](Index i, int lanes) {
        Floats g = load(incoming + i, lanes), unit = moments.normalize(load(input + i, lanes));
        store(weight_grad + i, load(weight_grad + i, lanes) + g * unit, lanes);
        store(bias_grad + i, load(bias_grad + i, lanes) + g, lanes);
        Floats weighted = g * load(weight + i, lanes);
        total += weighted;
        along += weighted * unit;
      });
      const float shift = centers ? sum_lanes(total) / width : 0, tilt = sum_lanes(along) / width;
      for_each_vector(width, [=](Index i, int lanes) {
        prefetch_ahead(row * width + i, x, grad, x_grad);
        Floats weighted = load(incoming + i, lanes) * load(weight + i, lanes);
        Floats unit = moments.normalize(load(input + i, lanes));
        store(x_grad + row * width + i, (weighted - shift - unit * tilt) * moments.scale, lanes);
      });
    }
  }
}
