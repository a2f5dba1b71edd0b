// Linear over GGUF's types of up to 4 bits.

#include "block_stage.h"
#include "linear_kernels.h"

#define DEFINE(suffix, Format) BASIC_LINEAR_KERNELS(q4_##suffix, Format, IntegerBlocks<Format, 4>)
FOR_EACH_FORMAT(DEFINE)
