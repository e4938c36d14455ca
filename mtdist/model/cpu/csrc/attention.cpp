// Multi-head attention on packed rows. One head of one sentence fits the first-level cache.
#include "kernels.h"

// This view reads a matrix by single elements, in either orientation.
struct Elements {
  const float* data;
  Index row_stride, column_stride;

  Elements transposed() const { return {data, column_stride, row_stride}; }
};

// This is an fp32 scratch matrix with rows of whole vectors. Products work on whole blocks of rows,
// so they may read and write some rows beyond the last, whose values never reach a result.
class Matrix {
 public:
  Index rows, columns;

  Floats* operator[](Index row) { return data.data() + row * vectors; }

  Elements elements() { return {reinterpret_cast<float*>(data.data()), vectors * LANES, 1}; }

  void resize(Index row_count, Index column_count) {
    rows = row_count, columns = column_count, vectors = divide_up(columns, LANES);
    data.resize(std::max<size_t>(data.size(), (rows + LANES) * vectors));
  }

  void read(Columns from, Span span, Index first_column, Index width) {
    resize(span.length, width);
    Floats* to = data.data();
    for (Index row = span.start; row < span.start + span.length; ++row) {
      const Scalar* source = from.at(row, first_column);
      for_each_vector(width, [&](Index i, int lanes) {
        prefetch(source + span.length * from.stride + i);  // for the next sentence
        *to++ = load(source + i, lanes);
      });
    }
  }

  void write(Columns to, Span span, Index first_column) {
    const Floats* from = data.data();
    for (Index row = span.start; row < span.start + span.length; ++row) {
      Scalar* target = to.at(row, first_column);
      for_each_vector(columns, [&](Index i, int lanes) {
        prefetch(target + span.length * to.stride + i);
        store(target + i, *from++, lanes);
      });
    }
  }

  // Transposes a matrix of up to LANES rows.
  void copy_transposed(Matrix& other) {
    resize(other.columns, other.rows);
    for (Index v = 0; v < other.vectors; ++v) {
      Floats square[LANES];
      for (int i = 0; i < LANES; ++i) square[i] = other[i][v];
      transpose(square);
      for (int i = 0; i < LANES; ++i) data[v * LANES + i] = square[i];
    }
  }

  // Computes the first `row_count` rows of a @ b[:depth], and adds them to the first `kept` rows
  // that this matrix had. A block of rows stays in registers.
  void multiply(Elements a, Matrix& b, Index row_count, Index depth, Index kept = 0) {
    constexpr int BLOCK = std::min(8, LANES);  // which divides the size of a tile
    resize(row_count, b.columns);
    const Index step = vectors;
    for (Index row = 0; row < row_count; row += BLOCK) {
      for (Index v = 0; v < step; ++v) {
        Floats sums[BLOCK], *out = (*this)[row] + v;
        for (int i = 0; i < BLOCK; ++i) sums[i] = row < kept ? out[i * step] : Floats{};
        const float* left = a.data + row * a.row_stride;
        const Floats* right = b[0] + v;
        for (Index k = 0; k < depth; ++k, left += a.column_stride, right += step) {
          for (int i = 0; i < BLOCK; ++i) sums[i] += left[i * a.row_stride] * *right;
        }
        for (int i = 0; i < BLOCK; ++i) out[i * step] = sums[i];
      }
    }
  }

 private:
  Index vectors;
  std::vector<Floats> data;
};

// The weights of one head, for a tile of up to LANES queries. They have a row for each key that the
// tile sees and a lane for each query, so softmax needs no sums across lanes.
struct Tile {
  Matrix queries, transposed, weights;

  void compute(Matrix& keys, Index first_query, bool is_causal) {
    const Index visible = is_causal ? first_query + queries.rows : keys.rows;
    transposed.copy_transposed(queries);
    weights.multiply(keys.elements(), transposed, visible, keys.columns);

    Floats *rows = weights[0], highest = broadcast(-INFINITY), sum = {};
    const float scale = 1 / std::sqrt(float(keys.columns));
    for (Index key = first_query + 1; is_causal && key < visible; ++key) {
      rows[key] = number_lanes(first_query) < uint32_t(key) ? broadcast(-INFINITY) : rows[key];
    }
    for (Index key = 0; key < visible; ++key) highest = maximum(highest, rows[key]);
    for (Index key = 0; key < visible; ++key) {
      sum += rows[key] = exponential((rows[key] - highest) * scale);
    }
    const Floats inverse = 1 / sum;
    for (Index key = 0; key < visible; ++key) rows[key] *= inverse;
  }
};

// This is one head of one sentence. Forward and backward must agree on its place and its mask.
struct Head {
  Span queries, keys;
  Index column;
  DropoutMask mask;

  Head(Index task, const Span* query_spans, const Span* key_spans, Index heads, Index width,
       double probability, uint64_t seed)
      : queries(query_spans[task / heads]),
        keys(key_spans[task / heads]),
        column(task % heads * width),
        mask(probability, seed + task * 0x9e3779b97f4a7c15) {}

  // Returns the rows of the tile that begins at query `first`.
  Span locate_tile(Index first) const {
    return {queries.start + first, std::min<Index>(LANES, queries.length - first)};
  }

