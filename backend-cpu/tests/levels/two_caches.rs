//! A model with the features of Gemma 4 and a recurrent layer, in widths that are handed over in tiles. The unit tests share this file.

use everyarch_backend_api::ops::{Epilogue, HeadNorms, Heads, Norm, Recurrence};
use everyarch_backend_api::{
    Activation, Backend, BlockId, BlockTables, Choice, DType, Encoding, KvFormat, KvGroup, Limits, Masks,
    Packing, Precision, Program, ProgramBuilder, Rope, Settings, SlotId, StateGroup, Step, StepResult,
    Weights,
};

const HIDDEN: usize = 64;
const VOCABULARY: usize = 50;
const CONTEXT: usize = 330;

/// Its windows end on odd and even blocks, on both sides of a span's edge.
fn model() -> Program {
    let p = ProgramBuilder::new(DType::BF16);
    let norm = |width| Norm { gain: p.gain(width), epsilon: 1e-6 };
    let group = |size| KvGroup::with_head_size(1, 2, 1, size, Rope::new(vec![0.3; 20]));
    let [mut capped, mut int8, full] = [96, 48, 256].map(group);
    (capped.window, capped.score_cap, capped.value_size) = (Some(41), Some(2.0), 64);
    (int8.window, int8.format) = (Some(41), KvFormat::Int8);
    let mut x = p.scaled_embed(p.matrix(VOCABULARY, HIDDEN), 8.0);
    let add = |x, input| {
        let delta = p.full_linear(input, p.matrix(HIDDEN, p.shape(input).width));
        p.scale_residual(p.add_normed(x, delta, Some(norm(HIDDEN))), p.gain(1))
    };
    let normed = |x| p.read_residual(x, Some(norm(HIDDEN)), Precision::Model);
    for (group, heads) in [(capped, Heads::Qkv), (int8, Heads::Qkv), (full, Heads::Qk)] {
        let (size, qkv) = (group.key_size, p.linear(normed(x), p.matrix(heads.width(&group), HIDDEN)));
        let norms = HeadNorms { query: p.gain(size), key: Some(p.gain(size)), values: true, epsilon: 1e-6 };
        let queries = p.rope_and_cache_with(qkv, heads, Some(norms), p.kv_group(group).layer(0));
        x = add(x, p.attention_with(queries, Some(p.bias(2))));
    }
    let state = StateGroup { layers: 1, key_heads: 1, value_heads: 2, key_size: 24, value_size: 48, taps: 4 };
    let recurrence = Recurrence {
        layer: p.state_layer(state),
        convolution: p.gain(4 * state.channels()),
        log_rates: p.bias(2),
        step_biases: p.bias(2),
        norm: norm(48),
        gate: Activation::Silu,
    };
    let projected = p.linear(normed(x), p.matrix(state.channels() + 2 * (48 + 2), HIDDEN));
    x = add(x, p.delta_rule(projected, projected, recurrence));
    let gelu =
        Epilogue { scale: 0.5, bias: Some(p.bias(2 * HIDDEN)), ..Epilogue::gated(Activation::GeluTanh) };
    let int4 = p.encoded(2 * HIDDEN, HIDDEN, Encoding::Integer(Packing { bits: 4, group: 32 }));
    x = add(x, p.linear_with(normed(x), int4, gelu, Precision::Wide));
    let read_twice = normed(x);
    let [gate, up] = [(); 2].map(|()| p.linear(read_twice, p.matrix(HIDDEN, HIDDEN)));
    x = add(x, p.multiply(gate, up, 0, Activation::Identity));
    p.sample(p.full_linear(p.expose_hidden(normed(p.gather_residual(x))), p.matrix(VOCABULARY, HIDDEN)));
    p.finish().unwrap()
}

/// Steps of under nine rows hand over no tiles. Each way of cutting takes the pool's blocks in another order, so it
/// finds the other cache's bytes in them.
pub(crate) fn compare_cuts(backend: &dyn Backend) {
    let (program, mut settings) = (model(), Settings::default());
    settings.batch_invariant = true;
    let blocks = BlockTables::blocks(program.caches(), CONTEXT, CONTEXT);
    let limits = Limits { tokens: CONTEXT, sequences: 1, outputs: CONTEXT, context: CONTEXT, blocks };
    let mut runner = backend.prepare(&program, Weights::Random, &limits, settings).unwrap();
    let tokens: Vec<_> = (0..CONTEXT).map(|position| (position * position % VOCABULARY) as u32).collect();
    let mut logprobs_and_hidden_rows = |rows: usize| {
        let pool = &mut (0..blocks).map(|block| BlockId(((block + rows) % blocks) as u32));
        let tables = BlockTables::new(program.caches(), CONTEXT, rows, pool);
        let (mut logprobs, mut hidden, mut result) = (vec![], vec![], StepResult::default());
        for (index, tokens) in tokens.chunks(rows).enumerate() {
            let mut step = Step { hidden: true, ..Step::default() };
            for row in step.push_sequence(SlotId(0), (index * rows) as u32, tokens, tables.iter()) {
                step.push_output(row, Choice::Score(1), Some(0), &[]);
            }
            runner.forward(&step).unwrap();
            runner.sample(&Masks::default()).unwrap();
            runner.wait(&mut result).unwrap();
            logprobs.extend(result.samples.iter().map(|sample| sample.logprob));
            hidden.append(&mut result.hidden);
        }
        (logprobs, hidden)
    };
    let wanted = logprobs_and_hidden_rows(7);
    assert!(wanted.0.iter().all(|&logprob| logprob < 0.0) && wanted.1.len() == CONTEXT * HIDDEN);
    for rows in [CONTEXT, 29, 1] {
        assert!(logprobs_and_hidden_rows(rows) == wanted, "steps of {rows} rows");
    }
}
