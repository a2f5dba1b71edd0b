// Tuned attention for heads of 512.

#include "attention_tile.h"

#define DEFINE(suffix, Format) ATTENTION_KERNELS(512, suffix, Format)
FOR_EACH_FORMAT(DEFINE)
