// Runs kernels on request, so that the Python tests can drive a build for another processor.
//
// A request is a kernel's name, the memory that it uses, and its arguments: a number as a double,
// an address as a buffer's index and an offset. The reply is that memory afterwards.
#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <tuple>

#include "encoder.h"
#include "lora.h"
#include "kernels.h"
#include "threads.h"
#include "two_way.h"

std::vector<std::vector<char>> buffers;

template <class T>
T take() {
  T value;
  if (fread(&value, sizeof value, 1, stdin) != 1) _Exit(0);
  return value;
}

std::vector<char> take_bytes() {
  std::vector<char> bytes(take<int64_t>());
  if (fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) _Exit(1);
  return bytes;
}

template <class T>
T argument() {
  auto buffer = take<int64_t>();
  auto value = take<double>();
  if constexpr (std::is_pointer_v<T>)
    return buffer < 0 ? nullptr : reinterpret_cast<T>(buffers[buffer].data() + int64_t(value));
  else if constexpr (std::is_floating_point_v<T>)
    return value;
  else
    return T(int64_t(value));
}

template <class... Arguments>
void call(void (*kernel)(Arguments...)) {
  std::apply(kernel, std::tuple<Arguments...>{argument<Arguments>()...});
}

int main() {
  std::map<std::string, std::function<void()>> kernels;
#define ADD(name) kernels[#name] = [] { call(core::name); };
#if defined(ONLY)
#define ADD_EXPANDED(name) ADD(name)
  ADD_EXPANDED(ONLY)
#else
  CORE_KERNELS(ADD)
  ADD(two_way_attention)
  CORE_ENCODER_KERNELS(ADD)
  ADD(lora)
#endif
  core::start_threads(2);
  printf("%d %d\n", core::LANES, core::PANEL);
  while (fflush(stdout) == 0) {
    std::vector<char> name = take_bytes();
    buffers.resize(take<int64_t>());
    for (auto& buffer : buffers) buffer = take_bytes();
    kernels.at({name.begin(), name.end()})();
    for (auto& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
}
