// Attention on a CPU, for a step's rows of one token.
// In front of this file, native.py puts softmax.cpp and all that it needs, and the types Sinks and Recent, which
// printer.py writes from the masks, score functions and key ranges.

#include <vector>

namespace {

// The next tokens that some head of a group sees. They lie in one run of the row's own slots.
template <typename Keys>
struct Tile {
  int64_t first_token, first_slot, count, stop, offsets[TILE];
  const int64_t* pages;

  Tile(const Group<Keys>& heads, int64_t first, int64_t last, int64_t sinks, int64_t capacity, const int64_t* pages)
      : pages(pages) {
    first_token = first;
    first_slot = first < capacity ? first : sinks + (first - sinks) % (capacity - sinks);
    last = std::min(last, first + capacity - first_slot);
    if constexpr (Keys::MAY_HAVE_GAPS) {
      const auto sees = [&](const Keys& head) { return head.sees(stop); };
      for (count = 0, stop = first; count < TILE && stop < last; stop++) {
        offsets[count] = stop - first;
        count += std::any_of(heads.begin(), heads.end(), sees);
      }
    } else {
      count = std::min(TILE, last - first);
      stop = first + count;
    }
  }

  int64_t offset(int64_t j) const { return Keys::MAY_HAVE_GAPS ? offsets[j] : j; }
  int64_t token(int64_t j) const { return first_token + offset(j); }
  int64_t slot(int64_t j) const {
    const uint64_t own = first_slot + offset(j);
    return pages[own / PAGE] + own % PAGE;
  }
};

}  // namespace

// extents: each row's earlier tokens, then its new ones, then where those begin among the packed tokens.
// pages: for each row, the slot at which each of its pages begins. Without EXACT, nothing named exact is read.
// A scale step is 1 where each slot has its own scale, and 0 where each head has one.
static void kernel(
    const Value* q, const Value* sink_q, const KeyStore* k, const ValueStore* v, const Scale* k_scales,
    const Scale* v_scales, const Value* exact_k, const Value* exact_v, const float* sink_logits,
    const int64_t* numbers, const int64_t* int_tables, const float* float_tables, const int64_t* extents,
    const int64_t* pages, const int64_t* exact_pages, float* out, int64_t batch, int64_t tokens, int64_t kv_heads,
    int64_t most_pages, int64_t slots, int64_t capacity, int64_t sinks,
    int64_t most_exact_pages, int64_t exact_slots, int64_t exact_capacity, int64_t first_exact,
    int64_t k_scale_step, int64_t v_scale_step, int64_t threads) {
  const Store<KeyStore, ValueStore, BITS> usual{{k, k_scales}, {v, v_scales}, pages, most_pages, slots, capacity, sinks};
  const Store<Value, Value, 0> exact{
      {exact_k, nullptr}, {exact_v, nullptr}, exact_pages, most_exact_pages, exact_slots, exact_capacity, first_exact};
  const Constants constants{numbers, int_tables, float_tables};
  const int64_t *starts = extents, *counts = starts + batch, *offsets = counts + batch;
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < batch; row++)
    if (counts[row] == 1) rows.push_back(row);
  const int64_t stores = rows.size() * kv_heads, splits = stores % threads == 0 || stores > 8 * threads ? 1 : threads;
  std::vector<Partial> partials(stores * splits * GROUP);

#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t task = 0; task < stores * splits; task++) {
    const int64_t store = task / splits, split = task % splits, row = rows[store / kv_heads], kv_head = store % kv_heads;
    const int64_t stop = starts[row] + 1;


    auto attend = [&](const Value* query, const auto& heads, const auto& from, int64_t first, int64_t last) {
      if (first >= last) return;
      Attending attending(from, query + (kv_head * GROUP * tokens + offsets[row]) * KEY_SIZE, tokens * KEY_SIZE, &partials[task * GROUP]);
      int64_t* slots = attending.slots;
      for (int64_t token = first; token < last;) {
        const Tile tile(heads, token, last, from.sinks, from.capacity, from.pages + row * from.most_pages);
        token = tile.stop;
        const int64_t count = tile.count;
        if (count == 0) continue;
        // The last key stands in for those that would fill its vector.
        for (int64_t j = 0; j < padded(count); j++) slots[j] = kv_head * from.slots + tile.slot(std::min(j, count - 1));
        attending.add_tile(
            count, [&](int64_t j) { return slots[j] + tile.stop - tile.first_token; },  // If the next tile is like this one.
            [&](int64_t slot) { return k_scales[k_scale_step ? slot : kv_head]; },
            [&](int64_t slot) { return v_scales[v_scale_step ? slot : kv_head]; },
            [&](int64_t g, float* scores, int64_t size) {
              for (int64_t j = 0; j < size; j++) scores[j] = heads[g].changed(scores[j], tile.token(j));
              for (int64_t j = 0; j < size && tile.token(j) < heads[g].first_open; j++)
                if (!heads[g].sees(tile.token(j))) scores[j] = -INFINITY;
            });
      }
    };

    constexpr auto members = std::make_index_sequence<GROUP>();
    if (split == 0 && sinks > 0) {
      const auto heads = for_group<Sinks>(constants, kv_head * GROUP, stop - 1, members);
      if constexpr (EXACT > 0) attend(sink_q, heads, exact, 0, std::min(sinks, stop));
      else attend(sink_q, heads, usual, 0, std::min(sinks, stop));
    }
    const auto heads = for_group<Recent>(constants, kv_head * GROUP, stop - 1, members);
    int64_t low = stop, high = stop;
    for (const Recent& head : heads) low = std::min(low, head.first_seen);
    if constexpr (EXACT > 0) {
      if (split == 0) attend(q, heads, exact, low, std::min(first_exact, stop));
      low = std::max(low, first_exact);
      high = std::max(low, stop - EXACT);
      if (split == splits - 1) attend(q, heads, exact, high, stop);
    }
    attend(q, heads, usual, low + (high - low) * split / splits, low + (high - low) * (split + 1) / splits);
  }

  for (int64_t head = 0; head < stores * GROUP; head++) {
    const Partial* parts = &partials[head / GROUP * splits * GROUP + head % GROUP];
    const int64_t heads = kv_heads * GROUP, row = rows[head / heads];
    const float sink_logit = SINK_LOGITS ? sink_logits[head % heads] : -INFINITY;
    float peak = sink_logit, *result = out + (offsets[row] * heads + head % heads) * VALUE_SIZE;
    for (int64_t split = 0; split < splits; split++) peak = std::max(peak, parts[split * GROUP].peak);
    float mass = std::exp(sink_logit - peak), total[VALUE] = {};
    for (int64_t split = 0; split < splits; split++) {
      const Partial& part = parts[split * GROUP];
      const float share = std::exp(part.peak - peak);
      mass += share * part.mass;
      for (int64_t i = 0; i < VALUE; i += LANES)
        at::vec::fmadd(Vec(share), Vec::loadu(part.out + i), Vec::loadu(total + i)).store(total + i);
    }
    // A mask may hide every key.
    for (int64_t i = 0; i < VALUE_SIZE; i += LANES)
      (mass == 0 ? Vec(0.0f) : Vec::loadu(total + i) / Vec(mass)).store(result + i, std::min(LANES, VALUE_SIZE - i));
  }
}
