# The mock of CUDA's driver. Nothing here is installed.

add_library(cuda_mock SHARED blas.cpp driver.cpp kernels.cpp)
ferrule_compile_options(cuda_mock)
target_compile_features(cuda_mock PRIVATE cxx_std_20)
target_compile_options(cuda_mock PRIVATE -O0)
target_include_directories(cuda_mock PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
