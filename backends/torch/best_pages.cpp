// `best_pages` of ir/choosing.py. In front of this file comes widening.cpp.

#include <cmath>
#include <numeric>
#include <vector>

namespace {

// Floats and their codes have the same order.
inline float from_code(uint32_t code) {
  const uint32_t bits = code >> 31 ? code ^ 0x80000000u : ~code;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline int64_t count_from(const float* ranks, int64_t size, float least) {
  Vec counts(0.0f);
  for (int64_t i = 0; i < size; i += LANES) counts += (Vec::loadu(ranks + i) >= Vec(least)) & Vec(1.0f);
  float lanes[LANES];
  counts.store(lanes);
  return std::accumulate(lanes, lanes + LANES, int64_t(0), [](int64_t sum, float x) { return sum + int64_t(x); });
}

// The `keep`-th highest rank, or any number between it and the next. Bisecting has no branch to mispredict.
inline float threshold(const float* ranks, int64_t size, int64_t keep) {
  uint32_t low = 0x007FFFFF, high = 0xFF800000;  // The two infinities.
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    const int64_t count = count_from(ranks, size, from_code(middle));
    if (count == keep) return from_code(middle);
    if (count > keep) low = middle;
    else high = middle - 1;
  }
  return from_code(low);
}

}  // namespace

// ranks: [choosers, count, pages], for the packed tokens from `offset` on. chosen: [choosers, tokens, keep + 1].
// places: the row of each packed token, and then its number. A NaN puts `fault` into its row's entry of `faults`.
static void kernel(
    const float* ranks, int64_t* chosen, const int64_t* places, int64_t* faults, int64_t choosers, int64_t count,
    int64_t pages, int64_t offset, int64_t tokens, int64_t page, int64_t ranks_own, int64_t keep, int64_t first,
    int64_t last, int64_t fault, int64_t threads) {
  bool has_nan = false;
#pragma omp parallel num_threads(threads) if (choosers * count * pages > 16384) reduction(|| : has_nan)
  {
    std::vector<float> own(padded(pages));
#pragma omp for schedule(static, 4)
    for (int64_t task = 0; task < choosers * count; task++) {
      const int64_t token = offset + task % count, passed = (places[tokens + token] + ranks_own) / page;
      int64_t* out = chosen + (task / count * tokens + token) * (keep + 1);
      if (passed <= keep) {
        std::iota(out, out + keep + 1, 0);
        continue;
      }
      for (int64_t i = 0; i < passed; i++) {
        const float rank = ranks[task * pages + i];
        has_nan |= rank != rank;
        own[i] = rank == rank ? rank : -INFINITY;
      }
      std::fill_n(own.begin(), first, INFINITY);
      std::fill_n(own.begin() + passed - last, last, INFINITY);
      std::fill(own.begin() + passed, own.begin() + padded(passed), NAN);
      const float least = threshold(own.data(), passed, keep);
      int64_t ties = keep, taken = 0;
      if (least < INFINITY) ties -= count_from(own.data(), passed, std::nextafter(least, INFINITY));
      for (int64_t i = 0; i < passed; i++) {
        const bool is_tie = own[i] == least && ties > 0;
        out[taken] = i;
        taken += (own[i] > least) | is_tie;
        ties -= is_tie;
      }
      out[keep] = passed;
    }
  }
  if (has_nan && !faults[places[offset]]) faults[places[offset]] = fault;
}
