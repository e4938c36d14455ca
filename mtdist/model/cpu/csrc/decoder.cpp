// One decoding step of a decoder layer. native/layers.py has the same in torch.
#include "kernels.h"

#if HAS_DECODING_KERNELS

struct Module {
  const float *weight, *bias;
};

// Each of a layer's three blocks has a norm, and a projection on its way in and on its way out.
struct Block {
  Module norm, in, out;
};

// Updates `x` in place, and adds this step's keys and values to the `table` at `newest`. `rows`
// lists each hypothesis's rows of the table. `scratch` is [hypotheses, width + hidden width], where
// the hidden width is at least that of the layer.
extern "C" void step_decoder_layer(float* x, const Block* blocks, float* table, float* newest,
                                   const Index* rows, float* source_kv, const Span* source_spans,
                                   float* scratch, Index hypotheses, Index length, Index sentences,
                                   Index width, Index ffn_width, Index heads, Index pre_norm,
                                   Ending activation, double eps) {
  float *context = scratch, *hidden = scratch + hypotheses * width;
  auto project = [=](const float* from, Module module, Index outputs, float* to,
                     Ending ending = Ending::STORE) {
    linear(from, module.weight, module.bias, to, hypotheses, width, outputs, ending);
  };
  auto apply_norm = [=](Module norm, float* to) {
    normalize(x, norm.weight, norm.bias, to, hypotheses, width, eps);
    return to;
  };
  auto begin = [=](Block block) { return pre_norm ? apply_norm(block.norm, context) : x; };
  auto add_residual = [=](Block block, const float* from, Index inputs) {
    linear(from, block.out.weight, block.out.bias, x, hypotheses, inputs, width, Ending::ADD);
    if (!pre_norm) apply_norm(block.norm, x);
  };
  const Block self_attention = blocks[0], cross_attention = blocks[1], feed_forward = blocks[2];
  const Columns queries = {hidden, width}, out = {context, width};

  const float* input = begin(self_attention);
  const Module qkv = self_attention.in, kv = {qkv.weight + width * width, qkv.bias + width};
  project(input, qkv, width, hidden);
  project(input, kv, 2 * width, newest);
  attend_scattered(queries, {table, 2 * width}, {table + width, 2 * width}, out, rows, hypotheses,
                   length, heads, width / heads);
  add_residual(self_attention, context, width);

  const Index beam = hypotheses / sentences;
  std::vector<Span> beams(sentences);
  for (Index i = 0; i < sentences; ++i) beams[i] = {i * beam, beam};
  project(begin(cross_attention), cross_attention.in, width, hidden);
  attend(queries, {source_kv, 2 * width}, {source_kv + width, 2 * width}, out, beams.data(),
         source_spans, sentences, heads, width / heads, /*is_causal=*/0, /*probability=*/0, 0);
  add_residual(cross_attention, context, width);

  project(begin(feed_forward), feed_forward.in, ffn_width, hidden, activation);
  add_residual(feed_forward, hidden, ffn_width);
}

#endif
