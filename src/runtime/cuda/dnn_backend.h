// The constants of cuDNN's graph API that ferrule uses.
#pragma once

namespace ferrule::detail::cuda::dnn_backend {

// These are cudnnBackendDescriptorType_t, cudnnBackendAttributeType_t and
// cudnnBackendAttributeName_t.
enum class Kind : int {
  Pointwise = 0,
  Convolution = 1,
  Engine = 2,
  Configuration = 3,
  Heuristics = 4,
  Plan = 5,
  ForwardConvolution = 10,
  WeightGradient = 11,
  InputGradient = 12,
  PointwiseOperation = 13,
  Graph = 15,
  VariantPack = 16,
  Tensor = 17,
  Matmul = 18,
  MatmulOperation = 19,
  Reduction = 21,
  ReductionOperation = 22,
  ViewOperation = 31,
};
enum class Type : int {
  Handle = 0,
  DataType = 1,
  Boolean = 2,
  Int64 = 3,
  Float32 = 4,
  Float64 = 5,
  Pointer = 6,
  ConvolutionMode = 7,
  HeuristicsMode = 8,
  NumericalNote = 11,
  PointwiseMode = 14,
  Descriptor = 15,
  ReductionMode = 18
};
enum class Attribute : int {
  PointwiseMode = 0,
  PointwisePrecision = 1,
  PointwiseAxis = 9,
  ConvolutionPrecision = 100,
  ConvolutionMode = 101,
  ConvolutionDilations = 102,
  ConvolutionStrides = 103,
  ConvolutionPaddingAfter = 104,
  ConvolutionPaddingBefore = 105,
  ConvolutionRank = 106,
  HeuristicsMode = 200,
  HeuristicsGraph = 201,
  HeuristicsResults = 202,
  ConfigurationEngine = 300,
  PlanHandle = 400,
  PlanConfiguration = 401,
  PlanWorkspace = 402,
  // Each pass has six: alpha, beta, the convolution, the weights, the input and the output.
  ForwardConvolution = 700,
  InputGradient = 706,
  WeightGradient = 712,
  PointwiseOp = 750,
  PointwiseFirst = 751,
  PointwiseSecond = 752,
  PointwiseOut = 753,
  PointwiseThird = 758,
  GraphHandle = 800,
  GraphOperations = 801,

  TensorAlignment = 900,
  TensorType = 901,
  TensorSizes = 902,
  TensorStrides = 903,
  TensorId = 906,
  TensorIsVirtual = 907,
  TensorIsByValue = 908,
  PointerIds = 1000,
  PointerValues = 1001,
  PointerWorkspace = 1003,
  EngineNotes = 1303,
  MatmulPrecision = 1500,
  MatmulA = 1520,
  MatmulB = 1521,
  MatmulC = 1522,
  MatmulDescriptor = 1523,
  ReductionMode = 1600,
  ReductionPrecision = 1601,
  ReductionIn = 1610,
  ReductionOut = 1611,
  ReductionOp = 1612,
  ViewIn = 2200,
  ViewOut = 2201,
};
inline constexpr int quick_heuristics = 3;
inline constexpr int fallback_heuristics = 2;
inline constexpr int cross_correlation = 1;

}  // namespace ferrule::detail::cuda::dnn_backend
