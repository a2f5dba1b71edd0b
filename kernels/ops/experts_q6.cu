// Experts over GGUF's types of 5 and 6 bits.

#include "block_stage.h"
#include "experts_kernels.h"

#define DEFINE(suffix, Format) EXPERTS_KERNELS(q6_##suffix, Format, IntegerBlocks<Format, 6>)
FOR_EACH_FORMAT(DEFINE)
