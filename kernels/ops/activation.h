// Every activation, as one formula whose constants the host picks, so that an unrolled epilogue has no branch
// for each. backend-gpu/src/activation.rs has them.
#pragma once

#include "kernel.h"

// Past the root of this, every sigmoid whose argument is not linear has reached 0 or 1.
EXPORT constexpr u32 LARGEST_SQUARE = 36;

// quadratic(x) / (1 + 2^(x * cubic(x^2))) + offset. Coefficients start with the constant one.
EXPORT struct Activation {
    float quadratic[3];
    float cubic[4];
    float offset;

    DEVICE float of(float x) const {
        float square = __builtin_fminf(x * x, LARGEST_SQUARE);
        float slope = fma(fma(fma(cubic[3], square, cubic[2]), square, cubic[1]), square, cubic[0]);
        float sigmoid = arch::reciprocal(1.0f + arch::exp2(slope * x));
        return fma(fma(fma(quadratic[2], x, quadratic[1]), x, quadratic[0]), sigmoid, offset);
    }
};
