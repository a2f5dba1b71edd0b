//! The tuned form, chunk by chunk: the convolution and the norms, then the [matrix](super::matrix), then the gated
//! norm. A decode is a chunk of one token.

use std::ops::Range;

use everyarch_backend_api::StateGroup;
use everyarch_backend_api::ops::DeltaRule;

use super::matrix::{Chunk, Factors};
use super::{Layer, Source};
use crate::block_pool::StatePage;
use crate::memory::carve;
use crate::simd::{LANES, Lanes, Simd, activation};

const CHUNK_TOKENS: usize = 64;
const TAPS: usize = StateGroup::MAX_TAPS;
/// Vectors whose exponentials overlap.
const GROUP: usize = 4;
/// Rows are too far apart for the processor to foresee, so they are prefetched this many tokens early.
const AHEAD: usize = 4;

/// Vectors of scratch memory: the taps, and a chunk's tokens with room to end a group.
pub(super) fn scratch(page: StatePage) -> usize {
    (TAPS + CHUNK_TOKENS) * page.channels() + GROUP
}

pub(super) fn advance<S: Simd>(s: S, layer: &Layer<'_>, task: usize, mut scratch: &mut [Lanes]) {
    let ((sequence, head), page) = (layer.locate(task), layer.page);
    // SAFETY: this is the task's one call.
    let (state, source) = unsafe { layer.pages(task) };
    let (front, matrix) = state.split_at_mut(page.matrix().start);
    let taps = carve(&mut scratch, TAPS * page.channels()).as_chunks_mut().0;
    s.enter(
        #[inline(always)]
        || gather_taps(layer, head, taps),
    );
    source.fill(0, front);
    let ([scale, ..], history) = front.split_first_mut().expect("a page starts with its scale");
    if matches!(source, Source::Nothing) {
        *scale = 1.0;
    }
    let next_task = (task + 1).min(layer.step.sequences.len() * layer.group.value_heads - 1);
    let mut first_use = Some((source, layer.pool.address(layer.place(next_task, 0))));

    let mut factors = [Factors::default(); CHUNK_TOKENS];
    for first in sequence.rows.clone().step_by(CHUNK_TOKENS) {
        let rows = first..sequence.rows.end.min(first + CHUNK_TOKENS);
        s.enter(
            #[inline(always)]
            || prepare(s, layer, (head, rows.clone()), (taps, history.as_chunks_mut().0), scratch),
        );
        for (factors, row) in factors.iter_mut().zip(rows.clone()) {
            *factors = Factors::new(*scale, layer.decay_and_rate(row, head));
            *scale = factors.scale;
        }
        let factors = &factors[..rows.len()];
        Chunk { page, tokens: scratch, factors }.advance(s, matrix, first_use.take());
        s.enter(
            #[inline(always)]
            || finish(s, layer, (head, rows), factors, scratch),
        );
    }
}

/// For each vector of a head's channels, its taps. Those that the layer lacks, which are the oldest, and the lanes
/// of padding are zero.
#[inline(always)]
fn gather_taps(layer: &Layer<'_>, head: usize, out: &mut [[Lanes; TAPS]]) {
    let taps = layer.group.taps;
    for ((first, size), place) in layer.runs(head).into_iter().zip(layer.page.runs()) {
        let mut weights = layer.convolution[first * taps..][..size * taps].chunks(LANES * taps);
        for out in &mut out[place] {
            let weights = weights.next().unwrap_or_default();
            if let Some(whole) = weights.first_chunk::<{ LANES * TAPS }>() {
                // With constant indices this becomes a few shuffles.
                for (lane, weights) in whole.as_chunks::<TAPS>().0.iter().enumerate() {
                    for tap in 0..TAPS {
                        out[tap][lane] = weights[tap];
                    }
                }
                continue;
            }
            *out = [[0.0; LANES]; TAPS];
            for (lane, weights) in weights.chunks(taps).enumerate() {
                out[TAPS - taps..].iter_mut().zip(weights).for_each(|(out, &weight)| out[lane] = weight);
            }
        }
    }
}

