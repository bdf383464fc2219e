# The component `library`: the C++ library, its headers, and the package for find_package(ferrule).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/ferrule)

install(TARGETS ferrule EXPORT ferrule COMPONENT library)
install(DIRECTORY include/ferrule TYPE INCLUDE COMPONENT library)
# No dependency shows in the public headers, so the exported target is the whole package.
install(EXPORT ferrule NAMESPACE ferrule:: FILE ferruleConfig.cmake
  DESTINATION ${package_directory} COMPONENT library)
write_basic_package_version_file(ferruleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ferruleConfigVersion.cmake
  DESTINATION ${package_directory} COMPONENT library)
