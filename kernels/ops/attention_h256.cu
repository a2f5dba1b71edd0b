// Tuned attention for heads of 256.

#include "attention_tile.h"

#define DEFINE(suffix, Format) ATTENTION_KERNELS(256, suffix, Format)
FOR_EACH_FORMAT(DEFINE)
