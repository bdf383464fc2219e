# The libraries that the build needs. NVIDIA's, LAPACK and zlib are opened at run time.

macro(ferrule_require package version target debian_package)
  if(FERRULE_CROSS_HEADERS)  # See scripts/cross.sh.
    add_library(${package}::${target} INTERFACE IMPORTED GLOBAL)
    target_include_directories(${package}::${target} INTERFACE ${FERRULE_CROSS_HEADERS})
    target_compile_definitions(${package}::${target} INTERFACE FMT_HEADER_ONLY)
  else()
    # A package would refuse to stand for an older major version, so the comparison is made here.
    find_package(${package} CONFIG QUIET)
    if(NOT ${package}_FOUND OR ${package}_VERSION VERSION_LESS ${version})
      message(FATAL_ERROR "ferrule needs ${package} ${version} or later. Run `make setup`, or "
                          "install it yourself (on Debian and Ubuntu: ${debian_package}).")
    endif()
  endif()
endmacro()

find_package(Threads REQUIRED)
ferrule_require(hwy 1.0.3 hwy libhwy-dev)
ferrule_require(fmt 9 fmt libfmt-dev)
ferrule_require(nlohmann_json 3.11 nlohmann_json nlohmann-json3-dev)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  ferrule_require(xbyak 6 xbyak libxbyak-dev)
endif()

macro(ferrule_require_header variable header debian_package)
  if(FERRULE_CROSS_HEADERS)
    set(${variable} ${FERRULE_CROSS_HEADERS})
  else()
    find_path(${variable} ${header})
  endif()
  if(NOT ${variable})
    message(FATAL_ERROR "ferrule needs the header ${header}. Run `make setup`, or install it "
                        "yourself (on Debian and Ubuntu: ${debian_package}).")
  endif()
endmacro()

ferrule_require_header(FERRULE_ZLIB_HEADERS zlib.h zlib1g-dev)
ferrule_require_header(FERRULE_XXHASH_HEADERS xxhash.h libxxhash-dev)  # 0.8 or later, inlined.
