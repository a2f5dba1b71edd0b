//! What must not change a result.

use everyarch_backend_api::{
    Backend, DType, Encoding, KvGroup, Program, ProgramBuilder, Rope, Sampled, Settings, StepResult, Weights,
};
use everyarch_backend_cpu::Level;

use crate::layer::{ENCODINGS, LIMITS, VOCABULARY, compressed_model, run, step};
use crate::open;

/// The answer at position 700, reached in steps that end at `cuts`.
fn answer(level: Level, threads: usize, program: &Program, cuts: &[u32]) -> Sampled {
    answer_of(&*open(level, threads), level, program, cuts)
}

fn answer_of(backend: &dyn Backend, level: Level, program: &Program, cuts: &[u32]) -> Sampled {
    // Only AMX's quantised products depend on this setting.
    let mut settings = Settings::default();
    settings.batch_invariant = level == Level::Amx
        && program
            .weights()
            .any(|(_, weight)| weight.encoding().is_some_and(|encoding| encoding != Encoding::Dense));
    let runner = backend.prepare(program, Weights::Random, &LIMITS, settings);
    let (mut runner, mut results) = (runner.unwrap(), StepResult::default());
    let mut start = 0;
    for &end in cuts.iter().chain(&[700]) {
        run(&mut runner, &step(program, start..end), &mut results);
        start = end;
    }
    assert!(results.samples[0].token.is_some() && results.samples[0].logprob < 0.0, "{results:?}");
    results.samples[0]
}

pub(crate) fn compare_threads_and_chunks(level: Level) {
    for encoding in ENCODINGS {
        let program = compressed_model(DType::BF16, encoding);
        let whole = answer(level, 1, &program, &[]);
        // The last step of the second is a decode whose context is split over the threads.
        for (threads, cuts) in [(5, &[][..]), (4, &[699]), (2, &[1, 16, 250, 259, 511, 690, 697])] {
            assert_eq!(
                answer(level, threads, &program, cuts),
                whole,
                "{level}, {encoding:?}, {threads} threads, {cuts:?}"
            );
        }
    }
}

/// Steps of under nine rows, and the last layer, keep their activations in f32.
pub(crate) fn compare_handovers(level: Level, open: impl Fn(usize) -> Box<dyn Backend>) {
    let (one_thread, three_threads) = (open(1), open(3));
    let mixed = [[ENCODINGS[1], Encoding::Dense], [Encoding::Dense, ENCODINGS[1]]];
    for [encoding, last_encoding] in ENCODINGS.map(|encoding| [encoding; 2]).into_iter().take(5).chain(mixed)
    {
        let (p, hidden, inner) = (ProgramBuilder::new(DType::BF16), 96, 4192);
        let cache =
            p.kv_group(KvGroup::new(2, 2, 1, Rope::new((0..24).map(|pair| 0.7f32.powi(pair)).collect())));
        let (table, norm) = (p.matrix(VOCABULARY, hidden), |x| p.rms_norm(x, p.gain(hidden), 1e-5));
        let matrix = |encoding, rows, columns| p.encoded(rows, columns, encoding);
        let mut x = p.embed(table);
        for layer in 0..2 {
            let queries =
                p.rope_and_cache(p.linear(norm(x), matrix(encoding, 2 * hidden, hidden)), cache.layer(layer));
            x = p.add(x, p.full_linear(p.attention(queries), matrix(encoding, hidden, hidden)));
            let gated = p.gated_linear(norm(x), matrix(encoding, 2 * inner, hidden));
            x = p.add(x, p.full_linear(gated, matrix(last_encoding, hidden, inner)));
        }
        p.sample(p.full_linear(norm(p.gather_residual(x)), table));
        let (program, few): (_, Vec<_>) = (p.finish().unwrap(), (8..700).step_by(8).collect());
        let wanted = answer_of(&*one_thread, level, &program, &few);
        for cuts in [&[][..], &[9, 26, 58, 91, 156]] {
            let answer = answer_of(&*three_threads, level, &program, cuts);
            assert_eq!(answer, wanted, "{level}, {encoding:?}, {last_encoding:?}, {cuts:?}");
        }
    }
}

pub(crate) fn compare_with_avx2(level: Level) {
    // That level's products of bf16 are its own.
    let dtypes = [DType::F16, DType::BF16, DType::F32].into_iter();
    for dtype in dtypes.filter(|&dtype| (level, dtype) != (Level::Avx512Bf16, DType::BF16)) {
        for encoding in ENCODINGS {
            let program = compressed_model(dtype, encoding);
            assert_eq!(
                answer(level, 2, &program, &[]),
                answer(Level::Avx2, 2, &program, &[]),
                "{dtype}, {encoding:?}"
            );
        }
    }
}
