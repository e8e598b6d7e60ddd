// A router's choice, along the last axis of contiguous tensors. It is torch's own loop, so ties fall as in the model.

#include <ATen/native/TopKImpl.h>

static void kernel(Value* x, Value* values, int64_t* indices, int64_t rows, int64_t size, int64_t k, bool largest, bool sorted) {
  char* data[] = {(char*)values, (char*)indices, (char*)x};
  const int64_t strides[] = {k * int64_t(sizeof(Value)), k * int64_t(sizeof(int64_t)), size * int64_t(sizeof(Value))};
  at::native::topk_impl_loop<Value, float>(1, 1, 1, k, size, largest, sorted, data, strides, rows);
}
