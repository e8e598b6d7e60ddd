// The scan for rows of one token. `rows` is [3, count]: each row's start, packed token and state index.
// `decays` is the size of the last axis of `log_decay`, which is 1 or `keys`.

#include <algorithm>
#include <cmath>
#include <vector>

static void kernel(
    const float* q, const float* k, const float* v, const float* log_decay, const float* beta, const float* rates,
    float* states, float* out, const int64_t* rows, int64_t count, int64_t groups, int64_t heads, int64_t keys,
    int64_t values, int64_t decays, int64_t has_beta, int64_t has_rates, int64_t threads) {
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> factors(keys), additions(values);
    float *factor = factors.data(), *added = additions.data();
#pragma omp for collapse(2)
    for (int64_t row = 0; row < count; row++) {
      for (int64_t head = 0; head < heads; head++) {
        const int64_t token = rows[count + row], place = token * heads + head;
        const int64_t group = (token * groups + head / (heads / groups)) * keys;
        float* state = states + (rows[2 * count + row] * heads + head) * keys * values;
        float* result = out + place * values;
        if (rows[row] == 0) std::fill_n(state, keys * values, 0.f);

        for (int64_t i = 0; i < keys; i++) {
          const float logarithm = log_decay[place * decays + (decays > 1 ? i : 0)];
          const bool is_shared = i > 0 && decays == 1 && !has_rates;
          factor[i] = is_shared ? factor[0] : std::exp(has_rates ? logarithm * rates[head * keys + i] : logarithm);
        }

        std::copy_n(v + place * values, values, added);
        if (has_beta) {
          for (int64_t i = 0; i < keys; i++) {
            const float key = k[group + i] * factor[i];
#pragma omp simd
            for (int64_t j = 0; j < values; j++) added[j] -= key * state[i * values + j];
          }
          for (int64_t j = 0; j < values; j++) added[j] *= beta[place];
        }

        std::fill_n(result, values, 0.f);
        for (int64_t i = 0; i < keys; i++) {
          const float key = k[group + i], query = q[group + i], kept = factor[i];
          float* own = state + i * values;
#pragma omp simd
          for (int64_t j = 0; j < values; j++) {
            own[j] = own[j] * kept + key * added[j];
            result[j] += query * own[j];
          }
        }
      }
    }
  }
}
