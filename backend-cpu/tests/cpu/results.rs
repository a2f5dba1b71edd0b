//! What must not change a result.

use everyarch_backend_api::{
    Backend, DType, KvGroup, Masks, Program, ProgramBuilder, Rope, Sampled, Settings, WeightKind, Weights,
};
use everyarch_backend_cpu::Level;

use crate::{LIMITS, PACKINGS, VOCABULARY, compressed_model, open, prepare, run, step};

/// The answer at position 700, reached in steps that end at `cuts`.
fn answer(level: Level, threads: usize, program: &Program, cuts: &[u32]) -> Option<Sampled> {
    open(level, threads).map(|backend| answer_of(&*backend, level, program, cuts))
}

fn answer_of(backend: &dyn Backend, level: Level, program: &Program, cuts: &[u32]) -> Sampled {
    // Only AMX's quantised products depend on this setting.
    let mut settings = Settings::default();
    settings.batch_invariant = level == Level::Amx
        && program.weights().any(|(_, weight)| matches!(weight.kind, WeightKind::Quantised(_)));
    let runner = backend.prepare(program, Weights::Random, &LIMITS, settings);
    let (mut runner, mut results) = (runner.unwrap(), Vec::new());
    let mut start = 0;
    for &end in cuts.iter().chain(&[700]) {
        run(&mut *runner, &step(start..end), &mut results);
        start = end;
    }
    assert!(results[0].token.is_some() && results[0].logprob < 0.0, "{results:?}");
    results[0]
}

#[test]
fn neither_threads_nor_chunks_change_a_bit() {
    for (&level, packing) in Level::ALL.iter().flat_map(|level| PACKINGS.map(|packing| (level, packing))) {
        let program = compressed_model(DType::BF16, packing);
        let whole = answer(level, 1, &program, &[]);
        // The last step of the second is a decode whose context is split over the threads.
        for (threads, cuts) in [(5, &[][..]), (4, &[699]), (2, &[1, 16, 250, 259, 511, 690, 697])] {
            assert_eq!(
                answer(level, threads, &program, cuts),
                whole,
                "{level}, {packing:?}, {threads} threads, {cuts:?}"
            );
        }
    }
}

#[test]
fn handing_over_tiles_changes_no_bit() {
    for level in [Level::Amx, Level::Avx512Bf16] {
        compare_handovers(level, |threads| open(level, threads));
    }
}

/// Steps of under nine rows, and the last layer, keep their activations in f32.
pub(crate) fn compare_handovers(level: Level, open: impl Fn(usize) -> Option<Box<dyn Backend>>) {
    let (Some(one_thread), Some(three_threads)) = (open(1), open(3)) else { return };
    let mixed = [[PACKINGS[1], None], [None, PACKINGS[1]]];
    for [packing, last_packing] in PACKINGS.map(|packing| [packing; 2]).into_iter().chain(mixed) {
        let (p, hidden, inner) = (ProgramBuilder::new(DType::BF16), 96, 4192);
        let cache =
            p.kv_group(KvGroup::new(2, 2, 1, Rope::new((0..24).map(|pair| 0.7f32.powi(pair)).collect())));
        let (table, norm) = (p.matrix(VOCABULARY, hidden), |x| p.rms_norm(x, p.gain(hidden), 1e-5));
        let matrix = |packing, rows, columns| match packing {
            Some(packing) => p.quantised(rows, columns, packing),
            None => p.matrix(rows, columns),
        };
        let mut x = p.embed(table);
        for layer in 0..2 {
            let queries =
                p.rope_and_cache(p.linear(norm(x), matrix(packing, 2 * hidden, hidden)), cache.layer(layer));
            x = p.add(x, p.full_linear(p.attention(queries), matrix(packing, hidden, hidden)));
            let gated = p.gated_linear(norm(x), matrix(packing, 2 * inner, hidden));
            x = p.add(x, p.full_linear(gated, matrix(last_packing, hidden, inner)));
        }
        p.sample(p.full_linear(norm(p.gather_residual(x)), table));
        let (program, few): (_, Vec<_>) = (p.finish().unwrap(), (8..700).step_by(8).collect());
        let wanted = answer_of(&*one_thread, level, &program, &few);
        for cuts in [&[][..], &[9, 26, 58, 91, 156]] {
            let answer = answer_of(&*three_threads, level, &program, cuts);
            assert_eq!(answer, wanted, "{level}, {packing:?}, {last_packing:?}, {cuts:?}");
        }
    }
}

#[test]
fn avx512_with_and_without_vnni_and_avx2_give_the_same_bits() {
    let dtypes = [DType::F16, DType::BF16, DType::F32].into_iter();
    for (dtype, packing) in dtypes.flat_map(|dtype| PACKINGS.map(|packing| (dtype, packing))) {
        let program = compressed_model(dtype, packing);
        // The first differs only in its products of bf16.
        let levels = [Level::Avx512Bf16, Level::Avx512Vnni, Level::Avx512, Level::Avx2];
        let levels = &levels[usize::from(dtype == DType::BF16)..];
        let answers: Vec<_> = levels.iter().filter_map(|&level| answer(level, 2, &program, &[])).collect();
        assert!(answers.windows(2).all(|pair| pair[0] == pair[1]), "{dtype}, {packing:?}: {answers:?}");
    }
}

#[test]
fn a_mask_given_after_the_last_steps_wait_leaves_one_token_and_its_own_logprob() {
    let (mut runner, mut results) =
        (prepare(&*open(Level::Portable, 1).unwrap(), DType::F16, &LIMITS), Vec::new());
    run(&mut *runner, &step(0..5), &mut results);
    let free = results[0];
    for (token, logprob) in free.alternatives().iter().copied() {
        let mut masks = Masks { outputs: vec![0], words: vec![0; VOCABULARY.div_ceil(32)] };
        masks.words[token as usize / 32] = 1 << (token % 32);
        runner.forward(&step(0..4)).unwrap();
        runner.sample().unwrap();
        runner.forward(&step(4..5)).unwrap();
        runner.wait(&mut results).unwrap();
        assert!(runner.mask(&Masks { outputs: vec![1], ..masks.clone() }).is_err());
        runner.mask(&masks).unwrap();
        runner.sample().unwrap();
        runner.wait(&mut results).unwrap();
        assert_eq!((results[0].token, results[0].logprob), (Some(token), logprob));
    }
    for _ in 0..2 {
        run(&mut *runner, &step(4..5), &mut results);
        assert_eq!(results[0], free, "a mask outlived its step");
    }
}
