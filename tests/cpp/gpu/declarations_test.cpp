// ferrule declares NVIDIA's interfaces itself. Where their headers are installed, the two must
// agree. Names that both have are ours here, and theirs after `::`.
#include <doctest/doctest.h>

#include <cstddef>

#include "distributed/nccl_api.h"
#include "kernels/gpu/cuda/dnn_graph.h"
#include "kernels/launches/matmul.h"
#include "runtime/cuda/blas_api.h"
#include "runtime/cuda/device_facts.h"
#include "runtime/cuda/dnn_api.h"
#include "runtime/cuda/dnn_backend.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/fft_api.h"

// These come last, as their macros rename functions.
#if __has_include(<cuda.h>) && __has_include(<cublasLt.h>) && __has_include(<cudnn.h>) && \
    __has_include(<cufft.h>) && __has_include(<nccl.h>)
#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <cufft.h>
#include <nccl.h>

// A macro, so that a failure shows both names.
#define SAME(ours, theirs) CHECK(static_cast<long>(ours) == static_cast<long>(theirs))

namespace ferrule::detail::cuda {

TEST_CASE("cuda: the driver's constants are NVIDIA's") {
  SAME(CUresult::InvalidValue, CUDA_ERROR_INVALID_VALUE);
  SAME(CUresult::OutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  SAME(CUresult::NoDevice, CUDA_ERROR_NO_DEVICE);
  SAME(CUresult::NotFound, CUDA_ERROR_NOT_FOUND);
  SAME(CUresult::NotReady, CUDA_ERROR_NOT_READY);
  using enum CUdevice_attribute;
  SAME(MaxThreadsPerBlock, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  SAME(ClockKilohertz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  SAME(Multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  SAME(MemoryClockKilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  SAME(MemoryBusBits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  SAME(CapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  SAME(CapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  SAME(VirtualMemory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  SAME(integrated_attribute, CU_DEVICE_ATTRIBUTE_INTEGRATED);
  SAME(stream_non_blocking, CU_STREAM_NON_BLOCKING);
  SAME(event_disable_timing, CU_EVENT_DISABLE_TIMING);
  SAME(host_portable, CU_MEMHOSTREGISTER_PORTABLE);
  SAME(host_device_map, CU_MEMHOSTREGISTER_DEVICEMAP);
  SAME(host_read_only, CU_MEMHOSTREGISTER_READ_ONLY);
  SAME(granularity_minimum, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  SAME(function_max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  SAME(function_max_dynamic_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  SAME(CUmemLocation{}.type, CU_MEM_LOCATION_TYPE_DEVICE);
  SAME(CUmemAllocationProp{}.type, CU_MEM_ALLOCATION_TYPE_PINNED);
  SAME(CUmemAccessDesc{}.flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  SAME(CUlaunchAttribute::programmatic_stream_serialization,
       CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
}

TEST_CASE("cuda: the driver's structures are NVIDIA's") {
  SAME(sizeof(CUmemAllocationProp), sizeof(::CUmemAllocationProp));
  SAME(offsetof(CUmemAllocationProp, location), offsetof(::CUmemAllocationProp, location));
  SAME(sizeof(CUmemAccessDesc), sizeof(::CUmemAccessDesc));
  SAME(sizeof(CUlaunchAttribute), sizeof(::CUlaunchAttribute));
  SAME(offsetof(CUlaunchAttribute, value), offsetof(::CUlaunchAttribute, value));
  SAME(capture_relaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  SAME(sizeof(CUlaunchConfig), sizeof(::CUlaunchConfig));
  SAME(offsetof(CUlaunchConfig, attribute_count), offsetof(::CUlaunchConfig, numAttrs));
  SAME(sizeof(CUDA_KERNEL_NODE_PARAMS), sizeof(::CUDA_KERNEL_NODE_PARAMS_v2));
  SAME(offsetof(CUDA_KERNEL_NODE_PARAMS, parameters),
       offsetof(::CUDA_KERNEL_NODE_PARAMS_v2, kernelParams));
}

TEST_CASE("cuda: cuBLASLt's declarations are NVIDIA's") {
  SAME(cudaDataType_t::Float16, CUDA_R_16F);
  SAME(cudaDataType_t::BFloat16, CUDA_R_16BF);
  SAME(cudaDataType_t::Float32, CUDA_R_32F);
  SAME(cudaDataType_t::Float64, CUDA_R_64F);
  SAME(cublasComputeType_t::Float32, CUBLAS_COMPUTE_32F);
  SAME(cublasComputeType_t::Float64, CUBLAS_COMPUTE_64F);
  SAME(cublasLtMatmulDescAttributes_t::TransposeA, CUBLASLT_MATMUL_DESC_TRANSA);
  SAME(cublasLtMatmulDescAttributes_t::TransposeB, CUBLASLT_MATMUL_DESC_TRANSB);
  SAME(cublasLtMatmulDescAttributes_t::Epilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
  SAME(cublasLtMatmulDescAttributes_t::Bias, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  SAME(BlasApi::bias_epilogue, CUBLASLT_EPILOGUE_BIAS);
  SAME(cublasLtMatrixLayoutAttribute_t::BatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
  SAME(cublasLtMatrixLayoutAttribute_t::BatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
  using enum cublasLtMatmulPreferenceAttributes_t;
  SAME(WorkspaceBytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  SAME(ReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
  SAME(AlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
  SAME(AlignmentB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
  SAME(AlignmentC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
  SAME(AlignmentD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
  SAME(BlasApi::allocation_failed, CUBLAS_STATUS_ALLOC_FAILED);
  SAME(BlasApi::not_supported, CUBLAS_STATUS_NOT_SUPPORTED);
  SAME(BlasApi::reduce_in_compute_type, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  SAME(BlasApi::reduce_in_any_way, CUBLASLT_REDUCTION_SCHEME_MASK);
  SAME(sizeof(cublasLtMatmulHeuristicResult_t), sizeof(::cublasLtMatmulHeuristicResult_t));
  SAME(offsetof(cublasLtMatmulHeuristicResult_t, workspace_bytes),
       offsetof(::cublasLtMatmulHeuristicResult_t, workspaceSize));
}

#if CUDNN_MAJOR >= 9
TEST_CASE("cuda: cuDNN's declarations are NVIDIA's") {
  SAME(cudnnDataType_t::Float16, CUDNN_DATA_HALF);
  SAME(cudnnDataType_t::BFloat16, CUDNN_DATA_BFLOAT16);
  SAME(cudnnDataType_t::Float32, CUDNN_DATA_FLOAT);
  SAME(cudnnDataType_t::Float64, CUDNN_DATA_DOUBLE);
  SAME(cudnnDataType_t::Int32, CUDNN_DATA_INT32);
  SAME(cudnnDataType_t::Boolean, CUDNN_DATA_BOOLEAN);
  SAME(DnnApi::device_allocation_failed, CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED);
  SAME(DnnGraph::NumericalNote::TensorCores, CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  SAME(DnnGraph::NumericalNote::DownConvertInputs, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS);
  SAME(DnnGraph::NumericalNote::ReducedPrecisionReduction,
       CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
  SAME(DnnGraph::NumericalNote::Fft, CUDNN_NUMERICAL_NOTE_FFT);
  SAME(DnnGraph::NumericalNote::Nondeterministic, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  SAME(DnnGraph::NumericalNote::Winograd, CUDNN_NUMERICAL_NOTE_WINOGRAD);
  SAME(DnnGraph::NumericalNote::WinogradTile4x4, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4);
  SAME(DnnGraph::NumericalNote::WinogradTile6x6, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6);
  SAME(DnnGraph::NumericalNote::WinogradTile13x13, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13);
}

TEST_CASE("cuda: cuDNN's descriptors and their types are NVIDIA's") {
  using namespace dnn_backend;
  SAME(Kind::Pointwise, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  SAME(Kind::Convolution, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  SAME(Kind::Engine, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  SAME(Kind::Configuration, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  SAME(Kind::Heuristics, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  SAME(Kind::Plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  SAME(Kind::ForwardConvolution, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
  SAME(Kind::WeightGradient, CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR);
  SAME(Kind::InputGradient, CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR);
  SAME(Kind::PointwiseOperation, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  SAME(Kind::Graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  SAME(Kind::VariantPack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  SAME(Kind::Tensor, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  SAME(Kind::Matmul, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  SAME(Kind::MatmulOperation, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
  SAME(Kind::Reduction, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  SAME(Kind::ReductionOperation, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
  SAME(Kind::ViewOperation, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR);
  SAME(Type::Handle, CUDNN_TYPE_HANDLE);
  SAME(Type::DataType, CUDNN_TYPE_DATA_TYPE);
  SAME(Type::Boolean, CUDNN_TYPE_BOOLEAN);
  SAME(Type::Int64, CUDNN_TYPE_INT64);
  SAME(Type::Float32, CUDNN_TYPE_FLOAT);
  SAME(Type::Float64, CUDNN_TYPE_DOUBLE);
  SAME(Type::Pointer, CUDNN_TYPE_VOID_PTR);
  SAME(Type::ConvolutionMode, CUDNN_TYPE_CONVOLUTION_MODE);
  SAME(Type::HeuristicsMode, CUDNN_TYPE_HEUR_MODE);
  SAME(Type::NumericalNote, CUDNN_TYPE_NUMERICAL_NOTE);
  SAME(Type::PointwiseMode, CUDNN_TYPE_POINTWISE_MODE);
  SAME(Type::Descriptor, CUDNN_TYPE_BACKEND_DESCRIPTOR);
  SAME(Type::ReductionMode, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE);
}

TEST_CASE("cuda: cuDNN's attributes are NVIDIA's") {
  using namespace dnn_backend;
  SAME(Attribute::PointwiseMode, CUDNN_ATTR_POINTWISE_MODE);
  SAME(Attribute::PointwisePrecision, CUDNN_ATTR_POINTWISE_MATH_PREC);
  SAME(Attribute::PointwiseAxis, CUDNN_ATTR_POINTWISE_AXIS);
  SAME(Attribute::ConvolutionPrecision, CUDNN_ATTR_CONVOLUTION_COMP_TYPE);
  SAME(Attribute::ConvolutionMode, CUDNN_ATTR_CONVOLUTION_CONV_MODE);
  SAME(Attribute::ConvolutionDilations, CUDNN_ATTR_CONVOLUTION_DILATIONS);
  SAME(Attribute::ConvolutionStrides, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  SAME(Attribute::ConvolutionPaddingAfter, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
  SAME(Attribute::ConvolutionPaddingBefore, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  SAME(Attribute::ConvolutionRank, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS);
  SAME(Attribute::HeuristicsMode, CUDNN_ATTR_ENGINEHEUR_MODE);
  SAME(Attribute::HeuristicsGraph, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  SAME(Attribute::HeuristicsResults, CUDNN_ATTR_ENGINEHEUR_RESULTS);
  SAME(Attribute::ConfigurationEngine, CUDNN_ATTR_ENGINECFG_ENGINE);
  SAME(Attribute::PlanHandle, CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
  SAME(Attribute::PlanConfiguration, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  SAME(Attribute::PlanWorkspace, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
  SAME(Attribute::PointwiseOp, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
  SAME(Attribute::PointwiseFirst, CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
  SAME(Attribute::PointwiseSecond, CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
  SAME(Attribute::PointwiseOut, CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
  SAME(Attribute::PointwiseThird, CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
  SAME(Attribute::GraphHandle, CUDNN_ATTR_OPERATIONGRAPH_HANDLE);
  SAME(Attribute::GraphOperations, CUDNN_ATTR_OPERATIONGRAPH_OPS);
  SAME(Attribute::TensorAlignment, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT);
  SAME(Attribute::TensorType, CUDNN_ATTR_TENSOR_DATA_TYPE);
  SAME(Attribute::TensorSizes, CUDNN_ATTR_TENSOR_DIMENSIONS);
  SAME(Attribute::TensorStrides, CUDNN_ATTR_TENSOR_STRIDES);
  SAME(Attribute::TensorId, CUDNN_ATTR_TENSOR_UNIQUE_ID);
  SAME(Attribute::TensorIsVirtual, CUDNN_ATTR_TENSOR_IS_VIRTUAL);
  SAME(Attribute::TensorIsByValue, CUDNN_ATTR_TENSOR_IS_BY_VALUE);
  SAME(Attribute::PointerIds, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  SAME(Attribute::PointerValues, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  SAME(Attribute::PointerWorkspace, CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  SAME(Attribute::EngineNotes, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE);
  SAME(Attribute::MatmulPrecision, CUDNN_ATTR_MATMUL_COMP_TYPE);
  SAME(Attribute::MatmulA, CUDNN_ATTR_OPERATION_MATMUL_ADESC);
  SAME(Attribute::MatmulB, CUDNN_ATTR_OPERATION_MATMUL_BDESC);
  SAME(Attribute::MatmulC, CUDNN_ATTR_OPERATION_MATMUL_CDESC);
  SAME(Attribute::MatmulDescriptor, CUDNN_ATTR_OPERATION_MATMUL_DESC);
  SAME(Attribute::ReductionMode, CUDNN_ATTR_REDUCTION_OPERATOR);
  SAME(Attribute::ReductionPrecision, CUDNN_ATTR_REDUCTION_COMP_TYPE);
  SAME(Attribute::ReductionIn, CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
  SAME(Attribute::ReductionOut, CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
  SAME(Attribute::ReductionOp, CUDNN_ATTR_OPERATION_REDUCTION_DESC);
  SAME(Attribute::ViewIn, CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
  SAME(Attribute::ViewOut, CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
  const auto follow = [](Attribute first, std::initializer_list<int> theirs) {
    for (int ours = static_cast<int>(first); const int each : theirs) CHECK(ours++ == each);
  };
  follow(Attribute::ForwardConvolution,
         {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y});
  follow(Attribute::InputGradient,
         {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
          CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
          CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
          CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
          CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY});
  follow(Attribute::WeightGradient, {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY});
}

TEST_CASE("cuda: cuDNN's modes are NVIDIA's") {
  SAME(dnn_backend::quick_heuristics, CUDNN_HEUR_MODE_A);
  SAME(dnn_backend::fallback_heuristics, CUDNN_HEUR_MODE_FALLBACK);
  SAME(dnn_backend::cross_correlation, CUDNN_CROSS_CORRELATION);
  SAME(DnnGraph::Pointwise::Add, CUDNN_POINTWISE_ADD);
  SAME(DnnGraph::Pointwise::Multiply, CUDNN_POINTWISE_MUL);
  SAME(DnnGraph::Pointwise::Divide, CUDNN_POINTWISE_DIV);
  SAME(DnnGraph::Pointwise::Subtract, CUDNN_POINTWISE_SUB);
  SAME(DnnGraph::Pointwise::Exp, CUDNN_POINTWISE_EXP);
  SAME(DnnGraph::Pointwise::Log, CUDNN_POINTWISE_LOG);
  SAME(DnnGraph::Pointwise::Identity, CUDNN_POINTWISE_IDENTITY);
  SAME(DnnGraph::Pointwise::NotLess, CUDNN_POINTWISE_CMP_GE);
  SAME(DnnGraph::Pointwise::Index, CUDNN_POINTWISE_GEN_INDEX);
  SAME(DnnGraph::Pointwise::Select, CUDNN_POINTWISE_BINARY_SELECT);
  SAME(DnnGraph::Reduction::Sum, CUDNN_REDUCE_TENSOR_ADD);
  SAME(DnnGraph::Reduction::Max, CUDNN_REDUCE_TENSOR_MAX);
}
#endif

TEST_CASE("cuda: cuFFT's and NCCL's declarations are NVIDIA's") {
  SAME(cufftType::Complex, CUFFT_C2C);
  SAME(cufftType::FromReal, CUFFT_R2C);
  SAME(cufftType::ToReal, CUFFT_C2R);
  SAME(FftApi::allocation_failed, CUFFT_ALLOC_FAILED);
  SAME(FftApi::forward, CUFFT_FORWARD);
  SAME(FftApi::inverse, CUFFT_INVERSE);
  SAME(sizeof(NcclApi::Id), sizeof(::ncclUniqueId));
  SAME(NcclApi::in_progress, ncclInProgress);
  constexpr std::array theirs{ncclInt8,   ncclUint8,   ncclInt32,   ncclUint32,  ncclInt64,
                              ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64, ncclBfloat16};
  SAME(nccl_types.size(), theirs.size());
  for (std::size_t i = 0; i < theirs.size(); ++i) SAME(i, theirs[i]);
}

}  // namespace ferrule::detail::cuda
#else
TEST_CASE("cuda: the declarations are NVIDIA's" * doctest::skip()) {}
#endif
