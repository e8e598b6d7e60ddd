// Attention on a CPU over keys that are listed for each query. backends/choosing/gather.py says what the operands are.
// In front of this file, choosing.py puts all that decode.cpp has, with the type Listed in place of Sinks and Recent,
// and the constants RUN and CHOSEN. Here GROUP counts the heads that read the same keys of the same KV head.

#include <vector>

static void kernel(
    const Value* q, const KeyStore* k, const ValueStore* v, const Scale* k_scales, const Scale* v_scales,
    const int64_t* numbers, const int64_t* int_tables, const float* float_tables, const int64_t* places,
    const int64_t* run_slots, const int64_t* run_positions, const int64_t* chosen, float* out, float* totals,
    int64_t tokens, int64_t lists, int64_t kv_heads, int64_t slots, int64_t runs, int64_t head_step, int64_t choosers,
    int64_t listed, int64_t splits, int64_t k_scale_step, int64_t v_scale_step, int64_t threads) {
  const Store<KeyStore, ValueStore, BITS> store{{k, k_scales}, {v, v_scales}};
  const Constants constants{numbers, int_tables, float_tables};
  const int64_t share = (listed + splits - 1) / splits, tasks = lists * tokens * splits;

#pragma omp parallel num_threads(threads)
  {
    std::vector<int64_t> own_slots(share * CHOSEN + 2 * TILE), own_positions(share * CHOSEN);
    // Neighbouring tasks are neighbouring queries of one head, which choose much alike.
#pragma omp for schedule(dynamic, tasks > 64 * threads ? 16 : 1)
    for (int64_t task = 0; task < tasks; task++) {
      const int64_t split = task % splits, token = task / splits % tokens, list = task / splits / tokens;
      const int64_t row = places[token], position = places[tokens + token], kv_head = list / (lists / kv_heads);
      const auto heads = for_group<Listed>(constants, list * GROUP, position, std::make_index_sequence<GROUP>());
      const int64_t *row_slots = run_slots + row * runs, *row_positions = run_positions + kv_head * head_step + row * runs;
      const int64_t* own = choosers ? chosen + (list / (lists / choosers) * tokens + token) * listed : nullptr;

      int64_t count = 0;
      for (int64_t at = split * share; at < std::min((split + 1) * share, listed); at++) {
        constexpr int64_t STEP = std::gcd(RUN, CHOSEN);
        const int64_t first = (own ? own[at] : at) * CHOSEN;
        for (int64_t number = first; number < first + CHOSEN && number < runs * RUN; number += STEP) {
          const int64_t key = row_positions[number / RUN] + number % RUN;
          const int64_t slot = kv_head * slots + row_slots[number / RUN] + number % RUN;
          for (int64_t j = 0; j < std::min(STEP, position - key + 1) && key >= 0; j++) {
            own_slots[count] = slot + j, own_positions[count] = key + j;
            count += !Listed::MAY_HAVE_GAPS || std::any_of(heads.begin(), heads.end(), [&](const Listed& head) { return head.sees(key + j); });
          }
        }
      }
      // The last key stands in for those that would fill its vector, or be fetched after it.
      std::fill_n(own_slots.begin() + count, 2 * TILE, count ? own_slots[count - 1] : 0);

      Partial partials[GROUP];
      Attending attending(store, q + (list * GROUP * tokens + token) * KEY_SIZE, tokens * KEY_SIZE, partials);
      for (int64_t at = 0; at < count; at += TILE) {
        std::copy_n(own_slots.begin() + at, TILE, attending.slots);
        attending.add_tile(
            std::min(TILE, count - at), [&](int64_t j) { return own_slots[at + TILE + j]; },
            [&](int64_t slot) { return k_scales[k_scale_step ? slot : kv_head]; },
            [&](int64_t slot) { return v_scales[v_scale_step ? slot : kv_head]; },
            [&](int64_t g, float* scores, int64_t size) {
              for (int64_t j = 0; j < size; j++) scores[j] = heads[g].changed(scores[j], own_positions[at + j]);
              for (int64_t j = 0; j < size && Listed::MAY_HAVE_GAPS; j++)
                if (!heads[g].sees(own_positions[at + j])) scores[j] = -INFINITY;
            });
      }
      for (int64_t g = 0; g < GROUP; g++) {
        const Partial& part = partials[g];
        const int64_t place = ((split * tokens + token) * lists + list) * GROUP + g;
        totals[place] = part.mass == 0 ? -INFINITY : part.peak + std::log(part.mass);
        for (int64_t i = 0; i < VALUE_SIZE; i += LANES)
          (part.mass == 0 ? Vec(0.0f) : Vec::loadu(part.out + i) / Vec(part.mass)).store(out + place * VALUE_SIZE + i, std::min(LANES, VALUE_SIZE - i));
      }
    }
  }
}
