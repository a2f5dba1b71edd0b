// Tuned attention for heads of 64.

#include "attention_tile.h"

#define DEFINE(suffix, Format) ATTENTION_KERNELS(64, suffix, Format)
FOR_EACH_FORMAT(DEFINE)