  // Returns the dropout factors of one key, for the tile that begins at query `first`.
  Floats dropout(Index key, Index first) const { return mask(key * queries.length + first); }
};

extern "C" void attend(Columns q, Columns k, Columns v, Columns out, const Span* query_spans,
                       const Span* key_spans, Index sentences, Index heads, Index width,
                       Index is_causal, double probability, Index seed) {
#pragma omp parallel if (sentences > 1)
  {
    Matrix keys, values, context;
    Tile tile;
#pragma omp for
    for (Index task = 0; task < sentences * heads; ++task) {
      const Head head(task, query_spans, key_spans, heads, width, probability, seed);
      keys.read(k, head.keys, head.column, width);
      values.read(v, head.keys, head.column, width);
      for (Index first = 0; first < head.queries.length; first += LANES) {
        const Span own = head.locate_tile(first);
        tile.queries.read(q, own, head.column, width);
        tile.compute(keys, first, is_causal);
        Matrix& weights = tile.weights;
        for (Index key = 0; key < weights.rows; ++key) {
          *weights[key] *= head.dropout(key, first);
        }
        context.multiply(weights.elements().transposed(), values, own.length, weights.rows);
        context.write(out, own, head.column);
      }
    }
  }
}

// Computes the weights again, which is faster than storing and loading them.
extern "C" void attend_backward(Columns q, Columns k, Columns v, Columns grad, Columns q_grad,
                                Columns k_grad, Columns v_grad, const Span* query_spans,
                                const Span* key_spans, Index sentences, Index heads, Index width,
                                Index is_causal, double probability, Index seed) {
  const float scale = 1 / std::sqrt(float(width));
#pragma omp parallel if (sentences > 1)
  {
    Matrix keys, values, incoming, query_grads, key_grads, value_grads, score_grads;
    Tile tile;
#pragma omp for
    for (Index task = 0; task < sentences * heads; ++task) {
      const Head head(task, query_spans, key_spans, heads, width, probability, seed);
      keys.read(k, head.keys, head.column, width);
      values.read(v, head.keys, head.column, width);
      Index seen = 0;  // the keys that have a gradient from earlier tiles
      for (Index first = 0; first < head.queries.length; first += LANES) {
        const Span own = head.locate_tile(first);
        tile.queries.read(q, own, head.column, width);
        tile.compute(keys, first, is_causal);
        const Index visible = tile.weights.rows;

        incoming.read(grad, own, head.column, width);
        tile.transposed.copy_transposed(incoming);
        score_grads.multiply(values.elements(), tile.transposed, visible, width);
        Floats *weights = tile.weights[0], *grads = score_grads[0], expected = {};
        for (Index key = 0; key < visible; ++key) {
          expected += grads[key] *= weights[key] * head.dropout(key, first);
        }
        for (Index key = 0; key < visible; ++key) {
          grads[key] = (grads[key] - weights[key] * expected) * scale;
          weights[key] *= head.dropout(key, first);
        }

        value_grads.multiply(tile.weights.elements(), incoming, visible, own.length, seen);
        key_grads.multiply(score_grads.elements(), tile.queries, visible, own.length, seen);
        query_grads.multiply(score_grads.elements().transposed(), keys, own.length, visible);
        query_grads.write(q_grad, own, head.column);
        seen = visible;
      }
      key_grads.write(k_grad, head.keys, head.column);
      value_grads.write(v_grad, head.keys, head.column);
    }
  }
}

// Attends from one query for each hypothesis, to keys that may lie anywhere. `rows` lists them as
// [hypotheses, length].
extern "C" void attend_scattered(Columns q, Columns k, Columns v, Columns out, const Index* rows,
                                 Index hypotheses, Index length, Index heads, Index width) {
  const float scale = 1 / std::sqrt(float(width));
#pragma omp parallel if (hypotheses * length * heads * width > GRAIN)
  {
    std::vector<float> scores(length + LANES);
#pragma omp for
    for (Index task = 0; task < hypotheses * heads; ++task) {
      const Index hypothesis = task / heads, column = task % heads * width;
      const Index* own = rows + hypothesis * length;
      const Scalar* query = q.at(hypothesis, column);
      float highest = -INFINITY, *weights = scores.data();
      for (Index j = 0; j < length; ++j) {
        const Scalar* key = k.at(own[j], column);
        const Scalar* later = k.at(own[hypothesis + 1 < hypotheses ? j + length : j], column);
        Floats products = {};
        for_each_vector(width, [&](Index i, int lanes) {
          prefetch(later + i), prefetch(later + (v.data - k.data) + i);
          products += load(query + i, lanes) * load(key + i, lanes);
        });
        highest = std::max(highest, weights[j] = sum_lanes(products) * scale);
      }
      Floats sum = {};
      for_each_vector(length, [&](Index j, int lanes) {
        Floats powers = keep_lanes(exponential(load(weights + j, LANES) - highest), lanes);
        store(weights + j, powers, LANES);
        sum += powers;
      });
      const float inverse = 1 / sum_lanes(sum);
      for_each_vector(width, [&](Index i, int lanes) {
        Floats context = {};
        for (Index j = 0; j < length; ++j) {
          context += weights[j] * load(v.at(own[j], column + i), lanes);
        }
        store(out.at(hypothesis, column + i), context * inverse, lanes);
      });
    }
  }
}
