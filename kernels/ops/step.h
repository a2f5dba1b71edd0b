// The records that the host uploads for each step.
#pragma once

#include "kernel.h"

EXPORT constexpr u32 BLOCK_TOKENS = 16;
EXPORT constexpr u32 NONE = ~0u;

// Set in a row's token when the rest of it is a slot, whose last draw is meant.
EXPORT constexpr u32 FROM_SLOT = 1u << 31;

EXPORT enum class Action : u32 { Skip, Score, Draw, DrawWithPenalties };

EXPORT struct alignas(16) Output {
    u32 row;
    u32 slot;
    Action action;
    u32 scored_token;
    // How many alternatives to report, or NONE for no logprobs.
    u32 alternatives;
    u32 first_bias;
    u32 biases;
    // 0 for greedy.
    float inverse_temperature;
    u32 top_k;
    float top_p;
    // -ln(min_p)
    float max_depth;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    u32 key[2];
};
