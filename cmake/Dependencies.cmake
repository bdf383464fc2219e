# The libraries that the build needs. NVIDIA's are opened at run time and are not among them.

macro(ferrule_require package version debian_package)
  find_package(${package} ${version} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR "ferrule needs ${package} ${version} or later. Run `make setup`, or "
                        "install it yourself (on Debian and Ubuntu: ${debian_package}).")
  endif()
endmacro()

find_package(Threads REQUIRED)
ferrule_require(hwy 1.0.3 libhwy-dev)
ferrule_require(fmt 9 libfmt-dev)
ferrule_require(nlohmann_json 3.11 nlohmann-json3-dev)
