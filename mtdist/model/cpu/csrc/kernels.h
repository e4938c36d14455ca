// The kernels that other kernels call.
#pragma once

#include "vectors.h"

#if !IS_BFLOAT16 && defined(__AVX512F__)
#define HAS_DECODING_KERNELS 1
#endif

// These are some columns of a row-major matrix. Python passes the structure by value.
struct Columns {
  Scalar* data;
  Index stride;

  Scalar* at(Index row, Index column) const { return data + row * stride + column; }
};

// These are the rows of one sentence.
struct Span {
  Index start, length;
};

// A linear layer ends by storing its result, by adding it to what is there, or by an activation.
enum class Ending : Index { STORE, ADD, RELU, GELU };

// Without this, another library's `linear` or `normalize` could take the calls.
#pragma GCC visibility push(protected)
extern "C" {

void attend(Columns q, Columns k, Columns v, Columns out, const Span* query_spans,
            const Span* key_spans, Index sentences, Index heads, Index width, Index is_causal,
            double probability, Index seed);

void attend_scattered(Columns q, Columns k, Columns v, Columns out, const Index* rows,
                      Index hypotheses, Index length, Index heads, Index width);

// Computes x @ weight.T + bias. The bias may be null.
void linear(const float* x, const float* weight, const float* bias, float* result, Index rows,
            Index inputs, Index outputs, Ending ending);

void normalize(const Scalar* x, const Scalar* weight, const Scalar* bias, Scalar* out, Index rows,
               Index width, double eps);
}
#pragma GCC visibility pop
