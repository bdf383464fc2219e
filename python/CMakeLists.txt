# The extension `ferrule.core`, and the component `python`: the extension with the libraries it needs.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_ROOT)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind 3.1 CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python extension needs nanobind 3.1 or later. Run `make setup`, or "
                      "`${Python_EXECUTABLE} -m pip install nanobind`.")
endif()

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS src/*.cpp)
# A domain of its own keeps its exception translator apart from other extensions'.
nanobind_add_module(ferrule_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN ferrule ${binding_sources})
ferrule_compile_options(ferrule_core)
ferrule_precompile_headers(ferrule_core)
target_include_directories(ferrule_core PRIVATE src)
target_include_directories(ferrule_core SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/third_party)
target_link_libraries(ferrule_core PRIVATE ferrule)
set_target_properties(ferrule_core PROPERTIES OUTPUT_NAME core)

if(APPLE)
  set(own_folder @loader_path)
else()
  set(own_folder $ORIGIN)
  target_compile_options(ferrule_core PRIVATE -fno-plt)
  # With a RUNPATH the loader would pass over the newer libstdc++ beside a conda's Python, and the
  # packages that need that one could then not be imported.
  target_link_options(ferrule_core PRIVATE LINKER:--disable-new-dtags)
endif()
set_property(TARGET ferrule_core ferrule APPEND PROPERTY INSTALL_RPATH ${own_folder})
install(TARGETS ferrule_core ferrule LIBRARY DESTINATION ferrule COMPONENT python)

# A wheel holds no links, so each library is copied under the name that the loader asks for.
foreach(library hwy::hwy fmt::fmt)
  get_target_property(library_type ${library} TYPE)
  if(library_type STREQUAL "SHARED_LIBRARY")
    get_target_property(library_path ${library} LOCATION)
    file(REAL_PATH ${library_path} library_path)
    install(FILES ${library_path} DESTINATION ferrule COMPONENT python
      RENAME $<TARGET_SONAME_FILE_NAME:${library}>)
  endif()
endforeach()

# The notices of the libraries that go into the package, where the system has them.
foreach(package libfmt-dev libhwy-dev libxbyak-dev libxxhash-dev nlohmann-json3-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION ferrule/licenses COMPONENT python
    RENAME ${package}.txt OPTIONAL)
endforeach()
install(FILES ${PROJECT_SOURCE_DIR}/third_party/dlpack/LICENSE DESTINATION ferrule/licenses
  COMPONENT python RENAME dlpack.txt)
file(GLOB nanobind_license ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
if(nanobind_license)
  install(FILES ${nanobind_license} DESTINATION ferrule/licenses COMPONENT python
    RENAME nanobind.txt)
endif()
