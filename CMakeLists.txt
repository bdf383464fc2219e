cmake_minimum_required(VERSION 3.24)
project(ferrule VERSION 0.1.0 LANGUAGES CXX)

option(FERRULE_BUILD_PYTHON "Build the Python extension" OFF)
option(FERRULE_BUILD_TESTS "Build the C++ tests, examples and benchmarks" OFF)
option(FERRULE_BUILD_FUZZER "With the tests and clang, build the fuzzer" OFF)
option(FERRULE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# -O3 doubles the build's time, and the hot loops are vectorised by hand.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/Dependencies.cmake)

# Applies to all of the project's own targets. No contraction, so that fusing ops changes no bit.
set(ferrule_flags -Wall -Wextra -Wshadow -Werror=switch -ffp-contract=off -fno-math-errno
  $<$<BOOL:${FERRULE_WERROR}>:-Werror>)
function(ferrule_compile_options target)
  target_compile_options(${target} PRIVATE ${ferrule_flags})
endfunction()

# Other compilers parse every header anew, and so show an include that a source lacks.
function(ferrule_precompile_headers target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.h)
  endif()
endfunction()

add_library(ferrule SHARED)
add_library(ferrule::ferrule ALIAS ferrule)
ferrule_compile_options(ferrule)
ferrule_precompile_headers(ferrule)
target_compile_features(ferrule PUBLIC cxx_std_20)
target_include_directories(ferrule
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(ferrule PRIVATE
  hwy::hwy fmt::fmt nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(ferrule SYSTEM PRIVATE ${FERRULE_XXHASH_HEADERS})
if(TARGET xbyak::xbyak)
  target_link_libraries(ferrule PRIVATE xbyak::xbyak)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Calls inside the library are direct: making a node is a handful of them.
  target_compile_options(ferrule PRIVATE -fno-semantic-interposition -fno-plt)
  if(NOT FERRULE_CROSS_HEADERS)  # zig's linker lacks it.
    target_link_options(ferrule PRIVATE LINKER:-Bsymbolic-functions)
  endif()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
target_sources(ferrule PRIVATE ${sources})
set_source_files_properties(src/base/version.cpp PROPERTIES
  COMPILE_DEFINITIONS FERRULE_VERSION="${PROJECT_VERSION}" SKIP_PRECOMPILE_HEADERS ON)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Or the chains of instructions that these loops compute together would not be interleaved.
  set_source_files_properties(src/kernels/cpu/elementwise/vector_loops.cpp PROPERTIES
    COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure" SKIP_PRECOMPILE_HEADERS ON)
endif()
include(cmake/GpuSources.cmake OPTIONAL)
include(cmake/Install.cmake)

if(FERRULE_BUILD_PYTHON)
  add_subdirectory(python)
  include(cmake/Stubs.cmake)
endif()
if(FERRULE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/examples)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(tests/cuda_mock)
    add_subdirectory(tests/fuzz)
    add_subdirectory(tests/metal)
  endif()
  add_executable(bench_allocator bench/allocator.cpp)
  ferrule_compile_options(bench_allocator)
  target_link_libraries(bench_allocator PRIVATE ferrule)
endif()
