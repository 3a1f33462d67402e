cmake_minimum_required(VERSION 3.18)
project(bitlane LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(KERNELS ${CMAKE_CURRENT_SOURCE_DIR}/src/bitlane/kernels)
include_directories(${KERNELS})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(Threads REQUIRED)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_executor NOMINSIZE STABLE_ABI ${KERNELS}/executor/module.cpp)
target_link_libraries(_executor PRIVATE Threads::Threads)
install(TARGETS _executor DESTINATION bitlane)

# The threads and barriers under gpu-sim, whose kernels are compiled at run time.
add_library(gpu_sim SHARED ${KERNELS}/gpu/sim/fibers.cpp ${KERNELS}/gpu/sim/gemm.cpp)
target_compile_options(gpu_sim PRIVATE -Wall)
install(TARGETS gpu_sim DESTINATION bitlane)

# One library an instruction set, all from the same source. Only the one in use is ever loaded, so no instruction
# that the processor lacks can leak out through an inline function or a static initializer.
file(GLOB_RECURSE CPU_SOURCES CONFIGURE_DEPENDS ${KERNELS}/cpu/*.cpp)
function(add_cpu_kernels isa)
  add_library(cpu_${isa} MODULE ${CPU_SOURCES})
  string(TOUPPER ${isa} ISA)
  target_compile_definitions(cpu_${isa} PRIVATE BL_${ISA})
  target_compile_options(cpu_${isa} PRIVATE -Wall -Wno-psabi -fno-exceptions -fno-math-errno -fno-trapping-math
                         -fno-strict-aliasing -ffp-contract=fast ${ARGN})
  install(TARGETS cpu_${isa} DESTINATION bitlane)
endfunction()

# Its loops say how they are unrolled; -O3 only adds a half to the longest compile.
set_source_files_properties(${KERNELS}/cpu/mul_mat/block_codecs.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ftree-vectorize")

add_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mbmi2)
  add_cpu_kernels(avx2 ${AVX2})
  add_cpu_kernels(avx512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512vbmi
                  -mavx512vbmi2 -mgfni)
  # Only this file uses these, and it asks the processor before it runs.
  set_source_files_properties(${KERNELS}/cpu/mul_mat/amx.cpp PROPERTIES COMPILE_OPTIONS
                              "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,cpu_avx512>:-mamx-tile;-mamx-bf16;-mavx512bf16>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduling, which is off on x86, decodes far ahead and then spills.
  add_cpu_kernels(neon -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
