// Linear over NVFP4 and MXFP4 weights.

#include "block_stage.h"
#include "linear_kernels.h"

// In f16, unpacking takes a few more registers.
template <>
inline constexpr bool IS_CROWDED<Fp4Weights<arch::F16>> = arch::LANE_ROWS > 1;

#define DEFINE(suffix, Format) BASIC_LINEAR_KERNELS(fp4_##suffix, Format, Fp4Weights<Format>)
FOR_EACH_FORMAT(DEFINE)
