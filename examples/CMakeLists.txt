# A project that uses an installed ferrule:
#
#   cmake -S . -B build/library && cmake --build build/library
#   cmake --install build/library --prefix ~/.local
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=~/.local && cmake --build build/examples
cmake_minimum_required(VERSION 3.24)
project(ferrule_examples LANGUAGES CXX)

find_package(ferrule 0.1 REQUIRED)
enable_testing()

# Each example checks its own result, and exits with 1 if it is wrong.
foreach(example IN ITEMS arrays custom_kernel training)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE ferrule::ferrule)
  add_test(NAME ${example} COMMAND ${example})
endforeach()
