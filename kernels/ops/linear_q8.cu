// Linear over GGUF's 8-bit and non-linear types.

#include "block_stage.h"
#include "linear_kernels.h"

#define DEFINE(suffix, Format) BASIC_LINEAR_KERNELS(q8_##suffix, Format, IntegerBlocks<Format, 8>)
FOR_EACH_FORMAT(DEFINE)
