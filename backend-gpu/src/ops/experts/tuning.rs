//! Finds the fastest way to run each shape of mixture, among those that give the right result.

use everyarch_backend_api::{DType, Result};

use super::Mixtures;
use super::layer::Layer;
use super::planner::{Choice, ROW_CLASSES, Sizes};
use crate::abi::stride_of;
use crate::tuning::{CACHE_TURNS, Session, Trial, agree, challengers, is_worth_timing};
use crate::weights::Stored;

pub(super) fn tune(trial: &mut Trial<'_>, session: &mut Session) -> Result<()> {
    let (program, state) = (trial.program, trial.states.get::<Mixtures>());
    let is_timed = |layer: &&Layer| {
        layer.choose(&state.planner, 1) != Choice::Plain
            && is_worth_timing(program, program.weight(layer.op.mixture.routed.down))
    };
    // Each shape's ops, all on the buffers of the first.
    let mut shapes: Vec<Vec<Layer>> = vec![];
    for layer in state.all.iter().filter(is_timed) {
        match shapes.iter_mut().find(|ops| (ops[0].problem, ops[0].rows) == (layer.problem, layer.rows)) {
            Some(ops) => {
                let mut other = ops[0];
                for (to, from) in other.matmuls.iter_mut().zip(layer.matmuls) {
                    to.arguments.routed.weight = from.arguments.routed.weight;
                    to.arguments.shared.weight = from.arguments.shared.weight;
                }
                ops.push(other);
            }
            None => shapes.push(vec![*layer]),
        }
    }
    for (covered, class) in [0].into_iter().chain(ROW_CLASSES).zip(ROW_CLASSES) {
        for ops in &shapes {
            let (problem, rows) = (ops[0].problem, class.min(trial.target.limits.rows(ops[0].rows)));
            if rows <= covered {
                continue;
            }
            let planner = &trial.states.get::<Mixtures>().planner;
            let mark = if planner.invariant { " invariant" } else { "" };
            let key = format!("experts {} {rows} rows {problem}{mark}", program.dtype());
            let candidates = planner.candidates(problem, rows);
            if let Some(winner) =
                session.winner(key, &candidates, || contest(trial, ops, rows, &candidates))?
            {
                trial.states.get_mut::<Mixtures>().planner.adopt(problem, rows, winner);
            }
        }
    }
    Ok(())
}

/// Padded rows of scores that choose as a trained router does: the busiest expert has several times the mean load,
/// and many have far less. Even loads would hide both the half-empty tiles and the crowded ones.
fn skewed_scores(sizes: Sizes, rows: usize) -> Vec<f32> {
    let width = sizes.experts + sizes.slots() - sizes.chosen;
    let (mut scores, mut state) = (vec![0.0; rows * stride_of(width)], 1u32);
    for row in scores.chunks_mut(stride_of(width)) {
        for (expert, score) in row[..width].iter_mut().enumerate() {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let uniform = ((state >> 9) as f32 + 0.5) / (1 << 23) as f32;
            // With Gumbel noise, an expert is taken in proportion to the exponential of the rest.
            *score = -0.5 * (1.0 + expert as f32).ln() - (-uniform.ln()).ln();
        }
    }
    scores
}

fn contest(trial: &mut Trial<'_>, ops: &[Layer], rows: usize, candidates: &[Choice]) -> Result<Choice> {
    let (program, Layer { op, problem, .. }, usual) = (trial.program, ops[0], candidates[0]);
    let (sizes, routed) = (problem.sizes, op.mixture.routed);
    let stack = |id| Stored::of(program.weight(id), program.dtype()).bytes();
    let read =
        (stack(routed.gate_up) + stack(routed.down)) / sizes.experts * sizes.experts.min(rows * sizes.chosen);
    let ops = &ops[..(CACHE_TURNS * trial.target.card.l2_bytes).div_ceil(read).clamp(1, ops.len())];
    trial.randomise(op.input, rows)?;
    trial.buffer(op.scores).write(bytemuck::cast_slice(&skewed_scores(sizes, rows)))?;
    let ranked = challengers(candidates, |choice| {
        trial.time((op.input, rows), ops, |launcher, layer| layer.launch(launcher, rows, choice, None))
    })?;

    let mut result_of =
        |choice| trial.result_of(op.out, rows, |launcher| ops[0].launch(launcher, rows, choice, None));
    for choice in ranked {
        // The rule's own has passed the self-test. Sums in another order may round a product the other way.
        let (wanted, got) = (result_of(usual)?, result_of(choice)?);
        let is_exact = !usual.streams() && !choice.streams();
        if agree(&got, &wanted, [DType::F32, program.dtype()], is_exact) {
            return Ok(choice);
        }
        tracing::warn!(
            "{choice} will not serve {rows} rows of the experts {problem}: it disagrees with {usual}\n  \
             help: report this with the card and driver version; results are not affected"
        );
    }
    Ok(usual)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timed_rows_choose_most_experts_and_a_few_far_more_often() {
        let sizes = Sizes { experts: 256, chosen: 8, hidden: 1, width: 1, shared_width: 0 };
        let mut loads = [0; 256];
        for row in skewed_scores(sizes, 512).chunks(256) {
            let mut order = Vec::from_iter(0..256);
            order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
            order[..8].iter().for_each(|&expert| loads[expert] += 1);
        }
        loads.sort_unstable();
        // The mean is 16.
        assert!(loads[8] > 0 && loads[128] < 16 && (64..200).contains(&loads[255]), "{loads:?}");
    }
}
