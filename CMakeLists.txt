cmake_minimum_required(VERSION 3.18...4.0)
project(octavo LANGUAGES CXX)

option(OCTAVO_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(OCTAVO_EMULATE_AVX512 "Build the AVX-512 kernels for AVX2, to test them" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS src/octavo/backends/cpu/native/*.cpp)
# Reading the headers takes most of a file's time, so the kernels are compiled a few at once.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 7)
set_source_files_properties(src/octavo/backends/cpu/native/module.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# One module for each instruction set. They share no object code, so the linker cannot hand a
# processor an inline function that was compiled for a later one.
function(add_kernels isa)
  nanobind_add_module(_${isa} NOMINSIZE NOSTRIP ${sources})
  set_target_properties(_${isa} PROPERTIES UNITY_BUILD ON)
  target_compile_definitions(_${isa} PRIVATE OCTAVO_ISA=_${isa})
  # Contraction would let a sum's rounding depend on how the compiler arranged each loop.
  target_compile_options(_${isa} PRIVATE ${ARGN} -ffp-contract=off -fno-math-errno
                                         -fno-strict-aliasing -Wall -Wno-psabi -Wno-uninitialized)
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  if(OCTAVO_SANITIZE)
    set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(_${isa} PRIVATE ${checks} -O1 -g1)
    target_link_options(_${isa} PRIVATE ${checks})
  endif()
  install(TARGETS _${isa} LIBRARY DESTINATION octavo/backends/cpu)
endfunction()

add_kernels(portable)
set(avx2 -mavx2 -mfma -mf16c)
if(OCTAVO_EMULATE_AVX512)
  set(emulated ${avx2} -Og -include ${CMAKE_SOURCE_DIR}/tests/cpu/avx512.h)
  target_compile_definitions(_portable PRIVATE OCTAVO_EMULATE_AVX512)
  add_kernels(avx512 ${emulated})
  add_kernels(avx512vnni ${emulated} -DOCTAVO_EMULATE_VNNI)
  add_kernels(avx512bf16 ${emulated} -D__AVX512BF16__)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512vnni ${avx512} -mavx512vnni)
  set(avx512bf16 ${avx512} -mavx512vnni -mavx512bf16 -mavx512vbmi)
  add_kernels(avx512bf16 ${avx512bf16})
  add_kernels(amx ${avx512bf16} -mavx512fp16 -mamx-tile -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -DOCTAVO_NEON)
endif()
