// The causal convolution for rows of one token. `rows` is [3, count]: each row's start, packed token and state index.

#include <algorithm>

static void kernel(
    const Value* x, const Value* weight, Value* states, Value* out, const int64_t* rows, int64_t count,
    int64_t channels, int64_t taps, int64_t dilation, int64_t threads) {
  const int64_t size = (taps - 1) * dilation * channels;
#pragma omp parallel for num_threads(threads) if (count > 1)
  for (int64_t row = 0; row < count; row++) {
    const int64_t token = rows[count + row] * channels;
    Value* state = states + rows[2 * count + row] * size;
    if (rows[row] == 0) std::fill_n(state, size, Value(0));
    for (int64_t channel = 0; channel < channels; channel++) {
      const Value* own = weight + channel * taps;
      float sum = float(x[token + channel]) * float(own[taps - 1]);
      for (int64_t tap = 0; tap < taps - 1; tap++)
        sum += float(state[tap * dilation * channels + channel]) * float(own[tap]);
      out[token + channel] = Value(sum);
    }
    std::copy(state + channels, state + size, state);
    std::copy_n(x + token, channels, state + size - channels);
  }
}
