// Linear over GGUF's types of 5 and 6 bits.

#include "block_stage.h"
#include "linear_kernels.h"

#define DEFINE(suffix, Format) BASIC_LINEAR_KERNELS(q6_##suffix, Format, IntegerBlocks<Format, 6>)
FOR_EACH_FORMAT(DEFINE)
