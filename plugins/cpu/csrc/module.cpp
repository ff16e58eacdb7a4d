// The Python module for one instruction set. Tensors cross as addresses, so it links to no libtorch.
#include <nanobind/nanobind.h>

#include <functional>
#include <type_traits>

#include "kernels.h"
#include "threads.h"

namespace nb = nanobind;

namespace {

// Kernel calls with their arguments frozen.
using Calls = std::vector<std::function<void()>>;

thread_local Calls* recording = nullptr;

// A template, so that the modules of several instruction sets can share a process.
template <int LANES, int ACCUMULATORS>
struct ProgramFor {
  Calls calls;

  void run() const {
    for (const auto& call : calls) call();
  }
};

using Program = ProgramFor<core::LANES, core::ACCUMULATORS>;

template <class T>
using Wire = std::conditional_t<std::is_pointer_v<T>, uintptr_t,
                                std::conditional_t<std::is_enum_v<T>, int, T>>;

// Exposes `kernel`. It runs at once, and also joins the program that this thread is recording.
template <class... Arguments>
void expose(nb::module_& module, const char* name, void (*kernel)(Arguments...)) {
  auto launch = [kernel](Wire<Arguments>... arguments) {
    auto call = [=] { kernel(Arguments(arguments)...); };
    if (recording) recording->push_back(call);
    call();
  };
  module.def(name, launch, nb::call_guard<nb::gil_scoped_release>());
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
#if defined(CORE_AVX512)
  EXPOSE(paired_linear)
#endif
}
