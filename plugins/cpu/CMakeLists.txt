cmake_minimum_required(VERSION 3.21)
project(core_cpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_detect csrc/detect.cpp)
install(TARGETS _detect LIBRARY DESTINATION core_cpu)

# Each instruction set is a module of its own, so that the linker can never pick one set's copy
# of an inline function for another's use.
function(add_kernels isa)
  string(TOUPPER ${isa} upper)
  nanobind_add_module(_${isa} NOMINSIZE
    csrc/module.cpp csrc/threads.cpp
    csrc/integers.cpp csrc/int8_linear.cpp
    csrc/linear.cpp csrc/attention.cpp csrc/latent.cpp csrc/blocks.cpp csrc/recurrent.cpp
    csrc/lora.cpp csrc/compressed.cpp csrc/streams.cpp csrc/encoder.cpp
    csrc/experts.cpp csrc/rowwise.cpp csrc/sampling.cpp csrc/logits.cpp csrc/slots.cpp)
  target_compile_definitions(_${isa} PRIVATE CORE_${upper} CORE_MODULE=_${isa})
  target_compile_options(_${isa} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION core_cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # GCC 12 warns about its own AVX-512 headers.
  target_compile_options(_avx512 PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  target_sources(_avx512 PRIVATE csrc/bf16_linear.cpp)
  set_source_files_properties(csrc/bf16_linear.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512bf16;-mamx-tile;-mamx-bf16")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon)
endif()
