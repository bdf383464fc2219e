# The extension's type stubs, which are written from the built extension so that they cannot drift.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(stub_folder ${PROJECT_BINARY_DIR}/stubs/core)
set(stub_writer ${PROJECT_SOURCE_DIR}/scripts/write_stubs.py)

add_custom_command(OUTPUT ${stub_folder}/__init__.pyi
  COMMAND Python::Interpreter ${stub_writer} $<TARGET_FILE:ferrule_core> ${stub_folder}
  DEPENDS ferrule_core ${stub_writer}
  COMMENT "Writing the type stubs"
  VERBATIM)
add_custom_target(ferrule_stubs ALL DEPENDS ${stub_folder}/__init__.pyi)
install(DIRECTORY ${stub_folder} DESTINATION ferrule COMPONENT python)