/// Fills a [`Chunk`]'s tokens, and moves the history on.
#[inline(always)]
fn prepare<S: Simd>(
    s: S,
    layer: &Layer<'_>,
    (head, rows): (usize, Range<usize>),
    (taps, history): (&[[Lanes; TAPS]], &mut [[Lanes; TAPS - 1]]),
    tokens: &mut [Lanes],
) {
    let (page, runs) = (layer.page, layer.runs(head));
    let (stride, count) = (page.channels(), rows.len());
    for (token, row) in tokens.chunks_exact_mut(stride).zip(rows) {
        for ((first, size), place) in runs.into_iter().zip(page.runs()) {
            let inputs = &layer.row(row)[first..][..size];
            if count > 1 {
                s.prefetch_all(inputs.as_ptr().wrapping_add(AHEAD * layer.input.1), size);
            }
            let (taps, history, token) =
                (&taps[place.clone()], &mut history[place.clone()], &mut token[place]);
            token[size.div_ceil(LANES)..].fill([0.0; LANES]);
            s.each_vector(
                inputs,
                #[inline(always)]
                |vector, input| {
                    let (taps, past) = (&taps[vector], &mut history[vector]);
                    let (mut sum, mut later) = (s.mul(s.load(&taps[TAPS - 1]), input), input);
                    for tap in (0..TAPS - 1).rev() {
                        let earlier = s.load(&past[tap]);
                        sum = s.mul_add(s.load(&taps[tap]), earlier, sum);
                        (past[tap], later) = (s.lanes(later), earlier);
                    }
                    token[vector] = s.lanes(sum);
                },
            );
        }
        let z = layer.z(row, head);
        s.prefetch_all(z.as_ptr(), z.len());
    }
    for group in tokens[..(count * stride).next_multiple_of(GROUP)].as_chunks_mut::<GROUP>().0 {
        let mut sums = [s.splat(0.0); GROUP];
        for (sum, lanes) in sums.iter_mut().zip(&*group) {
            *sum = s.load(lanes);
        }
        for (lanes, activated) in group.iter_mut().zip(activation::silu(s, sums)) {
            *lanes = s.lanes(activated);
        }
    }
    for token in tokens.chunks_exact_mut(stride).take(count) {
        for (unit, factor) in token.chunks_exact_mut(page.key_vectors).zip([layer.group.key_size as f32, 1.0])
        {
            let scale = s.splat(((squares(s, unit) + DeltaRule::LENGTH_EPSILON) * factor).sqrt().recip());
            for lanes in unit {
                *lanes = s.lanes(s.mul(s.load(lanes), scale));
            }
        }
    }
}

#[inline(always)]
fn squares<S: Simd>(s: S, vectors: &[Lanes]) -> f32 {
    let mut sums = s.splat(0.0);
    for lanes in vectors {
        sums = s.mul_add(s.load(lanes), s.load(lanes), sums);
    }
    s.sum(sums)
}

/// Norms, gates and stores a chunk's results.
#[inline(always)]
fn finish<S: Simd>(
    s: S,
    layer: &Layer<'_>,
    (head, rows): (usize, Range<usize>),
    factors: &[Factors],
    tokens: &mut [Lanes],
) {
    let (page, size) = (layer.page, layer.group.value_size);
    let vectors = size.div_ceil(LANES);
    let mut scales = [0.0; CHUNK_TOKENS];
    for ((token, factors), scale) in tokens.chunks_exact_mut(page.channels()).zip(factors).zip(&mut scales) {
        let result = &mut token[2 * page.key_vectors..];
        // Squares would overflow without the matrix's scale.
        for lanes in &mut *result {
            *lanes = s.lanes(s.mul(s.load(lanes), s.splat(factors.scale)));
        }
        *scale = (squares(s, result) / size as f32 + layer.epsilon).sqrt().recip();
    }
    for ((token, row), scale) in tokens.chunks_exact_mut(page.channels()).zip(rows).zip(scales) {
        let result = &mut token[2 * page.key_vectors..][..vectors];
        let operands = layer.z(row, head).chunks(GROUP * LANES).zip(layer.gain.chunks(GROUP * LANES));
        for (results, (z, gain)) in result.chunks_mut(GROUP).zip(operands) {
            let mut gates = [s.splat(0.0); GROUP];
            for (vector, gate) in gates.iter_mut().enumerate() {
                *gate = s.load_front(z.get(vector * LANES..).unwrap_or_default(), 0.0);
            }
            let gates = activation::apply(s, layer.gate, gates);
            for ((lanes, gain), gate) in results.iter_mut().zip(gain.chunks(LANES)).zip(gates) {
                let normed = s.mul(s.mul(s.load(lanes), s.splat(scale)), s.load_front(gain, 0.0));
                *lanes = s.lanes(s.mul(normed, gate));
            }
        }
        if let Some(tiling) = layer.tiling {
            let tiled = tiling.row(row);
            for (vector, lanes) in (head * vectors..).zip(&*result) {
                // SAFETY: each head of each row is in one task.
                unsafe { tiled.store(s, &layer.out, vector, s.load(lanes)) };
            }
            continue;
        }
        // SAFETY: the row is the task's, and comes once.
        for (out, lanes) in unsafe { layer.out(row, head) }.chunks_mut(LANES).zip(&*result) {
            s.store_front(s.load(lanes), out);
        }
    }
}
