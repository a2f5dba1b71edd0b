//! A small model and its steps. `cpu` and `levels` share them.

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::ops::{Mixture, Mlps, Routing};
use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::{
    Activation, BlockId, Choice, DType, Encoding, KvFormat, KvGroup, Limits, Masks, Packing, Program,
    ProgramBuilder, Rope, Runner, SlotId, Step, StepResult,
};

pub(crate) const VOCABULARY: usize = 1003;
/// Dense; integers in groups of one segment, of several, and as long as any row; and blocks of each kind of code.
pub(crate) const ENCODINGS: [Encoding; 7] = [
    Encoding::Dense,
    Encoding::Integer(Packing { bits: 4, group: 32 }),
    Encoding::Integer(Packing { bits: 8, group: 384 }),
    Encoding::Integer(Packing { bits: 4, group: 1120 }),
    Encoding::Blocks(BlockFormat::Q5_K),
    Encoding::Blocks(BlockFormat::NVFP4),
    Encoding::Blocks(BlockFormat::fp8(96)),
];
pub(crate) const LIMITS: Limits = Limits { tokens: 700, sequences: 2, outputs: 4, context: 1024, blocks: 64 };

/// One Llama layer, some experts and a tied head, with no width that is a multiple of 16. With a quantised `encoding`
/// it has an int8 cache and a window.
pub(crate) fn compressed_model(dtype: DType, encoding: Encoding) -> Program {
    let (p, hidden) = (ProgramBuilder::new(dtype), 72);
    let mut group = KvGroup::new(1, 3, 1, Rope::new((0..12).map(|pair| 0.5f32.powi(pair)).collect()));
    if encoding != Encoding::Dense {
        (group.format, group.window) = (KvFormat::Int8, Some(300));
    }
    let (kv, table) = (p.kv_group(group).layer(0), p.encoded(VOCABULARY, hidden, encoding));
    let norm = |x| p.rms_norm(x, p.gain(hidden), 1e-5);
    let matrix = |rows, columns| p.encoded(rows, columns, encoding);
    let x = p.embed(table);
    let heads = p.attention(p.rope_and_cache(p.linear(norm(x), matrix(5 * 24, hidden)), kv));
    let x = p.add(x, p.full_linear(heads, matrix(hidden, hidden)));
    let gated = p.gated_linear(norm(x), matrix(2 * 1100, hidden));
    let x = p.add(x, p.full_linear(gated, matrix(hidden, 1100)));
    let stack = |count, rows, columns| p.stacked(count, rows, columns, encoding);
    let mlps = |count, width| Mlps {
        gate_up: stack(count, 2 * width, hidden),
        down: stack(count, hidden, width),
        biases: None,
    };
    let routing = Routing { chosen: 3, renormalised: true, factors: None };
    let (routed, shared, input) = (mlps(7, 40), Some(mlps(1, 24)), norm(x));
    let mixture = Mixture { routed, routing, shared, activation: Activation::Silu, limit: None, scale: 1.0 };
    let x = p.add(x, p.experts(input, p.full_linear(input, p.matrix(8, hidden)), mixture));
    p.sample(p.full_linear(norm(p.gather_residual(x)), table));
    p.finish().unwrap()
}

/// Some positions of one fixed sequence, with a draw after the last that uses every filter.
pub(crate) fn step(program: &Program, positions: std::ops::Range<u32>) -> Step {
    let tokens: Vec<_> = positions.clone().map(|position| position * 37 % VOCABULARY as u32).collect();
    let table: Vec<_> = (0..64).rev().map(BlockId).collect();
    let sampling =
        Sampling { temperature: 0.8, top_k: 500, top_p: 0.9, presence_penalty: 0.5, ..Sampling::GREEDY };
    let mut step = Step::default();
    let rows = step.push_sequence(
        SlotId(1),
        positions.start,
        &tokens,
        program.caches().iter().map(|&cache| (cache, &table[..])),
    );
    step.push_output(rows.end - 1, Choice::Draw(sampling), Some(5), &[]);
    step.push_restore(SlotId(1), &[1, 2], &[3]);
    step
}

pub(crate) fn run(runner: &mut Runner, step: &Step, result: &mut StepResult) {
    runner.forward(step).unwrap();
    runner.sample(&Masks::default()).unwrap();
    runner.wait(result).unwrap();
}
