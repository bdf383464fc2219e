add_library(parsers OBJECT parsers.cpp)
target_include_directories(parsers PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_compile_options(parsers PUBLIC ${ferrule_flags})
target_link_libraries(parsers PUBLIC ferrule fmt::fmt nlohmann_json::nlohmann_json)

add_executable(findings_test findings_test.cpp)
target_link_libraries(findings_test PRIVATE test_runner parsers)
target_compile_definitions(findings_test PRIVATE
  FERRULE_FINDINGS="${CMAKE_CURRENT_SOURCE_DIR}/findings")
add_test(NAME findings COMMAND findings_test)

if(FERRULE_BUILD_FUZZER)
  add_executable(fuzzer fuzzer.cpp)
  target_link_libraries(fuzzer PRIVATE parsers)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # Only what reads and checks the input guides the search.
  set(guides ${sources})
  list(FILTER guides INCLUDE REGEX "/src/(io|ops|transforms)/|/src/base/sizes")
  set_source_files_properties(${guides} TARGET_DIRECTORY ferrule PROPERTIES
    COMPILE_OPTIONS -fsanitize=fuzzer-no-link SKIP_PRECOMPILE_HEADERS ON)
else()
  target_compile_options(parsers PRIVATE -O0)
endif()
