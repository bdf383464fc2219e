ferrule_require(doctest 2.4 doctest doctest-dev)

# doctest's entry point, and all that a program of tests needs.
add_library(test_runner OBJECT main.cpp)
target_compile_options(test_runner PUBLIC ${ferrule_flags}
  # The time goes into compiling the tests, not into running them.
  -O0)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # For std::jthread, in libc++ before version 20.
  target_compile_definitions(test_runner PUBLIC _LIBCPP_ENABLE_EXPERIMENTAL)
endif()
target_include_directories(test_runner PUBLIC ${PROJECT_SOURCE_DIR}/src .)
target_link_libraries(test_runner PUBLIC
  ferrule doctest::doctest hwy::hwy fmt::fmt nlohmann_json::nlohmann_json
  Threads::Threads)

file(GLOB test_sources CONFIGURE_DEPENDS */*.cpp)
add_executable(ferrule_tests ${test_sources})
target_link_libraries(ferrule_tests PRIVATE test_runner)
ferrule_precompile_headers(ferrule_tests)
set_source_files_properties(transforms/transforms_test.cpp PROPERTIES
  COMPILE_DEFINITIONS FERRULE_TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
if(FERRULE_CROSS_HEADERS)
  # zig puts a libc++ into each shared library too, and two in one process do not work.
  target_sources(ferrule_tests PRIVATE $<TARGET_OBJECTS:ferrule>)
endif()
add_test(NAME ferrule_tests COMMAND ferrule_tests --test-suite-exclude=nvrtc,cuda)
add_test(NAME cuda_kernels_compile COMMAND ferrule_tests --test-suite=nvrtc)
add_test(NAME cuda_driver COMMAND ferrule_tests --test-suite=cuda)
set_tests_properties(cuda_kernels_compile cuda_driver PROPERTIES
  SKIP_REGULAR_EXPRESSION "test cases: +0 ")
add_test(NAME lost_gpu COMMAND ferrule_tests --no-skip "--test-case=after a fault that CUDA*")
set_tests_properties(lost_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "there is no CUDA device")
add_test(NAME gpu_kernels COMMAND ferrule_tests --source-file=*/kernels/*)
set_tests_properties(gpu_kernels PROPERTIES
  ENVIRONMENT KERNEL_TESTS_ON=gpu SKIP_REGULAR_EXPRESSION "there is no device gpu")

# Where NVIDIA's headers are installed, ferrule's own declarations are compared with them.
find_path(FERRULE_CUDA_HEADERS cuda.h PATHS /usr/local/cuda/include NO_DEFAULT_PATH)
if(FERRULE_CUDA_HEADERS AND NOT CMAKE_CROSSCOMPILING)
  set_source_files_properties(
    gpu/declarations_test.cpp gpu/signatures_test.cpp gpu/solver_declarations_test.cpp
    PROPERTIES COMPILE_OPTIONS "-isystem;${FERRULE_CUDA_HEADERS}")
endif()
