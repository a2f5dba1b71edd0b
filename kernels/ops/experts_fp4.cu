// Experts over NVFP4 and MXFP4 weights.

#include "block_stage.h"
#include "experts_kernels.h"

#define DEFINE(suffix, Format) EXPERTS_KERNELS(fp4_##suffix, Format, Fp4Weights<Format>)
FOR_EACH_FORMAT(DEFINE)
