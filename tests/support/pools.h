// Thread pools that a host might have. Unlike OpenMP's, a sanitizer can see how they synchronise.
#include <cstdint>
#include <thread>
#include <vector>

#define POOL(name)                                                         \
  extern "C" __attribute__((visibility("default"))) int32_t name(          \
      int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context)

POOL(a_thread_each) {
  std::vector<std::thread> threads;
  for (; begin < end; ++begin) threads.emplace_back(body, begin, begin + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

POOL(backwards_on_one_thread) {
  for (; end > begin; --end) body(end - 1, end, context);
  return 0;
}

POOL(in_one_piece) { return body(begin, end, context), 0; }

POOL(broken) { return 1; }
