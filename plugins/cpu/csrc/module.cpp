// The Python module for one instruction set. Tensors are passed as addresses, so it does not link
// against libtorch.
#include <nanobind/nanobind.h>

#include <functional>
#include <string_view>
#include <type_traits>

#include "encoder.h"
#include "kernels.h"
#include "lora.h"
#include "threads.h"
#include "two_way.h"

namespace nb = nanobind;

namespace {

// Kernel calls, each bound to its arguments.
using Calls = std::vector<std::function<void()>>;

thread_local Calls* recording = nullptr;

// A recorded sequence of kernel calls. It is a template so that each instruction set's module
// registers a distinct type, and several can be loaded in one process.
template <int LANES, int ACCUMULATORS>
struct ProgramFor {
  Calls calls;

  void run() const {
    for (const auto& call : calls) call();
  }
};

using Program = ProgramFor<core::LANES, core::ACCUMULATORS>;

// The type in which Python passes an argument.
template <class T>
using PythonType = std::conditional_t<std::is_pointer_v<T>, uintptr_t,
                                      std::conditional_t<std::is_enum_v<T>, int, T>>;

// These kernels start a step, take microseconds, and keep the GIL. If they released it, the engine's
// thread would take it to commit the last step, and the forward pass would wait for that.
bool keeps_gil(std::string_view name) {
  return name == "advance" || name == "paged_slots" || name == "state_slots";
}

// Binds `kernel`. A call runs at once, and is also appended to any program that is being recorded.
template <class... Arguments>
void expose(nb::module_& module, const char* name, void (*kernel)(Arguments...)) {
  auto launch = [kernel](PythonType<Arguments>... arguments) {
    auto call = [=] { kernel(Arguments(arguments)...); };
    if (recording) recording->push_back(call);
    call();
  };
  if (keeps_gil(name)) module.def(name, launch);
  else module.def(name, launch, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

NB_MODULE(CORE_MODULE, module) {
  nb::set_leak_warnings(false);  // an engine that lasts until the exit still holds its programs
  module.attr("LANES") = core::LANES;
  module.attr("PANEL") = core::PANEL;
  module.def("start_threads", core::start_threads);
  module.def("thread_count", core::thread_count);

  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("__len__", [](const Program& self) { return self.calls.size(); })
      .def("start_recording", [](Program& self) { recording = &self.calls; })
      .def("stop_recording", [](Program&) { recording = nullptr; })
      .def("__call__", &Program::run, nb::call_guard<nb::gil_scoped_release>());

#define EXPOSE(name) expose(module, #name, core::name);
  CORE_KERNELS(EXPOSE)
  EXPOSE(lora)
  EXPOSE(two_way_attention)
  CORE_ENCODER_KERNELS(EXPOSE)
#if defined(CORE_AVX512)
  EXPOSE(bf16_linear)
#endif
}
