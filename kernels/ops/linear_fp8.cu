// Linear over FP8 weights.

#include "block_stage.h"
#include "linear_kernels.h"

#define DEFINE(suffix, Format) BASIC_LINEAR_KERNELS(fp8_##suffix, Format, Fp8Weights<Format>)
FOR_EACH_FORMAT(DEFINE)
