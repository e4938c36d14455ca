// The choice of candidates in a beam search. decoding/beam_search.py has the same in torch.
#include "vectors.h"

// Writes the indices of each sentence's `count` best candidates, best first. The scores are
// [sentences, beam, vocabulary], and each of a beam's is added to its total. `count` is at most
// beam * vocabulary. Of equal candidates, the first wins.
extern "C" void pick_best(const Scalar* scores, const float* totals, Index* chosen, Index sentences,
                          Index beam, Index vocabulary, Index count) {
  constexpr Index STRETCH = 4 * LANES;  // few stretches hold a candidate, so most are skipped
#pragma omp parallel if (sentences * beam * vocabulary > GRAIN)
  {
    std::vector<float> best(count);
#pragma omp for
    for (Index sentence = 0; sentence < sentences; ++sentence) {
      const Scalar* own = scores + sentence * beam * vocabulary;
      Index *indices = chosen + sentence * count, found = 0;
      for (Index row = 0; row < beam; ++row) {
        const float total = totals[sentence * beam + row];
        for (Index start = row * vocabulary, end; start < (row + 1) * vocabulary; start = end) {
          end = std::min(start + STRETCH, (row + 1) * vocabulary);
          Floats highest = broadcast(-INFINITY);
          for_each_vector(end - start, [&](Index i, int lanes) {
            prefetch_ahead(start + i, own);
            highest = maximum(highest, keep_lanes(load(own + start + i, lanes), lanes, -INFINITY));
          });
          if (found == count && !(max_lanes(highest) + total > best.back())) continue;
          for (Index index = start; index < end; ++index) {
            const float value = load(own + index, 1)[0] + total;
            if (found == count && !(value > best.back())) continue;
            Index place = std::min(found, count - 1);
            for (; place && value > best[place - 1]; --place) {
              best[place] = best[place - 1], indices[place] = indices[place - 1];
            }
            best[place] = value, indices[place] = index, found = std::min(found + 1, count);
          }
        }
      }
    }
  }
}
