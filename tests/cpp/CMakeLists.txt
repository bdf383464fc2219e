ferrule_require(doctest 2.4 doctest-dev)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(ferrule_tests ${test_sources})
ferrule_compile_options(ferrule_tests)
# The time goes into compiling the tests, not into running them.
target_compile_options(ferrule_tests PRIVATE -O0)
target_include_directories(ferrule_tests PRIVATE ${PROJECT_SOURCE_DIR}/src .)
target_link_libraries(ferrule_tests PRIVATE
  ferrule doctest::doctest hwy::hwy fmt::fmt-header-only nlohmann_json::nlohmann_json
  Threads::Threads)
add_test(NAME ferrule_tests COMMAND ferrule_tests)
add_test(NAME lost_gpu COMMAND ferrule_tests --no-skip "--test-case=after a fault that CUDA*")
