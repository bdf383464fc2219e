// The instruction sets that the kernels are built for. It goes before any Highway header.
//
// All have vectors of a fixed size, 128 bits or more, so the kernels may keep them in arrays.
#pragma once

#if defined(__x86_64__)
// SSE4.2 is the least that a processor must have, as it is for NumPy.
#define HWY_WANT_SSE4 1
#define HWY_DISABLE_PCLMUL_AES 1
#ifndef __AVX512F__
#define HWY_DISABLED_TARGETS (HWY_AVX3 - 1)  // Lower bits are newer sets.
#endif
#else
#define HWY_COMPILE_ONLY_STATIC 1
#if defined(__ARM_FEATURE_SVE)
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#endif
#endif
