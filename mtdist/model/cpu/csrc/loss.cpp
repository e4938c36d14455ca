// Log-softmax, cross-entropy and R-Drop. model/cross_entropy.py has the same in torch.
#include "vectors.h"

// This is the softmax of one row of logits. Its probabilities are `weights` times `scale`.
struct Softmax {
  std::vector<Floats> weights;
  float peak, scale, log_sum, mean_logit;

  void compute(const Scalar* logits, Index vocabulary) {
    weights.resize(divide_up(vocabulary, LANES));
    Floats highest = broadcast(-INFINITY), logit_sum = {}, weight_sum = {}, *out = weights.data();
    for_each_vector(vocabulary, [&](Index i, int lanes) {
      Floats values = load(logits + i, lanes);
      highest = maximum(highest, keep_lanes(values, lanes, -INFINITY));
      logit_sum += values;
    });
    const float shift = peak = max_lanes(highest);
    for_each_vector(vocabulary, [&](Index i, int lanes) {
      prefetch(logits + vocabulary + i);  // the next row
      weight_sum += *out++ = keep_lanes(exponential(load(logits + i, lanes) - shift), lanes);
    });
    scale = 1 / sum_lanes(weight_sum);
    log_sum = -std::log(scale);
    mean_logit = sum_lanes(logit_sum) / vocabulary;
  }

  Floats operator[](Index first) const { return weights[size_t(first) / LANES] * scale; }
};

extern "C" void log_softmax(Scalar* logits, Index rows, Index vocabulary) {
#pragma omp parallel if (rows * vocabulary > GRAIN)
  {
    Softmax softmax;
#pragma omp for
    for (Scalar* row = logits; row < logits + rows * vocabulary; row += vocabulary) {
      softmax.compute(row, vocabulary);
      for_each_vector(vocabulary, [&](Index i, int lanes) {
        store(row + i, load(row + i, lanes) - softmax.peak - softmax.log_sum, lanes);
      });
    }
  }
}

// Writes each row's smoothed loss and NLL to `losses`, and replaces its logits by their gradient.
// With `rdrop_alpha`, neighbouring rows are two copies of a token.
extern "C" void cross_entropy(Scalar* logits, const Index* labels, float* losses, Index rows,
                              Index vocabulary, double uniform_mass, double target_mass,
                              double gradient_scale, double rdrop_alpha) {
  const Index copies = rdrop_alpha ? 2 : 1;
  const float uniform = uniform_mass, target = target_mass, factor = gradient_scale;
  const float half_alpha = rdrop_alpha / 2;
#pragma omp parallel if (rows * vocabulary > GRAIN)
  {
    Softmax softmax[2];
    const Softmax &p = softmax[0], &q = softmax[1];
#pragma omp for
    for (Index row = 0; row < rows; row += copies) {
      Scalar *first = logits + row * vocabulary, *second = first + vocabulary;
      const Index label = labels[row];
      for (Index copy = 0; copy < copies; ++copy) {
        Softmax& own = softmax[copy];
        own.compute(first + copy * vocabulary, vocabulary);
        float nll = own.peak - load(first + copy * vocabulary + label, 1)[0] + own.log_sum;
        float uniform_loss = vocabulary * (own.peak - own.mean_logit + own.log_sum);
        losses[2 * (row + copy)] = target * nll + (uniform ? uniform * uniform_loss : 0);
        losses[2 * (row + copy) + 1] = nll;
      }
      auto write = [=](Scalar* to, Index i, int lanes, Floats predicted) {
        Floats wanted = number_lanes(i) == uint32_t(label) ? broadcast(uniform + target)
                                                           : broadcast(uniform);
        store(to + i, (predicted - wanted) * factor, lanes);
      };
      if (copies == 1) {
        for_each_vector(vocabulary, [&](Index i, int lanes) { write(first, i, lanes, p[i]); });
        continue;
      }

      Floats p_sum = {}, q_sum = {};
      for_each_vector(vocabulary, [&](Index i, int lanes) {
        Floats log_ratio = load(first + i, lanes) - load(second + i, lanes);
        p_sum += p[i] * log_ratio;
        q_sum += q[i] * log_ratio;
      });
      const float p_mean = sum_lanes(p_sum), q_mean = sum_lanes(q_sum);
      losses[2 * row] += half_alpha * (p_mean - q_mean);
      for_each_vector(vocabulary, [&](Index i, int lanes) {
        Floats log_ratio = load(first + i, lanes) - load(second + i, lanes), a = p[i], b = q[i];
        write(first, i, lanes, a + half_alpha * (a - b + a * (log_ratio - p_mean)));
        write(second, i, lanes, b - half_alpha * (a - b + b * (log_ratio - q_mean)));
      });
    }
  }
}
