// Experts over FP8 weights.

#include "block_stage.h"
#include "experts_kernels.h"

#define DEFINE(suffix, Format) EXPERTS_KERNELS(fp8_##suffix, Format, Fp8Weights<Format>)
FOR_EACH_FORMAT(DEFINE)
