# The stand-in for Metal, and the tests that need it. Nothing here is installed.

file(GLOB stand_in_sources CONFIGURE_DEPENDS stand_in/*.cpp)
# What the library has for running Metal kernels on the CPU. Its copy may not be loaded.
set(shared_sources host/subprocess.cpp host/threadgroup.cpp msl/tokens.cpp)
list(TRANSFORM shared_sources PREPEND ${PROJECT_SOURCE_DIR}/src/custom/)
add_library(metal_stand_in SHARED ${stand_in_sources} ${shared_sources})
target_include_directories(metal_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/src)
ferrule_compile_options(metal_stand_in)
ferrule_precompile_headers(metal_stand_in)
target_compile_options(metal_stand_in PRIVATE -fno-semantic-interposition)
target_compile_definitions(metal_stand_in PRIVATE
  STAND_IN_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/include"
  STAND_IN_DEFAULT_CACHE="${CMAKE_CURRENT_BINARY_DIR}/kernels")
target_link_libraries(metal_stand_in PRIVATE fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
# Kernels find the maths library through it.
target_link_options(metal_stand_in PRIVATE LINKER:--no-as-needed)

add_executable(metal_tests driver_test.cpp rules_test.cpp)
target_link_libraries(metal_tests PRIVATE metal_stand_in test_runner)

# `make test-metal` runs the tests with this label.
function(ferrule_metal_test name environment)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS metal
    ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:metal_stand_in>;${environment}")
endfunction()

ferrule_metal_test(metal_driver "" metal_tests)
ferrule_metal_test(metal_runtime "" ferrule_tests --source-file-exclude=*/kernels/*,*/gpu/*,*/base/*)
ferrule_metal_test(metal_ops KERNEL_TESTS_ON=gpu ferrule_tests --source-file=*/map_ops_test.cpp)
ferrule_metal_test(metal_kernels KERNEL_TESTS_ON=gpu
  ferrule_tests --source-file=*/kernels/* --source-file-exclude=*/map_ops_test.cpp)
ferrule_metal_test(metal_accelerators "KERNEL_TESTS_ON=gpu;STAND_IN_GPU=applegpu_g17s"
  ferrule_tests --source-file=*/matmul_test.cpp)
ferrule_metal_test(accelerate "" ferrule_tests --source-file=*/matmul_test.cpp)
